"""Copying and comparing users' objects, without running any of their code.

`contents.py` says what an object holds. On that, a `Sandbox` makes a private copy in which the
user's code can run and leave no trace, and a `Watch` notices when the original has changed.
"""
