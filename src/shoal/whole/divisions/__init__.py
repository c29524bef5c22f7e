"""The ways in which an argument or a result can be divided into rows, and joined again.

A *row* is the least that a replica can be given: an index along an axis, a document, a bag or a
graph. A `Division` says how one argument belongs to rows. It holds no values, so a plan can keep
it. A `Batch` says how large this call's rows are, and is read from the values at every call.

Start with `batch.py` and `division.py`. `guessing.py` proposes divisions, a trial judges them, and
`share.py` applies them across replicas.
"""
