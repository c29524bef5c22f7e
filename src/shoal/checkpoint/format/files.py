"""Writing and reading the files of one checkpoint."""

import errno
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, final

import xxhash
from safetensors import SafetensorError
from torch import Tensor

from shoal.base import codec
from shoal.base.errors import CheckpointError
from shoal.checkpoint.format.records import Checkpoint, Record, merged
from shoal.checkpoint.format.tensor_files import Listing, creating, map_file, save_file
from shoal.checkpoint.storage.location import Location, ObjectStoreError
from shoal.tensors.digests import digest

FORMAT = 1
SHARDED_FORMAT = 2  # Only for jobs with shards, so that earlier releases can open all others.

MANIFEST = "manifest.json"
STATE = "shoal-state"  # No object's name has a hyphen.
OUTLINES = f"{STATE}.json"

MANIFEST_BYTES = 16 << 20  # The limits. This one is enough for 100,000 files.
OUTLINES_BYTES = 256 << 20

_TENSOR_FILE = re.compile(r"(.+?)(-[0-9]{5,}-of-[0-9]{5,})?\.safetensors")
_MALFORMED = ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError


def write(
    checkpoint: Checkpoint, path: Location, await_parts: Callable[[], Listing] = dict
) -> bytes:
    """Write and flush all files in the folder `path` but the manifest, which is returned.

    Shards, and the models that have any, are not in the records: all processes write those.
    `await_parts` lists their files, once those are flushed. Raises `OSError`.
    """
    parts, listed = await_parts(), Listing()
    with creating(path / OUTLINES, listed) as write_outlines:
        write_outlines(_outlines(checkpoint))
    for stem, tensors in _tensors_by_file(checkpoint).items():
        save_file(tensors, path / f"{stem}.safetensors", listed)
    for name in listed:
        (path / name).flush()
    manifest = {"format": SHARDED_FORMAT if checkpoint.sharded else FORMAT, "files": listed | parts}
    return json.dumps(manifest, indent=1).encode()


def _tensors_by_file(checkpoint: Checkpoint) -> dict[str, dict[str, Tensor]]:
    records, divided = checkpoint.records, {key.partition("/")[0] for key in checkpoint.sharded}
    rest = {f"{n}/{key}": t for n, own in enumerate(records) for key, t in own.tensors.items()}
    models: dict[str, dict[str, Tensor]] = {}
    for name, about in checkpoint.about.items():
        if about["kind"] == "model" and name not in divided:
            weights = models[name] = {}
            for key in [key for key in records[0].state(name) if f"0/{name}/{key}" in rest]:
                # Other programs load this file, so it holds all replicas' training, not just one's.
                first = records[0].tensors[path := f"{name}/{key}"]
                weights[key] = merged([own.tensors.get(path, first) for own in records])
                if weights[key] is first:
                    del rest[f"0/{path}"]
    return models | {STATE: rest}  # Listed later, its own tensors are the ones to restore.


def _outlines(checkpoint: Checkpoint) -> bytes:
    """Nothing is saved that a restore would refuse."""
    outlines = [record.outlines for record in checkpoint.records]
    contents = {"step": checkpoint.step, "objects": checkpoint.about, "replicas": outlines}
    if checkpoint.sharded:
        contents["sharded"] = sorted(checkpoint.sharded)
    text = json.dumps(contents).encode()
    try:
        if len(text) > OUTLINES_BYTES:
            raise ValueError(f"it has {len(text)} bytes, and the limit is {OUTLINES_BYTES}")
        codec.require_within_limits(text)
    except ValueError as error:
        raise CheckpointError(
            f"Step {checkpoint.step} could not be saved, because of the state that is not in "
            f"tensors: {error}. Have `state_dict` return long lists as tensors or arrays."
        ) from None
    return text


def read_manifest(path: Location) -> bytes:
    """Raises `OSError`, or `ValueError` if it is beyond the limit."""
    return (path / MANIFEST).read_bytes(MANIFEST_BYTES)


