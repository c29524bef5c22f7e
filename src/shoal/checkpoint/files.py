"""What a checkpoint holds, and writing it. docs/checkpoints.md describes the formats."""

import json
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from shoal.base import codec
from shoal.base.errors import CheckpointError
from shoal.checkpoint.location import Location, ObjectStoreError
from shoal.checkpoint.tensor_files import save_file
from shoal.compat.sharding import require_whole_tensors
from shoal.tensors.digests import digest

_REFUSAL = (
    "a checkpoint cannot hold: loading runs no code. Have `state_dict` return tensors, arrays, "
    "numbers, strings and containers of those."
)


class Record(NamedTuple):
    """Named states. One replica's record may be laid over another's, and hold only what differs."""

    outlines: dict[str, Any]
    tensors: dict[str, Tensor]  # A key is the state's name, a slash, and the path within it.

    @classmethod
    def of(cls, states: Mapping[str, Any]) -> "Record":
        """It refers to the states' own tensors. Raises `TypeError` for what cannot be stored."""
        tensors: dict[str, Tensor] = {}

        def keep(tensor: Tensor, path: str) -> str:
            while path in tensors:  # As with the keys 1 and "1".
                path += "'"
            tensors[path] = tensor
            return path

        outlines = {name: codec.encode(each, name, keep, _REFUSAL) for name, each in states.items()}
        require_whole_tensors(tensors.items(), "What the Checkpointer was given")
        return cls(outlines, tensors)

    def state(self, name: str) -> Any:
        """New containers, around the record's own tensors."""
        return codec.decode(self.outlines[name], self.tensors.__getitem__)

    def over(self, base: "Record") -> "Record":
        return Record(base.outlines | self.outlines, base.tensors | self.tensors)

    def digests(self) -> dict[str, int]:
        """One for each tensor, by its key; and for each outline, by its name and a colon."""
        outlines = {f"{name}:": digest(repr(outline)) for name, outline in self.outlines.items()}
        return outlines | {key: digest(tensor) for key, tensor in self.tensors.items()}

    def only(self, keys: Container[str]) -> "Record":
        """The parts that `digests` calls by these keys."""
        return Record(
            {name: outline for name, outline in self.outlines.items() if f"{name}:" in keys},
            {key: tensor for key, tensor in self.tensors.items() if key in keys},
        )

    def without(self, keys: Container[str]) -> "Record":
        """All but these tensors. The outlines still refer to them."""
        return Record(self.outlines, {k: t for k, t in self.tensors.items() if k not in keys})


FORMAT = 1
SHARDED_FORMAT = 2  # Only for jobs with shards, so that earlier releases can open all others.

MANIFEST = "manifest.json"
STATE = "shoal-state"  # No object's name has a hyphen.
OUTLINES = f"{STATE}.json"
_TENSORS = f"{STATE}.safetensors"

MANIFEST_BYTES = 16 << 20  # The limits. This one is enough for 100,000 files.
OUTLINES_BYTES = 256 << 20


@dataclass(frozen=True)
class Checkpoint:
    """A whole job at one step."""

    step: int
    about: dict[str, dict[str, Any]]  # For each state: its "kind", and what it must fit.
    records: list[Record]  # Replica 0's, and then what differs from it on each other replica.
    sharded: frozenset[str] = frozenset()  # The keys of the tensors that were shards.

    def states(self, name: str) -> list[Any]:
        """Each replica's. Those that are the same as replica 0's are the same object."""
        base = self.records[0]
        first = base.state(name)
        return [first] + [
            own.over(base).state(name)
            if name in own.outlines or any(key.partition("/")[0] == name for key in own.tensors)
            else first
            for own in self.records[1:]
        ]


def merged(values: list[Any]) -> Any:
    """One value for a model from each replica's: their mean, if they have drifted apart."""
    first = values[0]
    if not (isinstance(first, Tensor) and first.is_floating_point()):
        return first
    # A buffer whose shape differs between replicas is a cache.
    if all(each is first for each in values) or any(each.shape != first.shape for each in values):
        return first
    return torch.stack([each.detach().cpu() for each in values]).mean(0)


