"""The interface between a distributed dataset and the things that it can read from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch

from shoal.base.errors import MismatchError, first_difference
from shoal.data.carried import Carried
from shoal.data.collating import Count
from shoal.data.plain import length_of, sizes_of
from shoal.data.position import Position
from shoal.groups.calls import Call, named
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json
from shoal.tensors.digests import digest

T = TypeVar("T")


class Readers(NamedTuple):
    """Whom one process reads for: its own `replicas`, out of `size` in the job."""

    replicas: range
    size: int


class LocalBatch(NamedTuple):
    """One global batch, as far as this process holds it."""

    sizes: Sequence[int]  # Of every replica's share, before it was collated.
    shares: Sequence[Any]  # Of this process's replicas.
    counts: Sequence[Count] = ()  # Of `shares`, if they were collated here.
    content: int = 0  # A digest that every process should have got, if the source `may_differ`.
    mark: int = 0  # For the position after it.
    is_local: bool = False  # Whether the sizes of other processes' shares are only guesses.


class Source(ABC):
    loader: Any = None  # What the user gave.
    carried: Carried
    is_own = False  # Whether each process has its own data, and so its own `carried`.
    is_independent = False  # Whether reading must not wait for other processes.
    is_shuffled = False  # Whether the order follows from the seed, and is not compared otherwise.
    may_differ = False  # Whether processes could disagree about the global batches.
    may_change_rows = False  # Whether a share's size is known only to the process that has it.

    @abstractmethod
    def read(self, start: Position) -> Iterator[LocalBatch]:
        """One pass. It may reseed the global random streams as it likes."""

    def length(self) -> int | None:
        """The number of batches in a pass, if that is known."""
        return length_of(self.loader)

    def sizes_behind_position(self) -> dict[str, int | None]:
        """What must be the same, if a place in an epoch is to mean the same."""
        return sizes_of(self.loader)

    def agree(self, workers: Group) -> int:
        """Compare the processes' loaders, and return a seed that follows from the chief's own."""
        facts = sizes_of(self.loader) | {"number of batches": self.length()}
        seed = digest(torch.get_rng_state())  # Only shuffling consumes any randomness.
        return compare_loaders(workers, named("distribute_dataset()"), facts, seed)

    def follow_changes(self, start: Position, workers: Group) -> Position:
        """Where the pass begins, given what the user has done to the loader since the last."""
        return start

    def take_new_seed(self) -> int | None:
        """One that follows from the user's, if they have seeded the shuffle since the last call."""
        return None


def compare_loaders(workers: Group, call: Call, facts: dict[str, int | None], seed: T) -> T:
    """Raise unless all processes have the same `facts`. Returns the chief's `seed`."""
    seeds, everyone = zip(*all_gather_json(workers, call, [seed, facts]), strict=True)
    if difference := first_difference(everyone):
        raise MismatchError(
            f"Replicas built different loaders: the {difference}. Give all the whole dataset and "
            "the whole batch's size, and create the strategy before any random split. For data "
            "that each has of its own, use `distribute_datasets_from_function`."
        )
    return cast(T, seeds[0])
