"""Working out what a mask, or anything else with an element for each pair of entries, can hold.

A trial's rows have a few entries, so its numbers say nothing of `mask | (distance > 5)`. Instead,
each operation is applied to all the values that its operands could have in any batch.
"""

from collections.abc import Sequence
from functools import partial
from itertools import product
from math import inf, isclose
from operator import add, mul
from typing import Any, NamedTuple

import torch

from shoal.whole.trial.recorder import Event
from shoal.whole.trial.refusals import refuse

Values = set[float | None]  # None stands for any number of ordinary size, such as a score.

_MOST_VALUES = 16  # Each operation could square their number.
_LARGE = 1e3  # No longer ordinary.
_HIDDEN = -5e3  # A score to which softmax gives a weight of exactly 0, even in float64.
# If one of these gives the same for -1 as for 1, it does so for every ordinary number.
_ABSORBING = frozenset("add sub mul where masked_fill addmm baddbmm native_dropout".split())  # noqa: SIM905


class Pairs(NamedTuple):
    between: Values  # For entries of two rows.
    itself: Values  # For an entry and itself.

    def hides_other_rows(self) -> bool:
        """In a softmax. An entry whose scores were all equally low would average the batch."""
        is_low = all(each is not None and each < _HIDDEN for each in self.between)
        sees_itself = all(each is None or each > -_LARGE for each in self.itself)
        return is_low and (sees_itself or self.between == {-inf})


def anything(dtype: torch.dtype) -> Pairs:
    return Pairs({0, 1}, {0, 1}) if dtype is torch.bool else Pairs({None}, {None})


def after(event: Event, operands: Sequence[Pairs]) -> Pairs:
    """What the result can hold. The operation works pair by pair, or is a product of matrices."""
    name, unknown = event.name, anything(event.outputs[0].dtype)
    apply: Any = partial(_compute, event)
    if name in ("tril", "triu"):
        has_diagonal = event.settings["diagonal"] * (1 if name == "tril" else -1) >= 0
        return Pairs(operands[0].between | {0}, operands[0].itself if has_diagonal else {0})
    if name == "native_dropout" or (name.endswith("mm") and event.settings.get("beta") == 1):
        apply, operands = mul if name == "native_dropout" else add, [operands[0], unknown]
    elif event.is_random or name.endswith("mm"):
        return unknown

    def results(*given: float | None) -> Values:
        found = [apply(*each) for each in product(*((-1, 1) if x is None else (x,) for x in given))]
        is_absorbed = name in _ABSORBING and isclose(min(found), max(found), rel_tol=1 / _LARGE)
        if None not in given or is_absorbed:
            return {found[0]}
        return unknown.between | {each for each in found if abs(each) > _LARGE}

    def in_place(*columns: Values) -> Values:
        found = {each for given in product(*columns) for each in results(*given)}
        return found if len(found) <= _MOST_VALUES else {None, -inf, inf}

    try:
        return Pairs(*map(in_place, *operands))
    except (AttributeError, RuntimeError, TypeError):  # It takes no single real numbers.
        raise refuse(f"uses `{name}` on pairs of entries") from None


def _compute(event: Event, *numbers: float) -> Any:
    """The operation's result, if its tensors were these numbers."""
    tensors = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    given = {v.argument: x.to(v.dtype) for v, x in zip(event.inputs, tensors, strict=True)}
    if event.name == "to_copy":
        return given["self"].to(event.outputs[0].dtype).item()
    return getattr(torch.ops.aten, event.name)(**event.settings, **given).item()
