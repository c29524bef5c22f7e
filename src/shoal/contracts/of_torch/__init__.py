"""Torch's contracts. Between them they run each function of `compat/*.py` that borrows."""
