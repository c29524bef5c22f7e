"""Plain tensors: their devices, digests, buckets and CUDA streams."""
