"""Noticing steps that a script takes with no optimizer, as with `p.data -= rate * p.grad`."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shoal import compat
from shoal.base.nests import tensors_in
from shoal.check.comparison import own_part
from shoal.check.observer import Models
from shoal.check.patching import wrap
from shoal.tensors.digests import digest

Tensors = dict[str, Tensor]


class HandSteps:
    """A step is a change of weights between a backward and the next call of a module.

    So it does not matter how the update is written. `on_backward` gets the gradients of each
    backward, and `on_step` the weights. Neither is called after `stop`.
    """

    def __init__(
        self,
        models: Models,
        on_backward: Callable[[Tensors], None],
        on_step: Callable[[Tensors], None],
    ) -> None:
        self._is_watching = True
        self._models = models
        self._on_backward = on_backward
        self._on_step = on_step
        self._digests: dict[str, int] = {}  # Of the weights, when the latest backward ended.
        self._held: list[nn.Module] = []  # A script's last step may outlive its `main()`.
        self._depth = 0  # What runs inside a module or a backward is not the script's loop.
        self._owner = _this_thread()  # Nor is a loader's worker, whose transforms may be modules.

    def install(self) -> None:
        wrap(nn.Module, "__call__", self._around_call)
        wrap(torch.autograd, "backward", self._around_backward)
        wrap(torch.autograd, "grad", self._around_grad)

    def stop(self) -> None:
        self._is_watching, self._held = False, []

    def look(self) -> None:
        """Report a step, if one has been taken since the latest backward."""
        if self._depth or not (self._is_watching and self._digests):
            return
        with compat.tracing.unobserved(), torch.no_grad():
            weights = self._weights()
            now = _digests_of(weights)
            if any(now.get(name, before) != before for name, before in self._digests.items()):
                self._digests = {}
                self._on_step(weights)
                self._held = []

    def _around_call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _this_thread() != self._owner:
            return original(module, *args, **kwargs)
        is_outermost = not self._depth
        with self._inside():
            result = original(module, *args, **kwargs)
        if is_outermost and self._is_watching and self._digests:
            with compat.tracing.unobserved():
                self._note_weights()  # What a forward does to them, as `max_norm` does, is no step.
        return result

    def _around_backward(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._inside():
            result = original(*args, **kwargs)
        self._after_backward(lambda weight: weight.grad)
        return result

    def _around_grad(self, original: Any, outputs: Any, inputs: Any, *args: Any, **kw: Any) -> Any:
        if isinstance(inputs, Iterator):
            inputs = tuple(inputs)  # Such as `model.parameters()`, which can be read only once.
        with self._inside():
            result = original(outputs, inputs, *args, **kw)
        gradients = result.values() if isinstance(result, dict) else result
        found = dict(zip(map(id, tensors_in(inputs)), gradients, strict=False))
        self._after_backward(lambda weight: found.get(id(weight)))
        return result

    @contextmanager
    def _inside(self) -> Iterator[None]:
        self.look()
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _after_backward(self, gradient_of: Callable[[Tensor], Tensor | None]) -> None:
        if self._depth or not self._is_watching or compat.tracing.is_being_transformed():
            return
        with compat.tracing.unobserved(), torch.no_grad():
            found = {name: gradient_of(weight) for name, weight in self._weights().items()}
            if gradients := {name: each for name, each in found.items() if each is not None}:
                self._note_weights()
                self._on_backward(gradients)

    def _note_weights(self) -> None:
        self._held = self._models.alive()
        self._digests = _digests_of(self._weights())

    def _weights(self) -> Tensors:
        tensors = self._models.tensors().items()
        return {name: each for name, each in tensors if each.requires_grad and each.is_leaf}


def _digests_of(weights: Tensors) -> dict[str, int]:
    return {name: digest(own_part(weight)) for name, weight in weights.items()}


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()
