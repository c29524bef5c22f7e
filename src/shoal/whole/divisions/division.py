"""What every division can do, and the plain ones."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, final

from torch import Tensor

from shoal.whole.divisions.batch import Level, Numbers, RowRange
from shoal.whole.divisions.sample import Sample
from shoal.whole.split.tensor import SplitTensor

# `glue(own, axis, level)` is the tensor of all parts' entries. With no level, each has any number.
Glue = Callable[[Tensor, int, int | None], Tensor]


class Misfit(Exception):
    """An argument's values are not what its division says."""


def require(condition: Any) -> None:
    if not condition:
        raise Misfit


def on_host(tensor: Tensor) -> Numbers:
    """Every replica calls this. It waits for a GPU."""
    whole = tensor.gather_whole("finding the rows") if isinstance(tensor, SplitTensor) else tensor
    return whole.numpy(force=True)


class _Unusable:
    """In a trial, code can do nothing with it but hand it on."""

    __eq__ = __bool__ = __hash__ = __repr__ = None  # type: ignore[assignment]


class Division(ABC):
    """How an argument or a result belongs to the rows of a batch."""

    between = ""  # If its values say which entries are whose: what such rows are called.

    @property
    def axes(self) -> tuple[int, ...]:
        """Those of a tensor whose lengths go by the batch."""
        return ()

    @abstractmethod
    def take(self, whole: Any, part: RowRange) -> Any:
        """What the argument would be in a batch of only those rows."""

    def join(self, own: Any, part: RowRange, glue: Glue) -> Any:
        """The whole batch's result, from the part's."""
        raise NotImplementedError(f"No trial finds {self} among the results.")

    def stand_in(self, whole: Any, sample: Sample) -> Any:
        """An argument like it, for a trial on a ragged batch."""
        return _Unusable()

    def totals(self, whole: Any) -> Mapping[int, int]:
        """The numbers of entries that its shape gives, by level."""
        return {}

    def levels(
        self, whole: Any, totals: Mapping[int, int], known: Mapping[int, Level]
    ) -> Mapping[int, Level]:
        """The levels that its values give, if they mark rows. Raises `Misfit`.

        `known` has those that other arguments have given. All that `take` and a trial's evidence
        rest on is checked here, since any call may have other values.
        """
        return {}


@dataclass(frozen=True)
class Axis(Division):
    """A tensor with an index along `axis` for each row, or for each entry of another level."""

    axis: int
    level: int = 0

    @property
    def axes(self) -> tuple[int, ...]:
        return (self.axis,)

    def take(self, whole: Any, part: RowRange) -> Any:
        return part.cut(whole, self.axis, self.level)

    def join(self, own: Any, part: RowRange, glue: Glue) -> Any:
        return glue(own, self.axis, self.level)

    def stand_in(self, whole: Any, sample: Sample) -> Any:
        return sample.cut(whole, self.axis, self.level)

    def totals(self, whole: Any) -> Mapping[int, int]:
        return {self.level: whole.shape[self.axis]}


@final
@dataclass(frozen=True)
class Total(Division):
    """An integer that says how many entries a level has, as `num_graphs` does."""

    level: int

    def take(self, whole: Any, part: RowRange) -> Any:
        return part.batch[self.level].count(part.rows)

    def stand_in(self, whole: Any, sample: Sample) -> Any:
        return sample.batch[self.level].total

    def totals(self, whole: Any) -> Mapping[int, int]:
        return {self.level: whole}


@final
@dataclass(frozen=True)
class Unread(Division):
    """An integer that the module only hands on to flash attention, as the longest row's length."""

    def take(self, whole: Any, part: RowRange) -> Any:
        return whole
