"""Reading the small files and the JSON that describe a cluster."""

import io
import json
import os
from typing import Any

import hjson

from shoal.base.arguments import brief

LARGEST_TEXT = 1_000_000
_LARGEST_HJSON = 100_000  # Its parser can take time that grows with the square of a line's length.


class TooLargeError(ValueError):
    """The text is beyond `LARGEST_TEXT`, and has not been parsed."""


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a file in UTF-8 or UTF-16, with every line end made a newline."""
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST_TEXT + 1)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > LARGEST_TEXT:
        raise TooLargeError(f"{path} is over 1 MB, too large for a cluster. Check the path.")
    # Names are ASCII, so what cannot be decoded is either in a comment or refused later.
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()


def parse_json(text: str, what: str) -> dict[str, Any]:
    """A JSON object, in which comments and trailing commas are allowed unless it is very long."""
    if len(text) > LARGEST_TEXT:
        raise TooLargeError(f"{what} is over 1 MB, too large for a cluster. Check what sets it.")
    loads = hjson.loads if len(text) <= _LARGEST_HJSON else json.loads
    try:
        value = loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        raise ValueError(
            f"{what} is not valid JSON ({error}). Write it with `json.dumps`."
        ) from None
    if not isinstance(value, dict) or "{" not in text:  # Hjson reads a blank text as {}.
        raise ValueError(f"{what} must hold a JSON object, in braces, not {brief(text)}.")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{brief(key)} appears twice")
        found[key] = value
    return found
