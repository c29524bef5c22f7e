"""Noticing edits that leave no mark on a tensor, such as a write through `.data`.

Only the contents can show those, and reading them is costly. So they are read only once the user
has had the tensors in hand.
"""

import weakref
from collections.abc import Callable
from typing import Any, final

from torch import Tensor
from torch.optim import Optimizer


@final
class WatchedParameters:
    """Calls the method `on_use` when an optimizer's parameters are taken from its groups.

    A scheduler reads the groups at every step, but never their parameters.
    """

    def __init__(self, optimizer: Optimizer, on_use: Callable[[], None]) -> None:
        self._swapped = []
        method = weakref.WeakMethod(on_use)  # The user's optimizer must not keep the copies alive.
        for group in optimizer.param_groups:
            own, group["params"] = group["params"], _WatchedList(group["params"])
            group["params"].on_use = lambda: (alive := method()) and alive()
            self._swapped.append((own, group["params"]))
        self._optimizer = optimizer

    def stop(self) -> None:
        """Put the optimizer's own lists back, with whatever was added or removed meanwhile."""
        for group in self._optimizer.param_groups:  # `load_state_dict` makes new groups.
            for own, watched in self._swapped:
                if group["params"] is watched:
                    own[:] = list.copy(watched)
                    group["params"] = own


def _telling(method: Callable[..., Any]) -> Any:
    def tell(self: "_WatchedList", *args: Any) -> Any:
        self.on_use()
        return method(self, *args)

    return tell


class _WatchedList(list[Tensor]):
    on_use: Callable[[], object]

    __iter__, __reversed__ = _telling(list.__iter__), _telling(list.__reversed__)
    __getitem__, copy = _telling(list.__getitem__), _telling(list.copy)
    __add__ = _telling(list.__add__)

    def __radd__(self, other: list[Tensor]) -> list[Tensor]:
        self.on_use()
        return NotImplemented  # The other list goes on, and so `+=` still works in place.

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (list.copy(self),)
