"""Dividing a sharded job's tensors among files, so that replicas have equal parts to write.

A safetensors file is a header and then each tensor's bytes, and a sharded tensor's bytes are its
replicas' rows in order. So a file can be written front to back from small pieces, and no tensor is
ever put together in memory.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from shoal.checkpoint.format import files, tensor_files
from shoal.checkpoint.format.tensor_files import Form

FILE_BYTES = 2 << 30  # Only a file with a single tensor is larger.


class File(NamedTuple):
    name: str
    lane: int  # Lanes are written side by side, and a lane's files one after another.
    head: bytes
    keys: Sequence[str]  # Of the tensors that follow the head.
    nbytes: int


class Piece(NamedTuple):
    """Some of the bytes that replica `root` holds of a tensor, on their way to a file."""

    file: str
    key: str
    root: int
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return self.stop - self.start


def plan(forms: Mapping[str, Form], weights: Collection[str], lanes: int) -> list[File]:
    """The files for these tensors, by key. A model's `weights` get their own, and an index."""
    by_stem: dict[str, list[tuple[int, dict[str, str]]]] = defaultdict(list)
    filling: dict[tuple[str, int], dict[str, str]] = {}  # Each lane's last file, by stem.
    loads, room = [0] * lanes, dict[tuple[str, int], int]()
    # Each tensor, from the largest down, goes to the lane that has least so far.
    for key in sorted(forms, key=lambda key: (-forms[key].nbytes, key)):
        lane, (owner, _, path) = loads.index(min(loads)), key.partition("/")
        stem, name = (owner, path) if key in weights else (files.STATE, f"0/{key}")
        if room.get((stem, lane), -1) < forms[key].nbytes:
            room[stem, lane], filling[stem, lane] = FILE_BYTES, {}
            by_stem[stem].append((lane, filling[stem, lane]))
        filling[stem, lane][key] = name
        room[stem, lane] -= forms[key].nbytes
        loads[lane] += forms[key].nbytes

    planned = []
    for stem, contents in by_stem.items():
        weight_map: dict[str, str] = {}
        total_size = 0
        for number, (lane, names) in enumerate(contents, 1):
            file = f"{stem}-{number:05d}-of-{len(contents):05d}.safetensors"
            keys = tensor_files.aligned(names, forms)
            head = tensor_files.header({names[key]: forms[key] for key in keys})
            nbytes = sum(forms[key].nbytes for key in keys)
            planned.append(File(file, lane, head, keys, len(head) + nbytes))
            weight_map |= dict.fromkeys(names.values(), file)
            total_size += nbytes
        if stem != files.STATE:
            index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
            text = json.dumps(index, indent=1, sort_keys=True).encode()
            planned.append(File(f"{stem}.safetensors.index.json", 0, text, (), len(text)))
    return planned


def batches(
    lane: Sequence[File], held: Mapping[str, Sequence[int]], quota: int
) -> Iterator[list[Piece]]:
    """A lane's bytes in order, `quota` at a time. `held` is each replica's bytes of each tensor."""
    batch, room = [], quota
    for file, key in [(each.name, key) for each in lane for key in each.keys]:
        for root, nbytes in enumerate(held[key]):
            start = 0
            while start < nbytes:
                batch.append(piece := Piece(file, key, root, start, min(nbytes, start + room)))
                start, room = piece.stop, room - piece.nbytes
                if room == 0:
                    yield batch
                    batch, room = [], quota
    if batch:
        yield batch
