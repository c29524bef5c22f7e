"""`shoal bench loader`."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Any

import torch
import typer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from shoal import MultiWorkerMirroredStrategy, launch
from shoal.bench.options import Replicas, Rounds
from shoal.bench.report import Chart, Comparisons
from shoal.bench.timing import Samples, compare

_ROW_SECONDS = 0.001
_BATCHES = 4


def loader(
    replicas: Replicas = 2,
    rounds: Rounds = 9,
    rows: Annotated[int, typer.Option(min=1, help="In a batch.")] = 64,
) -> Chart:
    """A pass over rows that take 1 ms each: `distribute(loader)` beside the plain loader."""
    cases = launch(_measure, replicas, (rows, rounds))[0]
    title = f"Loading {_BATCHES} batches of {rows} rows on {replicas} replicas"
    return Comparisons(title, "rows", cases).show()


class _Slow(Dataset[Any]):
    def __init__(self, length: int, make_row: Callable[[int], Any]) -> None:
        self._length = length
        self._make_row = make_row

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        time.sleep(_ROW_SECONDS)
        return self._make_row(index)


def _image(index: int) -> tuple[Tensor, int]:
    return torch.zeros(3, 32, 32), index % 10


def _text(index: int) -> Tensor:
    return torch.arange(64 + index % 64)


def _read(batches: Iterable[Any]) -> None:
    for _ in batches:
        pass


def _measure(rows: int, rounds: int) -> dict[str, Samples]:
    """Images stay split among replicas. Texts are exchanged, and padded by each."""
    strategy, cases = MultiWorkerMirroredStrategy(["cpu"]), {}
    pad = partial(pad_sequence, batch_first=True)
    for name, make_row, collate in ("images", _image, None), ("padded text", _text, pad):
        plain = DataLoader(_Slow(_BATCHES * rows, make_row), rows, True, collate_fn=collate)
        loaders = {"Shoal": strategy.distribute(plain), "plain": plain}
        passes = {who: partial(_read, batches) for who, batches in loaders.items()}
        cases[name] = compare(strategy, passes, rounds, seconds=_ROW_SECONDS)
    return cases
