"""How operators run on split tensors. One that has no rule gathers: slow, but never wrong.

`dispatch.py` chooses the rule, `call.py` is what rules are written with, and `recipes.py` remembers
what they decided. `storage.py` and `views.py` keep aliases right. Each other file is a family of
rules, with its table of operators.

A rule decides only by what all replicas know alike: whole shapes, `sizes`, plain tensors and the
results of collectives. So they all take one path through it, whatever their own share.
"""
