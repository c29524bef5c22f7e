"""Making a parameter's gradient the whole batch's, where the step's mean would come too late."""

from collections import deque
from functools import partial

import torch
from torch import Tensor

from shoal import compat
from shoal.step.samples import DIFFERENT_LOSSES
from shoal.whole import boundary
from shoal.whole.context import Context

_OUTPUT_GRADIENT = DIFFERENT_LOSSES, "the gradient of the model's output"


class EarlyMeans:
    """Averages a parameter's gradient as soon as it is complete, if someone sees it before `.grad`.

    That is so under `autograd.grad`, and for the user's own hooks. It costs a collective for each
    parameter, so the hooks that do it are added only once there is a need.
    """

    def __init__(self, context: Context, parameters: list[Tensor]) -> None:
        self._context = context
        self._samples = context.replica.step.samples
        self._parameters = parameters  # The table's own list, which grows.
        self._hooks: dict[int, compat.hooks.Handle] = {}
        self._is_needed_for_all = False
        self._backward_id = -1
        # The latest backwards that return gradients. Torch tells that to nodes, but not to hooks.
        self._returning = deque[int](maxlen=8)

    def remove(self) -> None:
        compat.hooks.remove_all(self._hooks.values())
        self._hooks.clear()

    def follow(self) -> None:
        """Hook the parameters that have come to need it."""
        for parameter in self._parameters:
            is_needed = self._is_needed_for_all or any(compat.tracing.gradient_hooks(parameter))
            if is_needed and parameter.requires_grad and id(parameter) not in self._hooks:
                hook = torch.utils.hooks.unserializable_hook(partial(self._mean, parameter))
                self._hooks[id(parameter)] = handle = parameter.register_hook(hook)
                hooks = compat.tracing.gradient_hooks(parameter)[0]
                for key in [key for key in hooks if key != handle.id]:
                    hooks[key] = hooks.pop(key)  # Ours runs first. C++ ignores `move_to_end`.

    def observe(self, grad: Tensor) -> None:
        """A backward is about to enter a row-wise module. All must have come with this `grad`."""
        if type(grad) is Tensor and grad.layout is torch.strided:
            self._samples.add(_OUTPUT_GRADIENT, grad)
        else:  # A split one is made of operands that were noted as they were used.
            self._samples.add_among(_OUTPUT_GRADIENT, [grad.to_dense() if grad.is_sparse else grad])
        if (backward_id := compat.backward_id()) != self._backward_id:
            self._backward_id = backward_id
            if compat.in_autograd_grad():
                self._returning.append(backward_id)
                self._is_needed_for_all = True
                self.follow()

    @compat.uncompiled
    def _mean(self, parameter: Tensor, grad: Tensor | None) -> Tensor | None:
        before, after = compat.tracing.gradient_hooks(parameter)
        is_seen = compat.backward_id() in self._returning or len(before) > 1 or after
        if grad is None or not is_seen or self._context.scope != "whole batch":
            return None
        return self._averaged(grad)

    @compat.dispatch.outside_vmap
    def _averaged(self, grad: Tensor) -> Tensor:
        return boundary.mean_over_replicas(grad, self._context.communicator)
