"""Reading the user's own loader, as it is now, and as one process would have it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import repeat
from typing import Any, TypeGuard, TypeVar

import torch
from torch.utils import data
from torch.utils.data import DataLoader

from shoal.cluster.loader_workers import outlast_signals

T = TypeVar("T")

SHUFFLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
TORCHS_SAMPLERS = (*SHUFFLERS, data.SequentialSampler, data.DistributedSampler)


def is_stock(loader: Any) -> TypeGuard[DataLoader[Any]]:
    """Whether it is a `DataLoader` that iterates in torch's way."""
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__


def is_map_style(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, data.IterableDataset)


def outer_sampler(loader: DataLoader[Any]) -> Any:
    """The one that gives the indices of a batch."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def sampler_class(loader: Any) -> type | None:
    """That of the sampler inside torch's own batch sampler; None if batches are made otherwise."""
    batch_sampler: Any = getattr(loader, "batch_sampler", None)
    return type(batch_sampler.sampler) if type(batch_sampler) is data.BatchSampler else None


def chain(root: Any, *names: str) -> list[Any]:
    """`root`, what it holds under any of `names`, what those hold under them, and so on."""
    found = [root]
    for part in found:
        for name in names:
            inner = getattr(part, name, None)
            if inner is not None and not any(inner is other for other in found):
                found.append(inner)
    return found


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def sizes_of(loader: Any) -> dict[str, int | None]:
    return {
        "number of rows": length_of(getattr(loader, "dataset", None)),
        "batch size": getattr(loader, "batch_size", None),
    }


def fetch(dataset: Any, indices: Any) -> Any:
    many = getattr(dataset, "__getitems__", None)
    return many(indices) if many else [dataset[index] for index in indices]


def each_within(
    block: Callable[[], AbstractContextManager[Any]], items: Iterable[T]
) -> Iterator[T]:
    """`iter(items)`. That call and each `next` run in a `block()`, and the loop's body does not."""

    def call(function: Callable[[Any], Any], argument: Any) -> Any:
        with block():
            return function(argument)

    return map(partial(call, next), repeat(call(iter, items)))


def iterate(items: Iterable[T]) -> Iterator[T]:
    """`iter`, for any loader or sampler. Its workers survive preemption.

    Torch draws on the default device, so a script that makes a GPU the default must shuffle with a
    generator there. Shoal reads on the CPU, and so has to make that GPU the default again.
    """
    outlast_signals(items)
    generators = [getattr(each, "generator", None) for each in chain(items, "sampler")]
    devices = [each.device for each in generators if isinstance(each, torch.Generator)]
    gpus = [device for device in devices if device.type != "cpu"]
    return each_within(lambda: gpus[0], items) if gpus else iter(items)
