"""How operators run on split tensors. One that has no rule gathers: slow, but never wrong.

`call.py` is what rules are written with, and `views.py` keeps aliases right. Each other file is a
family of rules. To add one, write a function of an `OpCall` there, under `@rule_for("operator")`.

A rule decides only by what all replicas know alike: whole shapes, `sizes`, plain tensors and the
results of collectives. So they all take one path through it, whatever their own share.
"""

from shoal.whole.split.rules import (  # noqa: F401
    along,
    channels,
    decoding,
    indexing,
    layers,
    losses,
    products,
    reductions,
)
