"""Checking the values that users pass in, and quoting them in errors."""

import operator
import re
from collections.abc import Collection
from typing import Any

from torch import nn

Classes = type[nn.Module] | Collection[type[nn.Module]]


class NotAWholeNumberError(TypeError, ValueError):
    """Either class catches it: 1.5 is as much a wrong value as a wrong type."""


def require_whole_number(name: str, value: Any, least: int) -> int:
    """`value` as an `int`, if it is an integer of any library and is `least` or more.

    `name` opens the error's message as it is given, such as "`keep`" or "--max-lost".
    """
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise NotAWholeNumberError(
            f"{name} must be a whole number, {least} or more, not {brief(value)}."
        )
    if number < least:
        raise ValueError(f"{name} must be {least} or more, not {number}.")
    return number


def parse_whole_number(name: str, text: str) -> int:
    """The number, 0 or more, that `text` spells in decimal digits."""
    is_digits = re.fullmatch(r"[0-9]{1,18}", text.strip())
    return require_whole_number(name, int(text) if is_digits else text, 0)


def brief(value: object) -> str:
    """`repr`, cut to fit in a message."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def module_classes(given: Any) -> tuple[type[nn.Module], ...] | None:
    """One class of module or a collection of them, as a tuple. None if it is anything else."""
    classes = tuple(given) if isinstance(given, (tuple, list, set, frozenset)) else (given,)
    is_valid = all(isinstance(each, type) and issubclass(each, nn.Module) for each in classes)
    return classes if is_valid else None
