"""The operators behind `F.linear_cross_entropy` when it works in chunks, from torch 2.13 on."""

REDUCED = "torch_nn._linear_cross_entropy_batch_chunked"
UNREDUCED = "torch_nn._linear_cross_entropy_batch_chunked_no_reduction"
