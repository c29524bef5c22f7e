"""One checkpoint's files. docs/checkpoints.md describes the format."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Container, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash
from safetensors import SafetensorError
from safetensors.torch import load, load_file, save_file
from torch import Tensor

from shoal.base import codec, compat
from shoal.base.compat_sharding import require_whole_tensors
from shoal.base.devices import on_the_host
from shoal.base.digests import digest
from shoal.base.errors import CheckpointError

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


FORMAT = 1

_MANIFEST = "manifest.json"
_OUTLINES = "shoal-state.json"  # No object's name has a hyphen.
_TENSORS = "shoal-state.safetensors"


class Damaged(Exception):
    """The files are not as they were written."""


@dataclass(frozen=True)
class Checkpoint:
    """A whole job at one step."""

    step: int
    about: dict[str, dict[str, Any]]  # For each state: its "kind", and what it must fit.
    records: list[Record]  # Replica 0's, and then what differs from it on each other replica.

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


def write(checkpoint: Checkpoint, path: Path) -> None:
    """Fill the empty folder `path`, and flush it to the disk. Raises `OSError`."""
    files: dict[str, dict[str, Tensor]] = {_TENSORS: {}}
    for replica, record in enumerate(checkpoint.records):
        files[_TENSORS] |= {f"{replica}/{key}": tensor for key, tensor in record.tensors.items()}
    for name in [name for name, about in checkpoint.about.items() if about["kind"] == "model"]:
        keys = [
            key for key in checkpoint.records[0].state(name) if f"0/{name}/{key}" in files[_TENSORS]
        ]
        files[f"{name}.safetensors"] = {key: files[_TENSORS].pop(f"0/{name}/{key}") for key in keys}

    outlines = [record.outlines for record in checkpoint.records]
    contents = {"step": checkpoint.step, "objects": checkpoint.about, "replicas": outlines}
    (path / _OUTLINES).write_text(json.dumps(contents))
    for name, tensors in files.items():
        try:
            save_file(_unaliased(tensors), path / name, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        shutil.copymode(path / _OUTLINES, path / name)  # The library ignores the umask.
    listed = {}
    for name in (_OUTLINES, *files):
        with (path / name).open("rb") as file:
            listed[name] = _measure(file)
    (path / _MANIFEST).write_text(json.dumps({"format": FORMAT, "files": listed}, indent=1))
    for name in (*listed, _MANIFEST, "."):
        flush(path / name)


def read(path: Path) -> Checkpoint:
    """Check every byte, and map the tensors. Raises `Damaged`, or `CheckpointError` if too new."""
    try:
        with ExitStack() as stack:
            checkpoint = _parse(_open_verified(path, stack))
        for name in checkpoint.about:
            checkpoint.states(name)  # Whatever it refers to is there.
        return checkpoint
    except PermissionError as error:
        raise CheckpointError(f"{path} cannot be read: {error}.") from None
    except FileNotFoundError as error:
        raise Damaged(f"{Path(error.filename or path).name} is missing") from None
    except (OSError, SafetensorError) as error:
        raise Damaged(f"it cannot be read ({error})") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Damaged(f"its {_MANIFEST} or {_OUTLINES} is malformed ({error})") from None


def is_checkpoint(path: Path) -> bool:
    return os.path.exists(path / _OUTLINES)


def summary(path: Path) -> tuple[int, set[str]] | None:
    """The step and the names of the objects, if `path` looks like a checkpoint."""
    try:
        contents = json.loads((path / _OUTLINES).read_bytes())
        return int(contents["step"]), set(contents["objects"])
    except (OSError, ValueError, LookupError, TypeError):
        return None


def are_alike(first: Path, second: Path) -> bool:
    """Whether two checkpoints were written with the same bytes."""
    try:
        return (first / _MANIFEST).read_bytes() == (second / _MANIFEST).read_bytes()
    except OSError:
        return False


def flush(path: Path) -> None:
    # Windows cannot open a folder, and flushes only a file that is open for writing.
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _open_verified(path: Path, stack: ExitStack) -> dict[str, BinaryIO]:
    """All are opened before any is read, so a writer may prune the checkpoint meanwhile."""
    manifest = json.loads((path / _MANIFEST).read_bytes())
    if manifest["format"] > FORMAT:
        raise CheckpointError(
            f"{path} has format version {manifest['format']}, and this Shoal reads up to version "
            f"{FORMAT}. Upgrade Shoal."
        )
    listed = manifest["files"]
    if manifest["format"] < 1 or _OUTLINES not in listed or any(os.sep in n for n in listed):
        raise Damaged(f"its {_MANIFEST} is malformed")
    opened: dict[str, BinaryIO] = {n: stack.enter_context((path / n).open("rb")) for n in listed}
    for name, expected in listed.items():
        if (size := os.fstat(opened[name].fileno()).st_size) != expected["bytes"]:
            raise Damaged(f"{name} has {size} bytes instead of {expected['bytes']}")
        if _measure(opened[name]) != expected:
            raise Damaged(f"{name} does not match its checksum")
    return opened


def _parse(opened: dict[str, BinaryIO]) -> Checkpoint:
    opened[_OUTLINES].seek(0)
    contents = json.load(opened[_OUTLINES])
    records = [Record(outlines, {}) for outlines in contents["replicas"]]
    for name, file in opened.items():
        if name.endswith(".safetensors"):
            prefix = "" if name == _TENSORS else f"0/{name.removesuffix('.safetensors')}/"
            for key, tensor in _tensors_in(file).items():
                replica, _, key = (prefix + key).partition("/")
                records[int(replica)].tensors[key] = tensor
    return Checkpoint(contents["step"], contents["objects"], records)


def _tensors_in(file: BinaryIO) -> dict[str, Tensor]:
    with on_the_host():
        if sys.platform == "win32":  # A mapped file's folder could not be pruned or renamed.
            file.seek(0)
            return load(file.read())
        lasting = f"/proc/self/fd/{file.fileno()}"  # The library maps only a path.
        return load_file(lasting if os.path.exists(lasting) else file.name)


def _measure(file: Any) -> dict[str, Any]:
    checksum = hashlib.file_digest(file, xxhash.xxh3_128)
    return {"bytes": file.tell(), "xxh128": checksum.hexdigest()}


def _unaliased(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors takes only packed tensors that share no memory, so tied weights go in twice."""
    unaliased, storages = {}, set()
    for key, tensor in tensors.items():
        packed = tensor.cpu().resolve_conj().resolve_neg().contiguous()
        unaliased[key] = packed.clone() if compat.storage_id(packed) in storages else packed
        storages.add(compat.storage_id(packed))
    return unaliased
