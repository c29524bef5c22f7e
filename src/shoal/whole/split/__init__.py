"""Tensors that act as the whole batch and hold one replica's rows, and the rules for them."""
