"""The interface between a distributed dataset and the things that it can read from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shoal.data.carried import Carried
from shoal.data.randomness import mix
from shoal.groups.group import Group
from shoal.tensors.digests import digest


@dataclass(frozen=True)
class Readers:
    """Whom one process reads for: its own `replicas`, out of `size` in the job."""

    replicas: range
    size: int


class Position(NamedTuple):
    """Where a pass begins, and all that its randomness depends on."""

    seed: int  # It is kept negative, as `~seed`, in an epoch that the user has seeded.
    epoch: int = 0
    attempt: int = 0  # How many passes over this epoch were abandoned.
    batches: int = 0
    samples: int = 0
    cut_short: int = 0  # How many passes, in any epoch, were used and then abandoned.
    mark: int = 0  # A digest of what was read last, which a resume must find again; 0 if unknown.
    was_peeked: bool = False  # Whether the last pass only looked at its first batch.

    @property
    def number(self) -> int:
        """For `set_epoch`. A loop that always ends in `break` goes through epochs too."""
        return self.epoch + self.cut_short

    @property
    def order_key(self) -> tuple[int, ...]:
        """What the shuffle follows from. The user's own seed gives one order in any epoch."""
        return (self.seed,) if self.seed < 0 else (self.seed, self.epoch)

    def next_epoch(self) -> "Position":
        return Position(max(self.seed, ~self.seed), self.epoch + 1, cut_short=self.cut_short)

    def next_attempt(self, after_peek: bool = False) -> "Position":
        """A new order comes from a new seed, so that any stored position keeps its meaning."""
        seed, cut_short = mix(*self[:3]), self.cut_short + (not after_peek)
        return Position(
            seed, self.epoch, self.attempt + 1, cut_short=cut_short, was_peeked=after_peek
        )


class Count(NamedTuple):
    """What a share holds once it is collated."""

    rows: int | None  # None if the batch does not show them.
    samples: int  # That went into it, and were not None.


class Step(NamedTuple):
    """One global batch, as far as this process holds it."""

    sizes: Sequence[int]  # Of every replica's share, before it was collated.
    shares: Sequence[Any]  # Of this process's replicas.
    content: int = 0  # A digest that every process should have got, if the source `may_differ`.
    is_local: bool = False  # Whether the sizes of other processes' shares are only guesses.
    counts: Sequence[Count] = ()  # Of `shares`, if they were collated here.
    mark: int = 0  # For the position after it.


class Source(ABC):
    loader: Any = None  # What the user gave.
    carried: Carried
    is_own = False  # Whether each process has its own data, and so its own `carried`.
    is_independent = False  # Whether reading must not wait for other processes.
    is_shuffled = False  # Whether the order follows from the seed, and is not compared otherwise.
    may_differ = False  # Whether processes could disagree about the global batches.
    may_change_rows = False  # Whether a share's size is known only to the process that has it.

    @abstractmethod
    def read(self, start: Position) -> Iterator[Step]:
        """One pass. It may reseed the global random streams as it likes."""

    def length(self) -> int | None:
        """The number of steps in a pass, if that is known."""
        return length_of(self.loader)

    def lengths(self) -> dict[str, int | None]:
        """Sizes on which all processes must agree."""
        return self._sizes() | {"number of batches": self.length()}

    def sizes_behind_position(self) -> dict[str, int | None]:
        """Those of `lengths` that must not change, if a place in an epoch is to mean the same."""
        return self._sizes()

    def _sizes(self) -> dict[str, int | None]:
        return {
            "number of rows": length_of(getattr(self.loader, "dataset", None)),
            "batch size": getattr(self.loader, "batch_size", None),
        }

    def check_items(self, workers: Group) -> None:  # noqa: B027
        """Raise if processes seem to hold different data, and reading will not show it."""

    def require_resumable(self, start: Position) -> None:  # noqa: B027
        """Raise if something besides `carried` keeps a restored pass from being as it would be."""

    def take_changes(self) -> dict[str, int | None]:
        """If the user has changed the data since the last call: facts on which all must agree."""
        return {}

    def take_new_seed(self) -> int | None:
        """The seed that the user has given the shuffle since the last call, if any."""
        return None

    def draw_seed(self) -> int:
        """A seed that follows from the user's own. Only shuffling consumes any randomness."""
        return digest(torch.get_rng_state())


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
