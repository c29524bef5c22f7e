"""Loaders of our own, with the same worker processes as the user's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import DataLoader

from shoal.cluster.loader_workers import outlast_signals


class DatasetStandIn:
    """What a `loader_like` reads in place of the user's dataset, which it holds."""

    dataset: Any


def unchanged(item: Any) -> Any:
    """The `collate_fn` for a stand-in, whose items are ready."""
    return item


def loader_like(loader: DataLoader[Any], dataset: Any, **changes: Any) -> DataLoader[Any]:
    """A loader with the same workers as `loader`, which never touches the global random state."""
    names = "num_workers pin_memory timeout multiprocessing_context prefetch_factor"
    settings = {name: getattr(loader, name) for name in names.split()} | changes
    start = partial(_start_worker, loader.worker_init_fn)
    like = DataLoader(dataset, generator=torch.Generator(), worker_init_fn=start, **settings)
    outlast_signals(like)
    return like


def _start_worker(then: Callable[[int], None] | None, worker: int) -> None:
    info: Any = data.get_worker_info()
    if isinstance(info.dataset, DatasetStandIn):  # The user's code must find its own there.
        object.__setattr__(info, "dataset", info.dataset.dataset)
    if then is not None:
        then(worker)
