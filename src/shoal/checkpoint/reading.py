"""Reading one checkpoint's files. docs/checkpoints.md describes the formats."""

import errno
import hashlib
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, final

import numpy as np
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load, load_file
from torch import Tensor

from shoal.base import codec
from shoal.base.errors import CheckpointError
from shoal.checkpoint import files
from shoal.checkpoint.files import MANIFEST, OUTLINES, SHARDED_FORMAT, STATE, Checkpoint, Record
from shoal.checkpoint.location import Location, ObjectStoreError
from shoal.tensors.devices import on_the_host
from shoal.tensors.digests import digest

_TENSOR_FILE = re.compile(r"(.+?)(-[0-9]{5,}-of-[0-9]{5,})?\.safetensors")
_MALFORMED = ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError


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
            text = files.read_manifest(path)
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
            if listed[OUTLINES]["bytes"] > files.OUTLINES_BYTES:
                raise Damaged(f"{OUTLINES} is beyond the limit of {files.OUTLINES_BYTES} bytes")
            self._files: dict[str, BinaryIO] = {
                name: stack.enter_context((path / name).open()) for name in listed
            }
        self.fingerprint = digest(text)

    def verify(self, part: int, parts: int) -> None:
        """Check every byte of one part of the files. Other processes check the other parts."""
        with self._reporting():
            largest_first = sorted(self._listed, key=lambda name: -self._listed[name]["bytes"])
            for name in largest_first[part::parts]:
                if _checksum(self._files[name]) != self._listed[name]["xxh128"]:
                    raise Damaged(f"{name} does not match its checksum")

    def parse(self) -> Checkpoint:
        """Its tensors are mapped, so they take no memory until they are used."""
        with self._reporting():
            self._files[OUTLINES].seek(0)
            contents = codec.parse(self._files[OUTLINES].read(files.OUTLINES_BYTES))
            records = [Record(outlines, {}) for outlines in contents["replicas"]]
            for prefix, file in self._tensor_files():
                for name, tensor in _tensors_in(file).items():
                    replica, _, key = (prefix + name).partition("/")
                    records[int(replica)].tensors[key] = tensor
            sharded = frozenset(contents.get("sharded", ()))
            checkpoint = Checkpoint(int(contents["step"]), contents["objects"], records, sharded)
            for name in checkpoint.about:
                checkpoint.states(name)  # Whatever it refers to is there.
            return checkpoint

    def read_into(self, data: Tensor, source: str, start: int) -> None:
        """Fill `data` with bytes of the tensor `REPLICA/KEY`, from `start` on. Raises `OSError`."""
        file, offset = self._places[source]
        file.seek(offset + start)
        # Through DLPack, because after `numpy()` a tensor could never be resized again.
        if len(data) and file.readinto(np.from_dlpack(data)) != len(data):  # type: ignore[attr-defined]
            raise OSError(f"the file that holds {source} has become shorter")

    @cached_property
    def _places(self) -> dict[str, tuple[BinaryIO, int]]:
        places = {}
        for prefix, file in self._tensor_files():
            file.seek(0)
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                places[prefix + name] = file, file.tell() + entry["data_offsets"][0]
        return places

    def _tensor_files(self) -> Iterator[tuple[str, BinaryIO]]:
        """Each, after what turns its names into `REPLICA/KEY`."""
        for name, file in self._files.items():
            if match := _TENSOR_FILE.fullmatch(name):
                yield "" if match[1] == STATE else f"0/{match[1]}/", file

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


def _checksum(file: Any) -> str:
    return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _tensors_in(file: BinaryIO) -> dict[str, Tensor]:
    with on_the_host():
        lasting = f"/proc/self/fd/{file.fileno()}"  # The library maps only a path.
        path = lasting if os.path.exists(lasting) else file.name
        # On Windows a mapped file's folder could not be pruned or renamed. A download has no name.
        if sys.platform == "win32" or not isinstance(path, str):
            file.seek(0)
            return load(file.read())
        return load_file(path)
