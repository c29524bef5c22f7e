"""Dividing a model's weights, gradients and optimizer state among replicas, on PyTorch's FSDP2.

A *shard* is a `DTensor` that holds this replica's rows of a parameter. A *unit* is the parameters
that are gathered together: those of one repeated block, or the rest of the model's.
"""
