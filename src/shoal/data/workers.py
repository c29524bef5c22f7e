"""Loaders of our own, with the same worker processes as the user's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, final

import torch
from torch.utils.data import DataLoader, get_worker_info

from shoal.cluster.loader_workers import outlast_signals
from shoal.tensors.devices import on_the_host

_SETTINGS = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")


class Ticket(NamedTuple):
    """An order for one batch."""

    indices: Any
    key: tuple[int, ...]  # What its random draws follow from. The last is its number in the pass.
    mark: int  # For the position after it.
    is_whole: bool = False  # Whether every replica loads all of it.
    is_detached: bool = False  # Whether the loop may be running meanwhile, in another thread.


@final
class Workers:
    """They turn each ticket into `load(ticket)`. If `plain` has none, the caller does the work."""

    def __init__(self, plain: DataLoader[Any], load: Any, **changes: Any) -> None:
        self.plain = plain
        self.load = load
        self._tickets = _Tickets()
        self.replace(**changes)

    def replace(self, **changes: Any) -> None:
        """Have new workers serve the next `start`, even if the old ones would persist."""
        options = {
            "batch_size": None,
            "persistent_workers": self.plain.persistent_workers,
        } | changes
        orders = _Orders(self.plain.dataset, self.load)
        self._loader = loader_like(
            self.plain, orders, sampler=self._tickets, collate_fn=_unchanged, **options
        )

    def start(self, tickets: Iterator[Any], seed: int) -> Iterator[Any]:
        self._loader.generator.manual_seed(seed)
        self._tickets.of_next_pass = tickets
        try:
            with on_the_host():  # It draws the workers' seed from that generator.
                return iter(self._loader)  # type: ignore[no-any-return]
        finally:
            self._tickets.of_next_pass = iter(())  # Or a pass that is dropped keeps its workers.


def loader_like(plain: DataLoader[Any], dataset: Any, **changes: Any) -> Any:
    """A loader with the same workers as `plain`, which never touches the global random state."""
    settings = {name: getattr(plain, name) for name in _SETTINGS} | changes
    start = partial(_start_worker, plain.worker_init_fn)
    like = DataLoader(dataset, generator=torch.Generator(), worker_init_fn=start, **settings)
    outlast_signals(like)
    return like


class _Tickets:
    """A sampler."""

    of_next_pass: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.of_next_pass


@dataclass
class _Orders:
    """A dataset whose keys are tickets, in the place of the user's."""

    dataset: Any
    load: Callable[[Any], Any]

    def __getitem__(self, ticket: Any) -> Any:
        return self.load(ticket)


def _unchanged(item: Any) -> Any:
    return item


def _start_worker(then: Callable[[int], None] | None, worker: int) -> None:
    info: Any = get_worker_info()
    if isinstance(info.dataset, _Orders):  # The user's code must find its own there.
        object.__setattr__(info, "dataset", info.dataset.dataset)
    if then is not None:
        then(worker)