def write(
    checkpoint: Checkpoint, path: Location, await_parts: Callable[[], dict[str, Any]] = dict
) -> bytes:
    """Write and flush all files in the folder `path` but the manifest, which is returned.

    Shards, and the models that have any, are not in the records: all processes write those.
    `await_parts` returns the manifest's entries for their files, once those are flushed.
    Raises `OSError`.
    """
    parts = await_parts()
    files: dict[str, dict[str, Tensor]] = {_TENSORS: {}}
    for replica, record in enumerate(checkpoint.records):
        files[_TENSORS] |= {f"{replica}/{key}": tensor for key, tensor in record.tensors.items()}
    divided = {key.partition("/")[0] for key in checkpoint.sharded}
    models = [name for name, about in checkpoint.about.items() if about["kind"] == "model"]
    for name in [name for name in models if name not in divided]:
        keys = [
            key for key in checkpoint.records[0].state(name) if f"0/{name}/{key}" in files[_TENSORS]
        ]
        weights = files[f"{name}.safetensors"] = {}
        for key in keys:
            # Other programs load this file, so it holds all replicas' training, and not only one's.
            first = checkpoint.records[0].tensors[whole_key := f"{name}/{key}"]
            weights[key] = merged(
                [each.tensors.get(whole_key, first) for each in checkpoint.records]
            )
            if weights[key] is first:
                del files[_TENSORS][f"0/{whole_key}"]
    files[_TENSORS] = files.pop(_TENSORS)  # Listed later, its own tensors are the ones to restore.

    outlines = [record.outlines for record in checkpoint.records]
    contents = {"step": checkpoint.step, "objects": checkpoint.about, "replicas": outlines}
    if checkpoint.sharded:
        contents["sharded"] = sorted(checkpoint.sharded)
    (path / OUTLINES).write_bytes(text := _readable(contents))
    listed = {OUTLINES: {"bytes": len(text), "xxh128": xxhash.xxh3_128_hexdigest(text)}}
    listed |= {name: save_file(tensors, path / name) for name, tensors in files.items()}
    for name in listed:
        (path / name).flush()
    manifest = {"format": SHARDED_FORMAT if checkpoint.sharded else FORMAT, "files": listed | parts}
    return json.dumps(manifest, indent=1).encode()


def _readable(contents: dict[str, Any]) -> bytes:
    """Nothing is saved that a restore would refuse."""
    text = json.dumps(contents).encode()
    try:
        if len(text) > OUTLINES_BYTES:
            raise ValueError(f"it has {len(text)} bytes, and the limit is {OUTLINES_BYTES}")
        codec.require_within_limits(text)
    except ValueError as error:
        raise CheckpointError(
            f"Step {contents['step']} could not be saved, because of the state that is not in "
            f"tensors: {error}. Have `state_dict` return long lists as tensors or arrays."
        ) from None
    return text


def read_manifest(path: Location) -> bytes:
    """Raises `OSError`, or `ValueError` if it is beyond the limit."""
    return (path / MANIFEST).read_bytes(MANIFEST_BYTES)


def is_checkpoint(path: Location) -> bool:
    return (path / OUTLINES).exists()


def summary(path: Location) -> tuple[int, set[str]] | None:
    """The step and the names of the objects, if `path` looks like a checkpoint."""
    try:
        contents = codec.parse((path / OUTLINES).read_bytes(OUTLINES_BYTES))
        return int(contents["step"]), set(contents["objects"])
    except ObjectStoreError:
        raise
    except (OSError, ValueError, LookupError, TypeError, OverflowError):
        return None


def are_alike(first: Location, second: Location) -> bool:
    """Whether two checkpoints were written with the same bytes."""
    try:
        return read_manifest(first) == read_manifest(second)
    except (OSError, ValueError):
        return False
