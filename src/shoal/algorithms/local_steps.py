"""The parts of an update rule in which gradients stay local."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal import compat
from shoal.algorithms.replica import Replica
from shoal.state.optimizers import parameters_of
from shoal.step.gradients import accumulator, needs_a_row
from shoal.step.optimizer_finder import optimizer_finder
from shoal.step.prepared import PreparedModel

# Gets the number of steps that came before this one, and the optimizer's parameters.
Action = Callable[[int, list[Tensor]], object]


class AroundStep:
    """A rule for one optimizer: what to do `before` and `after` its steps, which this counts."""

    def __init__(
        self, optimizer: Optimizer, before: Action | None = None, after: Action | None = None
    ) -> None:
        self.optimizer = optimizer
        self._steps = 0
        self._handles = [
            optimizer.register_step_pre_hook(partial(self._act, before, 0)),
            optimizer.register_step_post_hook(partial(self._act, after, 1)),
        ]

    def remove(self) -> None:
        compat.hooks.remove_all(self._handles)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]

    @compat.eager
    def _act(self, action: Action | None, steps_taken: int, optimizer: Optimizer, *_: Any) -> None:
        if action is not None:
            with torch.no_grad():
                action(self._steps, parameters_of(optimizer))
        self._steps += steps_taken


def require_optimizers(algorithm: object, optimizers: Sequence[Optimizer]) -> None:
    if not optimizers:
        raise ValueError(
            f"{type(algorithm).__name__} acts at each step, so it needs the optimizer: "
            "`strategy.prepare(model, optimizer, algorithm=...)`."
        )


def keep_gradients_local(
    replica: Replica, model: nn.Module, optimizers: Sequence[Optimizer], is_asynchronous: bool
) -> list[compat.hooks.Handle]:
    """A replica with no rows, or of weight 0, adds nothing to its gradient: it might add NaN."""
    screen = _Screen(model, partial(_screen, replica, is_asynchronous))
    handles: list[compat.hooks.Handle] = [screen]
    if (record := PreparedModel.of(model)) is not None:
        record.on_change.append(screen.follow)
    after_step = compat.eager(lambda *_: replica.loop.weights.on_step())
    for optimizer in optimizers:
        optimizer_finder.expect(optimizer)
        handles.append(optimizer.register_step_post_hook(after_step))
    return handles


class _Screen:
    """Keeps a hook on the accumulator of each parameter that the model has now."""

    def __init__(self, model: nn.Module, hook: Callable[..., Any]) -> None:
        self._model, self._hook = weakref.ref(model), hook
        self._hooks: list[compat.hooks.Handle] = []
        self.follow()

    def follow(self) -> None:
        self.remove()
        parameters = model.parameters() if (model := self._model()) is not None else ()
        # A node's hooks last only as long as it does.
        self._nodes = [accumulator(p) for p in parameters if p.is_leaf and needs_a_row(p)]
        self._hooks = [node.register_prehook(self._hook) for node in self._nodes]

    def remove(self) -> None:
        compat.hooks.remove_all(self._hooks)
        self._nodes = []


@compat.uncompiled
def _screen(replica: Replica, is_asynchronous: bool, gradients: object) -> tuple[None] | None:
    replica.progress.is_accumulating, replica.is_asynchronous = True, is_asynchronous
    weights = replica.loop.weights
    return (None,) if weights.is_sitting_out or weights.is_idle else None
