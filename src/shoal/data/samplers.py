"""Reading the user's own sampler, as it is now, and as one process would have it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import repeat
from typing import Any, TypeVar, final

import torch
from torch.utils import data

from shoal.data.attributes import chain
from shoal.data.randomness import mix
from shoal.data.source import length_of

T = TypeVar("T")

_SHUFFLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


@final
class WholeSampler:
    """A batch sampler that is not sharded, and that shuffles by the global stream, which we seed.

    That takes other values for a few attributes. They are swapped in only while the sampler runs,
    since a copy would miss the user's changes, and the user would miss the sampler's own.
    """

    def __init__(self, batch_sampler: Any) -> None:
        self._outer = batch_sampler
        self._inner = _deciding(batch_sampler)
        self._swapped = _settings_for(self._inner)

    def length(self) -> int | None:
        return self._call(length_of, self._outer)

    def __iter__(self) -> Iterator[Any]:
        batches = self._call(iter, self._outer)
        while (batch := self._call(next, batches, None)) is not None:
            yield batch

    def _call(self, function: Callable[..., T], *args: Any) -> T:
        self._swap()
        try:
            with _generators_device(self._outer) or nullcontext():
                return function(*args)
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, value in self._swapped.items():
            self._swapped[name] = getattr(self._inner, name)
            setattr(self._inner, name, value)


def iterate(batches: Iterable[T]) -> Iterator[T]:
    """`iter`, with the default device that a loader's generator needs."""
    if (device := _generators_device(batches)) is None:
        return iter(batches)

    def on_device(function: Callable[..., Any], *args: Any) -> Any:
        with device:
            return function(*args)

    return map(partial(on_device, next), repeat(on_device(iter, batches)))


def _generators_device(outermost: Any) -> torch.device | None:
    """The GPU, if any, on which a loader or sampler draws. Torch draws on the default device, so a
    script that makes a GPU the default must shuffle with a generator there."""
    generators = [getattr(each, "generator", None) for each in chain(outermost, "sampler")]
    devices = [each.device for each in generators if isinstance(each, torch.Generator)]
    return next((device for device in devices if device.type != "cpu"), None)


def _deciding(batch_sampler: Any) -> Any:
    """The outermost of the nested samplers that shards or shuffles in torch's way, or None."""
    for sampler in chain(batch_sampler, "sampler"):
        if isinstance(sampler, data.DistributedSampler) or type(sampler) in _SHUFFLERS:
            return sampler
    return None


def _settings_for(sampler: Any) -> dict[str, Any]:
    if not isinstance(sampler, data.DistributedSampler):
        return {} if getattr(sampler, "generator", None) is None else {"generator": None}
    total = _unpadded_size(sampler)
    settings = {"num_replicas": 1, "rank": 0, "num_samples": total, "total_size": total}
    # A subclass may lack some, or work them out in properties.
    return {name: value for name, value in settings.items() if name in vars(sampler)}


def _unpadded_size(sampler: Any) -> int:
    """The indices in an epoch, before their number was rounded to a multiple of the replicas'.

    A subclass may repeat the dataset, or have a number that has nothing to do with it.
    """
    rows, replicas = length_of(getattr(sampler, "dataset", None)), sampler.num_replicas
    each = getattr(sampler, "num_samples", None)
    if not rows or each is None:
        return (each or 0) * replicas or rows or 0
    total: int = each * replicas
    repeated: int = max(1, (total - replicas) // rows + 1) * rows
    return repeated if abs(total - repeated) < replicas else total


@final
class Reseeding:
    """Notices when the user seeds a shuffling sampler's generator again, or gives it another."""

    def __init__(self, batch_sampler: Any) -> None:
        self._batch_sampler = batch_sampler
        self._seen = self._look()

    def take(self) -> int | None:
        """A seed that follows from the user's, if they gave one since the last call."""
        before, now = self._seen, self._look()
        self._seen = now
        if now is None or (before is not None and before[0] == now[0] and before[1] >= now[1]):
            return None
        generator: Any = self._generator()
        torch.rand((), generator=generator, device=generator.device)  # So the seed can show again.
        self._seen = now[0], False
        return mix(now[0])

    def _generator(self) -> torch.Generator | None:
        sampler = _deciding(self._batch_sampler)
        generator = sampler.generator if type(sampler) in _SHUFFLERS else None
        is_own = isinstance(generator, torch.Generator) and generator is not torch.default_generator
        return generator if is_own else None

    def _look(self) -> tuple[int, bool] | None:
        """The generator's seed, and whether nothing has been drawn since that was set."""
        if (generator := self._generator()) is None:
            return None
        seed = generator.initial_seed()
        fresh = torch.Generator(generator.device).manual_seed(seed)
        return seed, generator.get_state().equal(fresh.get_state())
