"""The record of one prepared model, which owns every hook that Shoal has put on it."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from torch import nn

from shoal import compat
from shoal.step.gradients import GradientTable
from shoal.step.loop import TrainingLoop


class PreparedModel:
    """The model keeps this alive. Its copies and pickles leave it out.

    A handle may take part in checkpoints, by having `state_dict` and `load_state_dict`, and hear of
    them, by having `before_saving_weights` or `after_replacing_weights`.
    """

    def __init__(
        self, model: nn.Module, loop: TrainingLoop, algorithm: Any, has_optimizer: bool
    ) -> None:
        self.model = weakref.ref(model)
        self.loop = loop
        self.algorithm = type(algorithm).__name__  # Checkpoints store it.
        self.is_asynchronous: bool = algorithm.asynchronous
        self.is_whole_batch = False  # Whether it came from `distribute`.
        self.options: object = None  # Those that `distribute` was given.
        self._is_given_optimizer = has_optimizer
        self.finish: Callable[[], None] | None = None  # Set while a lazy model awaits its weights.
        self.on_change: list[Callable[[], None]] = []  # Called when its layers have changed.
        self._handles: list[Any] = [compat.hooks.attach(model, self)]

    @staticmethod
    def of(model: nn.Module) -> "PreparedModel | None":
        return compat.hooks.attached(model, PreparedModel)

    @property
    def gradients(self) -> GradientTable | None:
        """Its table, if the synchronous step averages its gradients."""
        model = self.model()
        return None if model is None else compat.hooks.attached(model, GradientTable)

    @property
    def has_optimizer(self) -> bool:
        table = self.gradients
        return self._is_given_optimizer or (table is not None and table.has_optimizer)

    def own(self, handles: Iterable[compat.hooks.Handle]) -> None:
        self._handles += handles

    def remove(self) -> None:
        """Make the model a plain one again."""
        handles, self._handles, self.finish = self._handles, [], None
        self.on_change.clear()
        # An algorithm of the user's may return objects that only have state.
        compat.hooks.remove_all(handle for handle in reversed(handles) if hasattr(handle, "remove"))

    def states(self) -> list[Any]:
        return [handle.state_dict() for handle in self._having("state_dict")]

    def load(self, states: Sequence[Any]) -> None:
        """With other options, such as a monitor, the algorithm starts afresh."""
        if len(handles := self._having("state_dict")) == len(states):
            for handle, state in zip(handles, states, strict=True):
                handle.load_state_dict(state)

    def notify(self, event: Literal["before_saving_weights", "after_replacing_weights"]) -> None:
        """Call that method of each handle that has it. Every replica tells of a replacement."""
        for handle in self._having(event):
            getattr(handle, event)()

    def _having(self, method: str) -> list[Any]:
        return [handle for handle in self._handles if hasattr(handle, method)]
