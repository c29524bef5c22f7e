"""The whole-batch loop: every replica runs the one-process script, and the model's work is divided.

Outside a model a *plain* tensor is the same on every replica, and a `SplitTensor` stands for one
of which each replica holds some rows. A module that treats its rows independently is *row-wise*,
and runs on this replica's rows alone. Any other is *opened*: its own code sees the whole batch,
and its children get their turn.

Follow a call from `calls.py`: `agreement.py` compares replicas, `planning/` chooses a plan by a
`trial/`, and `row_wise.py` takes the rows in and the results out.
"""
