"""Replacing functions for the life of a process that exists only to be checked."""

import functools
from collections.abc import Callable
from typing import Any


def around(original: Any, outer: Callable[..., Any]) -> Callable[..., Any]:
    """A function that passes for `original`, and calls `outer(original, *args)`."""
    return functools.wraps(original)(lambda *args, **kwargs: outer(original, *args, **kwargs))


def wrap(owner: object, name: str, outer: Callable[..., Any]) -> None:
    """Put `outer` around `owner.name`. `owner` is a class or a module."""
    setattr(owner, name, around(getattr(owner, name), outer))
