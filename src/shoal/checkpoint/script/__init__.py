"""What a checkpointer learns from the script that calls it, so that a resumed run is exact.

`loops`, `steering` and `variables` read the script, and `tail` follows it after a `save`.
`counters`, `flags`, `found`, `loaders` and `values` each track one kind of state that nobody names.
`Script`, in `script`, puts those together.
"""
