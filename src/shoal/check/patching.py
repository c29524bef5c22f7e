"""Replacing functions for the life of a process that exists only to be checked."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Make `owner.name(*args)` call `around(original, *args)`. `owner` is a class or a module."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)
