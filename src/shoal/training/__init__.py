"""The synchronous training step. Start with `step.py`, which calls on everything else here."""
