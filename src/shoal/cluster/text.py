"""Reading small settings, from variables and from files as editors and shells save them."""

import codecs
import json
import os
import re
from pathlib import Path
from typing import Any

from shoal.base.arguments import brief

LARGEST_TEXT = 1_000_000

# A string comes first in each, so that nothing inside one is taken for a comment or a comma.
_STRING = r'("(?:[^"\\]|\\.)*+"?)'
_COMMENT = re.compile(rf"{_STRING}|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)", re.S)
_LAST_COMMA = re.compile(rf"{_STRING}|,(?=\s*+[\]}}])", re.S)


def read_text(path: str | os.PathLike[str]) -> str:
    """The file's text, whatever its byte-order mark and line ends."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(LARGEST_TEXT + 1)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > LARGEST_TEXT:
        raise ValueError(f"{path} is over 1 MB, too large to describe a cluster. Check the path.")
    # Names are ASCII, so what cannot be decoded is either in a comment or refused later.
    text = data.decode(_encoding(data), errors="replace")
    return re.sub(r"\r\n?", "\n", re.sub("[\ufeff\u200b\x1a]", "", text))


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return {0: "utf-16-be", 1: "utf-16-le"}.get(data.find(b"\0", 0, 2), "utf-8")


def parse_json(text: str, what: str) -> dict[str, Any]:
    """A JSON object, in which comments and trailing commas are allowed."""
    if len(text) > LARGEST_TEXT:
        raise ValueError(f"{what} is over 1 MB, too large to describe a cluster.")
    text = text.lstrip("\ufeff").replace("\xa0", " ")
    for pattern in (_COMMENT, _LAST_COMMA):  # Blanked, so that errors keep their line and column.
        text = pattern.sub(lambda found: found[1] or re.sub(r".", " ", found[0]), text)
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{what} is not valid JSON ({error}). Write it with `json.dumps`."
        ) from None
    if not isinstance(value, dict):
        raise ValueError(f"{what} must hold a JSON object, in braces, not {brief(value)}.")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{brief(key)} appears twice")
        found[key] = value
    return found
