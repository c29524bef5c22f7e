"""What a checkpointer learns from the script that calls it, so that a resumed run is exact.

`loops` and `variables` read the script, and `tail` follows it after a `save`. `counters`,
`flags`, `found` and `loaders` each track one kind of state that nobody names. `Script`, in
`script`, puts those together.
"""
