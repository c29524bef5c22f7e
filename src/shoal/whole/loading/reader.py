"""Loading one replica's rows of a batch. This runs in the loader's workers, if it has any."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, StackDataset, Subset, default_collate

from shoal.base.nests import children, rebuild
from shoal.data.splitting import share_of
from shoal.data.streams import Streams
from shoal.data.workers import DatasetStandIn
from shoal.whole.boundary import SMALL
from shoal.whole.loading.packing import CannotTravel, Packer, Parcel


class Ticket(NamedTuple):
    """An order for one batch."""

    indices: Any
    seed: tuple[int, int]  # Of the pass, and the batch's number in it.
    is_whole: bool  # Whether every replica loads all of it.
    is_detached: bool  # Whether the loop may be running meanwhile, in another thread.


class Share(NamedTuple):
    """What one replica has loaded for a ticket."""

    form: str  # Shares can be joined if they have the same.
    parcel: Parcel | None = None  # For the other replicas.
    kept: Any = None  # The whole batch, or this replica's rows collated.
    refusal: str | None = None  # What in its samples cannot be sent.


WHOLE, SAMPLES = "whole", "samples"  # Any other form describes stacked columns.


class Reader(DatasetStandIn):
    """A dataset whose keys are tickets, and whose items are shares.

    Each row's random draws follow from its place in the pass alone. So they are the same whichever
    replica or worker loads it, and after a resume.
    """

    def __init__(self, loader: DataLoader[Any], rank: int, size: int) -> None:
        self.dataset = loader.dataset
        self.packer = Packer()
        self._collate_fn = loader.collate_fn
        self._has_workers = loader.num_workers > 0
        self._is_batched = loader.batch_sampler is not None
        self._rank, self._size = rank, size
        self._streams: tuple[Streams, Streams] | None = None
        self.is_by_row = self._is_batched and not _loads_rows_together(self.dataset)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_streams": None, "packer": Packer()}  # For a worker that is spawned.

    def __getitem__(self, ticket: Ticket) -> Share:
        if ticket.is_whole:
            return Share(WHOLE, kept=self.collate(ticket, self.load(ticket)))
        rows = len(ticket.indices)
        samples = self.load(ticket, share_of(rows, self._size, self._rank))
        try:
            may_stack = self._collate_fn is default_collate and rows >= self._size
            stacked = self._stack(samples, rows) if may_stack else None
            return stacked or Share(SAMPLES, self.packer.pack(samples))
        except CannotTravel as what:
            return Share(SAMPLES, refusal=str(what))

    def load(self, ticket: Ticket, rows: slice = slice(None)) -> Any:
        """The samples of some rows. The random streams stay as they were."""
        streams, _ = self._find_streams()
        if ticket.is_detached and not self._has_workers:
            streams = streams.without_global()
        with streams.set_aside():
            if not self.is_by_row:
                streams.seed(ticket.seed)
                indices = ticket.indices
                return _fetch(self.dataset, indices) if self._is_batched else self.dataset[indices]
            samples = []
            for row, index in list(enumerate(ticket.indices))[rows]:
                streams.seed(ticket.seed, row)
                samples += _fetch(self.dataset, [index])
            return samples

    def collate(self, ticket: Ticket, samples: Any) -> Any:
        """As in the plain loader, it draws from the loop's streams only if there are no workers."""
        if not self._has_workers:
            return self._collate_fn(samples)
        _, streams = self._find_streams()
        with streams.set_aside():
            streams.seed(ticket.seed, "collating")
            return self._collate_fn(samples)

    def _find_streams(self) -> tuple[Streams, Streams]:
        if self._streams is None:  # Not sooner: `worker_init_fn` may give the dataset a generator.
            self._streams = Streams(self.dataset), Streams(self._collate_fn)
        return self._streams

    def _stack(self, samples: list[Any], rows: int) -> Share | None:
        """Collate this replica's rows, and pack the columns that are to be whole everywhere."""
        batch = default_collate(samples)
        columns: list[Any] = []
        form = _describe(batch, columns)
        if not all(_is_strings(each) or _is_plain(each) for each in columns):
            return None
        small = [column for column in columns if not stays_split(column, rows)]
        return Share(repr(form), self.packer.pack(small), batch)


def stays_split(column: Any, rows: int) -> bool:
    return isinstance(column, Tensor) and column.shape[1:].numel() * rows > SMALL


def map_columns(fn: Callable[[Any], Any], batch: Any) -> Any:
    """Apply `fn` to each tensor, and each sequence of strings, that `default_collate` made."""
    items = None if _is_strings(batch) else children(batch)
    return fn(batch) if items is None else rebuild(batch, [map_columns(fn, i) for i in items])


def _describe(node: Any, columns: list[Any]) -> Any:
    """All but the number of rows. The columns are appended, in the order of `map_columns`."""
    items = None if _is_strings(node) else children(node)
    if items is None:
        columns.append(node)
        return (node.dtype, node.shape[1:]) if isinstance(node, Tensor) else type(node).__name__
    keys = list(node) if isinstance(node, Mapping) else None
    return type(node).__name__, keys, [_describe(item, columns) for item in items]


def _is_strings(node: Any) -> bool:
    return type(node) in (list, tuple) and bool(node) and isinstance(node[0], (str, bytes))


def _is_plain(column: Any) -> bool:
    """Numbers are collated on torch's default device. If that is a GPU, the samples must travel."""
    is_dense = type(column) is Tensor and column.layout is torch.strided
    return is_dense and column.is_cpu and not column.requires_grad


def _fetch(dataset: Any, indices: Any) -> Any:
    many = getattr(dataset, "__getitems__", None)
    return many(indices) if many else [dataset[index] for index in indices]


def _loads_rows_together(dataset: Any) -> bool:
    """A `__getitems__` sees all of a batch's rows, and may pad them to one length, or mix them."""
    many = getattr(type(dataset), "__getitems__", None)
    if many is Subset.__getitems__:
        return _loads_rows_together(dataset.dataset)
    if many is StackDataset.__getitems__:
        return any(map(_loads_rows_together, children(dataset.datasets) or ()))
    return bool(getattr(dataset, "__getitems__", None))
