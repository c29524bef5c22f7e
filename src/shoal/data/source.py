"""The interface between a distributed dataset and the things that it can read from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shoal.base.digests import digest
from shoal.data.randomness import get_state


@dataclass(frozen=True)
class Readers:
    """Whom one process reads for: its own `replicas`, out of `size` in the job."""

    replicas: range
    size: int


class Position(NamedTuple):
    """Where a pass begins, and all that its randomness depends on."""

    seed: int
    epoch: int = 0
    attempt: int = 0  # How many passes over this epoch were abandoned.
    batches: int = 0
    samples: int = 0


class Step(NamedTuple):
    """One global batch, as far as this process holds it."""

    sizes: Sequence[int]  # Of every replica's share.
    shares: Sequence[Any]  # Of this process's replicas.
    content: int = 0  # A digest that every process should have got, if the source `may_differ`.
    is_local: bool = False  # Whether the sizes of other processes' shares are only guesses.


class Source(ABC):
    loader: Any = None  # What the user gave.
    is_independent = False  # Whether reading must not wait for other processes.
    may_differ = False  # Whether processes could disagree about the global batches.

    @abstractmethod
    def read(self, start: Position) -> Iterator[Step]:
        """One pass. It may reseed the global random streams as it likes."""

    def length(self) -> int | None:
        """The number of steps in a pass, if that is known."""
        return length_of(self.loader)

    def lengths(self) -> dict[str, int | None]:
        """Sizes on which all processes must agree."""
        return {
            "number of rows": length_of(getattr(self.loader, "dataset", None)),
            "batch size": getattr(self.loader, "batch_size", None),
            "number of batches": self.length(),
        }

    def sizes_behind_position(self) -> dict[str, int | None]:
        """Those of `lengths` that must not change, if a place in an epoch is to mean the same."""
        lengths = self.lengths()
        return {name: lengths[name] for name in ("number of rows", "batch size")}

    def draw_seed(self) -> int:
        """A seed that follows from the user's own. Only shuffling consumes any randomness."""
        return digest(get_state()["torch"])


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def announce_epoch(data: Any, epoch: int) -> None:
    """Call `set_epoch` wherever in a loader, its dataset or its samplers there is one."""
    seen: list[Any] = []
    pending = [data]
    while pending:
        part = pending.pop()
        if part is not None and not any(part is other for other in seen):
            seen.append(part)
            # An epoch that cannot have come from us is the user's own choice, and stands.
            is_ours = getattr(part, "epoch", 0) in (0, epoch - 1, epoch)
            if is_ours and callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)
            pending += [
                getattr(part, name, None) for name in ("batch_sampler", "sampler", "dataset")
            ]
