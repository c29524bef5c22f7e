"""Checking the values that users pass in, and quoting them in errors."""

import operator
import re
from typing import Any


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