def summary(path: Location) -> tuple[int, set[str]] | None:
    """The step and the names of the objects, if `path` looks like a checkpoint."""
    try:
        contents = codec.parse((path / OUTLINES).read_bytes(OUTLINES_BYTES))
        return int(contents["step"]), set(contents["objects"])
    except ObjectStoreError:
        raise
    except (OSError, ValueError, LookupError, TypeError, OverflowError):
        return None


class Damaged(Exception):
    """The files are not as they were written."""


@final
class OpenCheckpoint:
    """All files are opened before any is read, so a writer may prune the checkpoint meanwhile.

    They stay open until `stack` closes. This, `verify` and `parse` raise `Damaged`; or
    `CheckpointError` if the format is too new, this user may not read it, or its store fails.
    """

    def __init__(self, path: Location, stack: ExitStack) -> None:
        self._path = path
        with self._reporting():
            text = read_manifest(path)
            manifest = codec.parse(text)
            if manifest["format"] > SHARDED_FORMAT:
                raise CheckpointError(
                    f"{path} has format version {manifest['format']}, and this Shoal reads up to "
                    f"version {SHARDED_FORMAT}. Upgrade Shoal."
                )
            self._listed = listed = manifest["files"]
            if manifest["format"] < 1 or OUTLINES not in listed or any(os.sep in n for n in listed):
                raise Damaged(f"its {MANIFEST} is malformed")
            for name, expected in listed.items():  # First, since a store's files are downloaded.
                if (size := (path / name).size()) != expected["bytes"]:
                    raise Damaged(f"{name} has {size} bytes instead of {expected['bytes']}")
            if listed[OUTLINES]["bytes"] > OUTLINES_BYTES:
                raise Damaged(f"{OUTLINES} is beyond the limit of {OUTLINES_BYTES} bytes")
            self._files: dict[str, Any] = {
                name: stack.enter_context((path / name).open()) for name in listed
            }
        self.fingerprint = digest(text)

    def verify(self, part: int, parts: int) -> None:
        """Check every byte of one part of the files. Other processes check the other parts."""
        with self._reporting():
            largest_first = sorted(self._listed, key=lambda name: -self._listed[name]["bytes"])
            for name in largest_first[part::parts]:
                checksum = hashlib.file_digest(self._files[name], xxhash.xxh3_128)
                if checksum.hexdigest() != self._listed[name]["xxh128"]:
                    raise Damaged(f"{name} does not match its checksum")

    def parse(self) -> Checkpoint:
        """Its tensors are mapped, so they take no memory until they are used."""
        with self._reporting():
            self._files[OUTLINES].seek(0)
            contents = codec.parse(self._files[OUTLINES].read(OUTLINES_BYTES))
            records = [Record(outlines, {}) for outlines in contents["replicas"]]
            for match in filter(None, map(_TENSOR_FILE.fullmatch, self._files)):
                prefix = "" if match[1] == STATE else f"0/{match[1]}/"
                for name, tensor in map_file(self._files[match[0]]).items():
                    replica, _, key = (prefix + name).partition("/")
                    records[int(replica)].tensors[key] = tensor
            sharded = frozenset(contents.get("sharded", ()))
            checkpoint = Checkpoint(int(contents["step"]), contents["objects"], records, sharded)
            for name in checkpoint.about:
                checkpoint.states(name)  # Whatever it refers to is there.
            return checkpoint

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (PermissionError, ObjectStoreError) as error:
            raise CheckpointError(f"{self._path} cannot be read: {error}.") from None
        except FileNotFoundError as error:
            raise Damaged(f"{Path(error.filename or self._path.name).name} is missing") from None
        except (OSError, SafetensorError) as error:
            if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                raise CheckpointError(  # The files are not at fault, so no older step will do.
                    f"{self._path} cannot be read: {error}. Raise that limit, as with `ulimit`."
                ) from None
            raise Damaged(f"it cannot be read ({error})") from None
        except _MALFORMED as error:
            raise Damaged(f"its {MANIFEST} or {OUTLINES} is malformed ({error})") from None
