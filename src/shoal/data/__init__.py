"""Loading batches, splitting them among replicas, and knowing how far the loop has got.

`loader.py` is the engine: it begins and ends passes, and keeps a `Position` that can be saved.
Indices go as tickets to the loader's own worker processes (`workers.py`). On that stand two ways to
deliver. `dataset.py` gives each replica its share of a `Source`'s batches, in an order that follows
from a seed. `replay.py` gives the plain loader's whole batches, in the plain loader's order.
"""
