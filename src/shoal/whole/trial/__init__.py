"""The trial that tells whether a module is row-wise. It needs no collective.

A module runs row-wise only on evidence. Whatever cannot be inspected is opened. A trial has nothing
to undo, because it runs a copy.

Start with `evidence.py`. `runs.py` runs the copy that `trust.py` allows. `recorder.py`,
`methods.py` and `lengths.py` note what it does, and `coupling.py` and `kernels.py` look for mixing
of rows.
"""
