"""What each replica counts for in a batch, and the tags by which a batch is recognised later."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor


class BatchId(NamedTuple):
    """A batch's place in the job's input. It is the same on every replica."""

    dataset: int
    epoch: int
    batch: int
    attempt: int = 0  # Which of the epoch's shuffled orders.

    def __str__(self) -> str:
        again = f", shuffled anew after {self.attempt} unfinished passes" if self.attempt else ""
        return f"batch {self.batch} of epoch {self.epoch} of dataset {self.dataset}{again}"


class Shares:
    """One weight a replica: its rows of the batch at `place`, or what it gave to `weigh`.

    If it `is_local`, the other replicas were not asked, and their parts are only guesses.
    """

    __slots__ = ("factors", "is_local", "parts", "place")

    def __init__(
        self, parts: tuple[float, ...], place: BatchId | None = None, is_local: bool = False
    ) -> None:
        self.parts = parts
        self.place = place
        self.is_local = is_local
        # The plain mean of values scaled by these is their weighted mean. Equal parts give ones.
        self.factors = _factors(parts)

    def complete(self, parts: tuple[float, ...]) -> None:
        """Replace the guesses by what the other replicas really have."""
        self.parts, self.factors, self.is_local = parts, _factors(parts), False

    @property
    def is_even(self) -> bool:
        return self.factors.count(1.0) == len(self.factors)

    def __str__(self) -> str:
        return ":".join(f"{part:g}" for part in self.parts)


@lru_cache(maxsize=1024)
def _factors(parts: tuple[float, ...]) -> tuple[float, ...]:
    if parts.count(parts[0]) == len(parts):
        return (float(parts[0] > 0),) * len(parts)
    total = sum(parts)
    return tuple(part * len(parts) / total for part in parts)


# The tag is on the storage, so views of a batch have it too, and it dies with the batch.
# It goes by offset, since several batches may be slices of one tensor.
_TAG = "_shoal_shares"


def tag(tensors: Iterable[Tensor], shares: Shares) -> None:
    for tensor in tensors:
        if not tensor.is_sparse and not tensor.is_nested and not tensor.is_sparse_csr:
            tags = vars(tensor.untyped_storage()).setdefault(_TAG, {})
            tags[tensor.storage_offset()] = shares


def tags_of(tensors: Iterable[Tensor]) -> list[Shares]:
    """The shares of the batches that these tensors are, or are views of."""
    found = []
    for tensor in tensors:
        try:
            tags = getattr(tensor.untyped_storage(), _TAG, None)
        except (NotImplementedError, RuntimeError):  # Sparse, or inside `torch.func`.
            continue
        if tags:
            shares = (
                next(iter(tags.values())) if len(tags) == 1 else tags.get(tensor.storage_offset())
            )
            if shares is not None and shares not in found:
                found.append(shares)
    return found


def rows_of_all(rows_each: int, replicas: int) -> int:
    """The whole batch, for a trainer whose batch size is per replica.

    Call it through this module: `shoal check` replaces it, to give one process the same batch.
    """
    return rows_each * replicas
