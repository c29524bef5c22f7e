"""Checkpoints that a restore would pass over, because they were renamed or copied too deep."""

import os
import re
from collections import deque
from collections.abc import Container, Iterator, Set
from contextlib import suppress
from itertools import islice
from pathlib import Path

from shoal.checkpoint import files
from shoal.checkpoint.folder import Folder, is_own_name

_LIKE_A_STEP = re.compile(r"step[-_]?[0-9]+")
_DEEPEST = 3
_MOST_ENTRIES = 1000  # The folder may hold a whole dataset too.


def find(folder: Folder, names: Set[str], after: int | None, others: Container[Path]) -> list[Path]:
    """Those that hold all of `names` and are later than step `after`, outside the folders `others`.

    With nothing restored, whatever is named like a step counts too, such as an archive.
    """
    found = []
    for path in islice(_walk(folder.path, others), _MOST_ENTRIES):
        if summary := files.summary(path):
            step, objects = summary
            if names <= objects and (after is None or step > after):
                found.append(path)
        elif after is None and path.parent == folder.path and _LIKE_A_STEP.match(path.name):
            found.append(path)
    if after is None and is_own_name(folder.path.name):  # It names a step that has been pruned.
        with suppress(OSError):
            found += filter(files.is_checkpoint, folder.path.parent.glob("step-*"))
    return sorted(found, reverse=True)


def _walk(root: Path, others: Container[Path]) -> Iterator[Path]:
    """Shallow entries first, without those that the folder accounts for."""
    folders = deque([(root, 1)])
    while folders:
        parent, depth = folders.popleft()
        with suppress(OSError), os.scandir(parent) as entries:
            for entry in entries:
                path = Path(entry.path)
                if entry.name.startswith(".") or (depth == 1 and is_own_name(entry.name)):
                    continue
                if path not in others:
                    yield path
                    if depth < _DEEPEST and entry.is_dir():
                        folders.append((path, depth + 1))
