"""The synchronous training step. Start with `synchronous.py`, which calls on the rest."""
