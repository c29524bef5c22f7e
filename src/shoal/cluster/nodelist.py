"""Slurm's short way to write many names: `gpu-a[08-09,12],b3`."""

import itertools
import math
import re

from shoal.base.arguments import brief
from shoal.cluster.text import LARGEST_TEXT

MOST_NODES = 100_000
_LONGEST_NAME = 253


def split_list(text: str) -> list[str]:
    """The entries between commas or spaces, leaving alone the commas in brackets."""
    if len(text) > LARGEST_TEXT or not re.fullmatch(r"(?:[^\[\]]++|\[[^\[\]]*+\])*+", text):
        raise ValueError(f"{brief(text)} is not a list of hosts, such as gpu[01-04,07],b3.")
    return re.findall(r"(?:[^\s,\[]|\[[^\]]*\])+", text)


def expand(text: str) -> list[str]:
    """Every name, in order. Too many are refused before any is spelled out."""
    names: list[str] = []
    for entry in split_list(text):
        pieces = re.split(r"\[(.*?)\]", entry, flags=re.S)
        ranges = [[_range(part, entry) for part in group.split(",")] for group in pieces[1::2]]
        longest = sum(map(len, pieces[::2])) + sum(max(w for _, w in group) for group in ranges)
        if longest > _LONGEST_NAME:
            raise ValueError(f"{brief(entry)} is too long to be a host's name.")
        count = len(names) + math.prod(sum(len(r) for r, _ in group) for group in ranges)
        if count > MOST_NODES:
            raise ValueError(
                f"{brief(text)} names over {MOST_NODES:,} hosts, which no job has. Check its "
                "ranges."
            )
        choices = [[piece] for piece in pieces]
        choices[1::2] = [[f"{n:0{w}}" for r, w in group for n in r] for group in ranges]
        names.extend(map("".join, itertools.product(*choices)))
    return names


def _range(text: str, entry: str) -> tuple[range, int]:
    """The numbers of "08-11", and the width that they are padded to."""
    found = re.fullmatch(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*", text)
    if not found or not (numbers := range(int(found[1]), int(found[2] or found[1]) + 1)):
        raise ValueError(f"{brief(text)} in {brief(entry)} is not a rising range, such as 08-11.")
    return numbers, len(found[1])
