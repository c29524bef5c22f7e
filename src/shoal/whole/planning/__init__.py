"""Choosing, together with the other replicas, how one call of a module is divided.

There are three *ways*: `rows.py`, `ragged.py` and `padded.py`. Each says which calls are alike, how
to try one, and how much work each row is. `verdicts.py` remembers what trials have found and says
when another is due, `Site.shares` deals the rows out, and a `RowWiseCall` runs them.
"""
