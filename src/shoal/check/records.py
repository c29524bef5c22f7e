"""What the runs of a check leave for one another in its folder: logs as JSON, and tensors."""

import json
import os
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from shoal.base import codec
from shoal.check.comparison import Difference
from shoal.tensors.devices import on_the_host
from shoal.tensors.digests import digest

Role = Literal["reference", "replicas", "control", "unchanged"]

RATES = "lr"  # The name under which an optimizer's learning rates are compared.
_SPARE_BYTES = 1 << 28  # Of the disk, which a check leaves to others.


class Run(NamedTuple):
    """One of a check's runs of the script."""

    folder: Path
    role: Role
    size: int  # The number of processes.
    steps: int
    allows_autocast: bool = True
    batch_factor: int = 1  # One process takes a batch size that is given per replica so many times.
    run_on: float = 0.0  # Seconds that the script goes on for after its last step.
    is_sandboxed: bool = False

    def as_word(self) -> str:
        return json.dumps([str(self.folder), *self[1:]])

    @staticmethod
    def from_word(word: str) -> "Run":
        folder, *rest = json.loads(word)
        return Run(Path(folder), *rest)


@dataclass
class Batch:
    """The first tensor that a step gave to a module."""

    shape: list[int]
    digest: int
    magnitude: float  # The sum of its absolute values, so that those of shares add up.


@dataclass
class Step:
    """What one process saw from one optimizer step to the end of the next."""

    differences: list[Difference] = field(default_factory=list)  # Gradients first.
    precision: str = "float64"
    has_gradient: bool = False  # That is not zero.
    learning_rates: list[float] = field(default_factory=list)
    unmanaged: list[str] = field(default_factory=list)  # Parameters that Shoal was never given.
    work: int = 0  # Elements fed to layers with weights, outside distributed models.
    batch: Batch | None = None
    denominators: list[float] = field(default_factory=list)  # Of the means in the loss.
    is_weighed: bool = False


@dataclass
class Log:
    """What one process of a run has seen."""

    steps: list[Step] = field(default_factory=list)
    obstacle: str = ""  # Why the script cannot be judged, if the process has found that.
    is_prepared: bool = False  # Whether any model is in the per-replica loop.
    divided_share: float | None = None  # Of the work of distributed models, if there are any.
    vouched: list[str] = field(default_factory=list)  # The classes named in `row_wise`.
    uses_autocast: bool = False
    has_batch_per_replica: bool = False  # As `Trainer` has.
    sums_loss: bool = False
    has_local_batch_norm: bool = False
    idle_optimizers: int = 0  # Those that have taken no step.
    is_done: bool = False

    def write(self, run: Run, rank: int) -> None:
        path = _log_path(run, rank)
        path.with_suffix(".part").write_text(json.dumps(asdict(self)))
        os.replace(path.with_suffix(".part"), path)


def read_logs(run: Run) -> list[Log]:
    """By rank. A process that has written nothing has an empty log."""
    return [_read_log(_log_path(run, rank)) for rank in range(run.size)]


def _log_path(run: Run, rank: int) -> Path:
    return run.folder / f"log-{run.role}-{rank}.json"


def _read_log(path: Path) -> Log:
    log = json.loads(path.read_text()) if path.exists() else {"steps": []}
    for step in log["steps"]:
        step["differences"] = [Difference(**each) for each in step["differences"]]
        step["batch"] = step["batch"] and Batch(**step["batch"])
    return Log(**log | {"steps": [Step(**step) for step in log["steps"]]})


class Recording(NamedTuple):
    """The reference's tensors at one moment."""

    digests: dict[str, int]  # By name.
    total_norm: float
    precision: str


class TensorStore:
    """The reference's tensors, each in a file that is named for its contents.

    So a frozen weight is stored once, and no process holds more than one tensor at a time.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(
        self, moment: str, tensors: dict[str, Tensor], total_norm: float, precision: str
    ) -> None:
        """Raises `OSError` rather than fill the disk."""
        digests = {name: self._add(tensor) for name, tensor in tensors.items()}
        recording = Recording(digests, total_norm, precision)
        (self._folder / f"{moment}.json").write_text(json.dumps(recording))

    def read(self, moment: str) -> Recording | None:
        path = self._folder / f"{moment}.json"
        return Recording(*json.loads(path.read_text())) if path.exists() else None

    def load(self, key: int) -> Tensor:
        with on_the_host(), safe_open(self._path(key), framework="pt") as file:
            tensor: Tensor = codec.decode(json.loads(file.metadata()["outline"]), file.get_tensor)
        return tensor

    def _add(self, tensor: Tensor) -> int:
        key, parts = digest(tensor), dict[str, Tensor]()
        if self._path(key).exists():
            return key

        def keep(part: Tensor, name: str) -> str:
            if shutil.disk_usage(self._folder).free < part.nbytes + _SPARE_BYTES:
                raise OSError(f"the disk of {self._folder.parent} is nearly full")
            parts[name] = part.resolve_conj().cpu().contiguous()
            return name

        storable = tensor if tensor.layout is torch.strided else tensor.to_sparse()
        outline = codec.encode(storable, "tensor", keep, "cannot be recorded.")
        save_file(parts, self._path(key), {"outline": json.dumps(outline)})
        return key

    def _path(self, key: int) -> Path:
        return self._folder / f"{key:016x}.safetensors"
