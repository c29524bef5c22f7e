"""A call of a row-wise module on a ragged batch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import cycle
from typing import Any, final

from torch import Tensor

from shoal.base.errors import ShoalError
from shoal.whole import arguments, boundary, draws
from shoal.whole.boundary import RowLayout
from shoal.whole.divisions.lists import Items, listed
from shoal.whole.row_wise import UNFORESEEN, RowWiseCall


@final
class RaggedCall(RowWiseCall):
    """How arguments with these very values are divided."""

    def run(self, call: Any, leaves: list[Any], may_gather: bool) -> Any:
        plan = self._plan
        if has_lists := any(isinstance(each, Items) for each in plan.divisions):
            leaves = arguments.leaves_of(call := listed(call))
        inside = arguments.map_once(self._enter, leaves, plan.divisions)
        outside = {id(x): leaf for x, leaf in zip(inside, leaves, strict=True) if type(x) is Tensor}
        args, kwargs = arguments.unflatten(call, iter(inside))
        result = self._run(args, kwargs, inside)

        outputs = arguments.leaves_of(result := listed(result) if has_lists else result, ())
        if len(outputs) != len(plan.results):
            raise ShoalError(UNFORESEEN.format(self._name, "other things than in its trial"))
        glue = partial(self._glue, may_gather)
        for own, division in zip(outputs, plan.results, strict=True):
            if id(own) in outside:
                continue
            if division is None:
                outside[id(own)] = self._leave(own, None, False, self._observer)
            else:
                outside[id(own)] = division.join(own, self._share, glue)
        return arguments.unflatten(result, map(outside.get, map(id, outputs)), ())

    def _glue(self, may_gather: bool, own: Tensor, axis: int, level: int | None) -> Tensor:
        share, communicator, length = self._share, self._communicator, own.shape[axis]
        sizes = communicator.share_counts(length, "a list") if level is None else share.sizes[level]
        if length != sizes[communicator.rank]:
            raise ShoalError(UNFORESEEN.format(self._name, "other things than in its trial"))
        whole = self._leave(own, RowLayout(axis, sizes, communicator), may_gather, self._observer)
        if level and share.batch[level].is_interleaved:
            places = share.by_replica(own, level).argsort()
            return boundary.as_plain(whole).index_select(axis, places)
        return whole  # type: ignore[no-any-return]

    def _drawing(self) -> AbstractContextManager[None]:
        return draws.diverted(partial(self._fill, cycle(self._plan.ragged_draws)))

    def _fill(self, planned: Iterator[Any], op: Any, own: Tensor, *args: Any, **kwargs: Any) -> Any:
        axes, level = next(planned)
        length = self._share.sizes[level][self._communicator.rank]
        if any(own.shape[axis : axis + 1] != (length,) for axis in axes):
            raise ShoalError(UNFORESEEN.format(self._name, "from other draws than in its trial"))
        return self._share.fill(axes, level, op, own, *args, **kwargs)
