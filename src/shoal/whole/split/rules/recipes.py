"""Deciding once how an operator runs, since a training loop makes the same calls at every step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from shoal.whole.split.rules.operand import Split

Handler = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_NUMBERS = frozenset([int, float, bool])
_MOST_REMEMBERED = 2048  # For each operator.


class Recipe(ABC):
    """What to do for any call like the one that it was made for. It keeps none of its operands.

    Calls are alike if their tensors differ only in their values, and the other arguments are equal.
    """

    @abstractmethod
    def apply(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


def remembering(decide: Handler) -> Handler:
    """`decide` gives the operator's result, or a recipe for it, which is then used again."""
    known: dict[Hashable, Recipe] = {}

    def handler(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = _describe((*args, *kwargs, *kwargs.values()) if kwargs else args)
        recipe = known.get(key)
        if recipe is None:
            recipe = decide(args, kwargs)
            if not isinstance(recipe, Recipe):
                return recipe
            if len(known) >= _MOST_REMEMBERED:
                known.clear()
            known[key] = recipe
        return recipe.apply(args, kwargs)

    return handler


def _describe(values: Iterable[Any]) -> Hashable:
    found: list[Hashable] = []
    for value in values:
        if type(value) in _NUMBERS:  # The commonest, and `isinstance` is slow to rule out a tensor.
            found.append(value)
        elif isinstance(value, Split):
            found += value.placement, value.split_memory.whole is None
        elif isinstance(value, (list, tuple)):
            found.append(_describe(value))
        elif isinstance(value, Tensor):
            is_strided = value.layout is torch.strided
            found.append((value.shape, value.stride(), value.dtype) if is_strided else value.layout)
        else:
            found.append(value)
    return tuple(found)
