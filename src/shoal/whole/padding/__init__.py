"""`skip_padding`: dividing a padded batch by its tokens, and not by its rows.

A module that takes an attention mask is run on *pieces*: rows of like length, cut to the longest of
them. `batch.py` finds the padding, `pieces.py` chooses the pieces, `evidence.py` tries whether that
changes any result, and `piecewise.py` runs them. `head.py` computes only logits that have a label.
`skipping.py` says which module can do which, and `loss_only.py` when a trainer may do so unasked.
"""
