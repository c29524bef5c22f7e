"""Finding the safetensors files that `weights=` names, and reading rows of their tensors."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from shoal.base import codec
from shoal.base.errors import CheckpointError
from shoal.tensors.devices import on_the_host

Weights = str | os.PathLike[str] | Sequence[str | os.PathLike[str] | nn.Module | Tensor]

_INDEX = ".safetensors.index.json"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_NO_PICKLES = (
    "Shoal loads no pickles, because they can run code. Convert the weights once, with "
    "`safetensors.torch.save_model(model, path)` or Hugging Face's `save_pretrained`."
)
_BLOCK_ELEMENTS = 1 << 22  # Reading needs this much memory beside the model's own.
_INDEX_BYTES = 64 << 20  # The limit. An index of 100,000 tensors has about 10 MB.


class _Reader:
    """Opening a file parses its whole header, so files stay open from one small tensor to the next.

    But not for long: pages of a mapped file count as this process's until it is closed.
    """

    def __init__(self) -> None:
        self._files: dict[Path, Any] = {}
        self._elements = 0

    def read(self, source: "Stored", rows: slice) -> Tensor:
        with _reporting(source.file), on_the_host():
            if source.file not in self._files:
                self._files[source.file] = safe_open(source.file, framework="pt")
            file, key = self._files[source.file], source.key
            found: Tensor = (
                file.get_slice(key)[rows] if source.shape else file.get_tensor(key)[None]
            )
        self._elements += max(found.numel(), 1024)  # No read maps less than a page.
        if self._elements > _BLOCK_ELEMENTS // 2:
            self._files, self._elements = {}, 0
        return found


class Stored(NamedTuple):
    """A tensor in a file, as the file's header describes it."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str  # As safetensors spells it: "F32", "BF16", "I64".
    reader: _Reader

    def blocks(self, rows: slice = slice(None)) -> list[slice]:
        """Cut these rows into runs that are cheap to hold. A scalar counts as one row."""
        start, stop, _ = rows.indices(self.shape[0] if self.shape else 1)
        if 0 in self.shape:
            return []
        step = max(1, _BLOCK_ELEMENTS // math.prod(self.shape[1:]))
        return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]

    def read(self, rows: slice) -> Tensor:
        return self.reader.read(self, rows)


def paths_and_new_parts(weights: Any) -> tuple[list[Path], list[nn.Module | Tensor]]:
    given = weights if isinstance(weights, (list, tuple)) else [weights]
    paths = [Path(each).expanduser() for each in given if isinstance(each, (str, os.PathLike))]
    new = [each for each in given if isinstance(each, (nn.Module, Tensor))]
    if not paths or len(paths) + len(new) != len(given):
        raise TypeError(
            "`weights` is the path of a safetensors file or of a folder, or a list of such paths "
            f"and of the model's new parts, and this {type(weights).__name__} is not. Give a state "
            "dict to `load_state_dict`."
        )
    return paths, new


def read_headers(paths: Sequence[Path]) -> dict[str, Stored]:
    """Every tensor that these files and folders hold. Raises `CheckpointError`."""
    stored: dict[str, Stored] = {}
    reader = _Reader()
    for path in dict.fromkeys(file for each in paths for file in _files_at(each)):
        if not path.is_file():  # Opening a pipe might never end.
            raise CheckpointError(f"{path} is not a plain file. Give `weights=` one that is.")
        with _reporting(path), safe_open(path, framework="pt") as file:
            for key in sorted(file.keys()):
                if key in stored:
                    raise CheckpointError(
                        f"`{key}` is in both {stored[key].file} and {path}. Give `weights=` the "
                        "files of one model."
                    )
                view = file.get_slice(key)
                stored[key] = Stored(path, key, tuple(view.get_shape()), view.get_dtype(), reader)
    return stored


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise CheckpointError(
            f"{path} is cut short, damaged or not a safetensors file ({error}). Copy or download "
            "it again."
        ) from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error}.") from None


def _files_at(path: Path) -> list[Path]:
    if not path.exists():
        raise CheckpointError(
            f"{path} does not exist. `weights=` takes a path that every host can read. For a model "
            "on Hugging Face's hub, pass what `huggingface_hub.snapshot_download(name)` returns."
        )
    file = _choose_in(path) if path.is_dir() else path
    if file.suffix in _PICKLES:
        raise CheckpointError(f"{file} is named as a pickle. {_NO_PICKLES}")
    return _parts_of(file) if file.name.endswith(_INDEX) else [file]


def _choose_in(folder: Path) -> Path:
    """The one file that is a model, or the index of a model's parts."""
    names = sorted(entry.name for entry in folder.iterdir())
    for usual in ("model.safetensors", f"model{_INDEX}"):
        if usual in names:
            return folder / usual
    # The Checkpointer keeps everything but models in files whose names start so.
    names = [name for name in names if not name.startswith("shoal-")]
    indexes = [name for name in names if name.endswith(_INDEX)]
    parts = {part.name for name in indexes for part in _parts_of(folder / name)}
    models = indexes + [n for n in names if n.endswith(".safetensors") and n not in parts]
    if len(models) == 1:
        return folder / models[0]
    if models:
        raise CheckpointError(
            f"{folder} holds {', '.join(models)}, and no index that makes them one model. Give "
            "`weights=` the file that you mean, or a list of files."
        )
    if pickles := [name for name in names if name.endswith(_PICKLES)]:
        raise CheckpointError(f"{folder} holds {pickles[0]} but no safetensors. {_NO_PICKLES}")
    inner = sorted(file.parent for file in folder.glob("*/*.safetensors"))
    repair = f"a folder that does, such as {inner[-1]}" if inner else "a folder that does"
    raise CheckpointError(f"{folder} holds no safetensors file. Give `weights=` {repair}.")


def _parts_of(index: Path) -> list[Path]:
    try:
        if not index.is_file() or index.stat().st_size > _INDEX_BYTES:
            raise ValueError(f"it is no file within the limit of {_INDEX_BYTES} bytes")
        names = sorted(set(codec.parse(index.read_bytes())["weight_map"].values()))
        parts = [index.parent / name for name in names]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"{index} is not a readable index of safetensors files ({error!r}). Copy or download "
            "it again."
        ) from None
    if absent := [part.name for part in parts if not part.is_file()]:
        raise CheckpointError(
            f"{index} lists {', '.join(absent)}, which the folder lacks. Copy or download it again."
        )
    return parts
