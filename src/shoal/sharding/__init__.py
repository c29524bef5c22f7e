"""Dividing a model's weights, gradients and optimizer state among replicas.

A *shard* acts as a whole tensor, and holds this replica's rows of it (`tensor.py`). A *unit* is the
parameters that are gathered together for a call: those of one block, or the rest of the model's
(`unit.py`). They travel by FSDP2's collectives (`compat/fsdp.py`).
"""
