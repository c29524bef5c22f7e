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

T = TypeVar("T")

_SHUFFLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def require_unsharded(loader: Any) -> None:
    for sampler in chain(loader, "batch_sampler", "sampler"):
        if isinstance(sampler, data.DistributedSampler) and sampler.num_replicas > 1:
            raise ValueError(
                "A `DistributedSampler` gives each replica batches of its own, but "
                "`distribute_dataset` splits each batch among all. Use `DataLoader(dataset, "
                "batch_size=global_batch_size, shuffle=True)`, or keep this loader with "
                "`strategy.distribute_datasets_from_function(lambda context: loader)`."
            )


def batches_of(batch_sampler: Any) -> Iterator[Any]:
    """Iterate so that torch's samplers shuffle by the global stream, which we seed.

    Their own generator is taken away only while they run, since the user may want it meanwhile.
    """
    shuffler = _shuffler(batch_sampler)

    def call(function: Callable[..., T], *args: Any) -> T:
        if (own := getattr(shuffler, "generator", None)) is not None:
            shuffler.generator = None
        try:
            with _generators_device(batch_sampler) or nullcontext():
                return function(*args)
        finally:
            if own is not None:
                shuffler.generator = own

    batches = call(iter, batch_sampler)
    while (batch := call(next, batches, None)) is not None:
        yield batch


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


def _shuffler(batch_sampler: Any) -> Any:
    """The outermost of the nested samplers that shuffles in torch's way, or None."""
    samplers = chain(batch_sampler, "sampler")
    return next((sampler for sampler in samplers if type(sampler) in _SHUFFLERS), None)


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
        generator = getattr(_shuffler(self._batch_sampler), "generator", None)
        is_own = isinstance(generator, torch.Generator) and generator is not torch.default_generator
        return generator if is_own else None

    def _look(self) -> tuple[int, bool] | None:
        """The generator's seed, and whether nothing has been drawn since that was set."""
        if (generator := self._generator()) is None:
            return None
        seed = generator.initial_seed()
        fresh = torch.Generator(generator.device).manual_seed(seed)
        return seed, generator.get_state().equal(fresh.get_state())
