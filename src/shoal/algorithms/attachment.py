"""What an algorithm has hooked into one replica's model, for those who save or replace weights."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary, ref

from torch import nn

from shoal.base import compat

_attachments: "WeakKeyDictionary[nn.Module, ref[Attachment]]" = WeakKeyDictionary()


class Attachment:
    """The model keeps this alive. Handles take part by having the methods that it looks for."""

    def __init__(self, model: nn.Module, algorithm: str) -> None:
        self.algorithm = algorithm
        self.handles: Sequence[Any] = ()
        self.finish: Callable[[], None] | None = None  # Set while a lazy model awaits its weights.
        _attachments[model] = ref(self)
        compat.keep_alive_with(model, self)

    @staticmethod
    def of(model: nn.Module) -> "Attachment | None":
        return _attachments[model]() if model in _attachments else None

    def states(self) -> list[Any]:
        return [handle.state_dict() for handle in self._having("state_dict")]

    def load(self, states: Sequence[Any]) -> None:
        """With other options, such as a monitor, the algorithm starts afresh."""
        if len(handles := self._having("state_dict")) == len(states):
            for handle, state in zip(handles, states, strict=True):
                handle.load_state_dict(state)

    def before_saving_weights(self) -> None:
        for handle in self._having("before_saving_weights"):
            handle.before_saving_weights()

    def after_replacing_weights(self) -> None:
        """Every replica calls this."""
        for handle in self._having("after_replacing_weights"):
            handle.after_replacing_weights()

    def _having(self, method: str) -> list[Any]:
        return [handle for handle in self.handles if hasattr(handle, method)]
