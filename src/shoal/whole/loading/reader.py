"""Loading one replica's rows of a batch. This runs in the loader's workers, if it has any."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, StackDataset, Subset, default_collate, get_worker_info

from shoal.base.nests import children, rebuild
from shoal.data.copies import Changes
from shoal.data.plain import fetch
from shoal.data.splitting import share_of
from shoal.data.workers import Ticket
from shoal.state.streams import Streams
from shoal.whole.boundary import SMALL
from shoal.whole.loading.packing import CannotTravel, Packer

# Any other form of a share describes stacked columns.
WHOLE, UNCOLLATED, SAMPLES = "whole", "uncollated", "samples"


class Share(NamedTuple):
    """What one replica has loaded for a ticket. It tells the others all but the last two fields."""

    form: str = WHOLE  # Shares can be joined if they have the same.
    error: str | None = None  # Why it could not be loaded.
    refusal: str | None = None  # What in its samples cannot be sent.
    has_left_state: bool = False  # Whether loading it changed a dataset that had seemed inert.
    outline: str = ""  # Of what is packed for the others.
    size: int = 0
    data: Any = None  # The packed bytes.
    kept: Any = None  # The whole batch, its samples, or this replica's rows collated.


class Reader:
    """It turns tickets into shares.

    Each row's random draws follow from its place in the pass alone. So they are the same whichever
    replica or worker loads it, and after a resume.
    """

    def __init__(self, loader: DataLoader[Any], rank: int, size: int, is_watched: bool) -> None:
        self.dataset = loader.dataset
        self.packer = Packer()
        self._collate_fn = loader.collate_fn
        self._has_workers = loader.num_workers > 0
        self._is_batched = loader.batch_sampler is not None
        self._rank, self._size = rank, size
        self._streams: tuple[Streams, Streams] | None = None
        self._is_watched = is_watched
        self._changes: Changes | None = None
        self._is_by_row = self._is_batched and not loads_rows_together(self.dataset)

    def __getstate__(self) -> dict[str, Any]:
        """For a worker that is spawned."""
        return vars(self) | {"_streams": None, "_changes": None, "packer": Packer()}

    def __call__(self, ticket: Ticket | None) -> Share:
        if ticket is None:  # This worker is to pass its turn.
            return Share()
        if ticket.is_whole:
            samples = self.load(ticket)
            if ticket.is_detached and not self._has_workers:  # Whoever takes it collates it.
                return Share(UNCOLLATED, kept=samples)
            return Share(kept=self.collate(ticket, samples))
        rows = len(ticket.indices)
        self._has_changed()  # What the loop did to it meanwhile does not count.
        samples = self.load(ticket, self._rows_of(ticket, self._rank))
        if self._has_changed():
            return self._share(samples)._replace(has_left_state=True)
        may_stack = self._collate_fn is default_collate and rows >= self._size
        return self._share(samples, rows if may_stack else None)

    def catch_up(self, ticket: Ticket, share: Share, first: int) -> Share:
        """Load the others' rows too, now that those of replica `first` have changed its dataset.

        Earlier rows changed nothing. So that replica has read as one process would, and its samples
        are the right ones from there to the batch's end.
        """
        own, start = self._rows_of(ticket, self._rank), self._rows_of(ticket, first).start
        if self._rank < first:
            samples = self.load(ticket)[own]
        elif share.has_left_state:
            self.load(ticket, slice(start, own.start))
            samples = [] if share.refusal else self.packer.unpack(share.outline, share.data)
            samples += self.load(ticket, slice(own.stop, None))
        else:
            samples = self.load(ticket, slice(start, None))
        mine = self._share(samples)  # Packing them also teaches the packer their classes.
        return share if share.refusal else mine if self._rank <= first else self._share([])

    def load(self, ticket: Ticket, rows: slice = slice(None)) -> Any:
        """The samples of some rows. The random streams stay as they were."""
        streams, _ = self._find_streams()
        if ticket.is_detached and get_worker_info() is None:
            streams = streams.without_global()
        with streams.set_aside():
            if not self._is_by_row:
                streams.seed(ticket.key)
                indices = ticket.indices
                return fetch(self.dataset, indices) if self._is_batched else self.dataset[indices]
            samples = []
            for row, index in list(enumerate(ticket.indices))[rows]:
                streams.seed(ticket.key, row)
                samples += fetch(self.dataset, [index])
            return samples

    def collate(self, ticket: Ticket, samples: Any) -> Any:
        """As in the plain loader, it draws from the loop's streams only if there are no workers."""
        if not self._has_workers:
            return self._collate_fn(samples)
        _, streams = self._find_streams()
        with streams.set_aside():
            streams.seed(ticket.key, "collating")
            return self._collate_fn(samples)

    def _rows_of(self, ticket: Ticket, replica: int) -> slice:
        return share_of(len(ticket.indices), self._size, replica)

    def _has_changed(self) -> bool:
        if self._is_watched and self._changes is None:
            self._changes = Changes(self.dataset)
            return False
        return self._changes is not None and self._changes.take()

    def _share(self, samples: list[Any], stacked_rows: int | None = None) -> Share:
        """Pack the samples; or collate them, and pack the columns that are to be whole on all."""
        form, sent, batch = SAMPLES, samples, None
        if stacked_rows is not None:
            columns: list[Any] = []
            described = _describe(stacked := default_collate(samples), columns)
            if all(_is_strings(column) or _is_plain(column) for column in columns):
                form, batch = repr(described), stacked
                sent = [column for column in columns if not stays_split(column, stacked_rows)]
        try:
            outline, data = self.packer.pack(sent)
        except CannotTravel as what:
            return Share(SAMPLES, refusal=str(what))
        return Share(form, outline=outline, size=len(data), data=data, kept=batch)

    def _find_streams(self) -> tuple[Streams, Streams]:
        if self._streams is None:  # Not sooner: `worker_init_fn` may give the dataset a generator.
            self._streams = Streams.of(self.dataset), Streams.of(self._collate_fn)
        return self._streams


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


def loads_rows_together(dataset: Any) -> bool:
    """A `__getitems__` sees all of a batch's rows, and may pad them to one length, or mix them."""
    many = getattr(type(dataset), "__getitems__", None)
    if many is Subset.__getitems__:
        return loads_rows_together(dataset.dataset)
    if many is StackDataset.__getitems__:
        return any(map(loads_rows_together, children(dataset.datasets) or ()))
    return bool(getattr(dataset, "__getitems__", None))
