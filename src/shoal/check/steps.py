"""Noticing a script's steps: an optimizer's, or those by hand, as in `p.data -= rate * p.grad`."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal import compat
from shoal.base.nests import tensors_in
from shoal.check.comparison import Tensors, own_part
from shoal.check.observer import Models
from shoal.check.patching import around, wrap
from shoal.state.optimizers import parameters_of
from shoal.tensors.digests import digest


class StepListener(Protocol):
    models: Models

    def on_gradients(self, label: str, gradients: Tensors) -> None:
        """These may be about to be applied. `label` tells them from others of the same step."""

    def on_step(self, weights: Tensors, rates: list[float], is_exact: bool) -> None:
        """If it `is_exact`, the weights follow from the gradients alone."""


class OptimizerSteps:
    """Tells `listener` of each outermost `step()`, and of its gradients once they are final."""

    def __init__(self, listener: StepListener, by_hand: "HandSteps") -> None:
        self.idle = weakref.WeakSet[Optimizer]()  # Those that have not stepped yet.
        self._listener, self._by_hand = listener, by_hand
        self._stepping: Optimizer | None = None
        self._is_inside = False  # Whether that step has got past its hooks.
        self._evaluations = 0  # Of the gradients in this step. A closure may make several.

    def install(self) -> None:
        """Torch's hooks cannot be ordered, and gradients are final only after Shoal's has run."""
        with_hooks = Optimizer.profile_hook_step

        def hook_step(step: Callable[..., Any]) -> Callable[..., Any]:
            return around(with_hooks(around(step, self._inside_hooks)), self._outside_hooks)

        Optimizer.profile_hook_step = staticmethod(hook_step)  # type: ignore[method-assign,assignment]
        wrap(Optimizer, "__init__", self._on_new)

    def _on_new(self, original: Any, new: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        original(new, *args, **kwargs)
        self.idle.add(new)

    def _outside_hooks(self, step: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        self.idle.discard(optimizer)
        if self._stepping is not None:  # One optimizer is made of another.
            return step(optimizer, *args, **kwargs)
        self._stepping, self._evaluations, self._is_inside = optimizer, 0, False
        self._by_hand.stop()
        try:
            result = step(optimizer, *args, **kwargs)
            with _aside():
                rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
                # A line search also goes by the loss, so its rounding reaches the weights.
                self._listener.on_step(self._weights(), rates, is_exact=self._evaluations == 1)
            return result
        finally:
            self._stepping = None

    def _inside_hooks(self, step: Any, target: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return step(target, *args, **kwargs)
        self._is_inside = True
        if args and callable(args[0]):
            args = (functools.partial(self._evaluate, args[0]), *args[1:])
        elif callable(kwargs.get("closure")):
            kwargs["closure"] = functools.partial(self._evaluate, kwargs["closure"])
        else:
            self._evaluate(lambda: None)
        return step(target, *args, **kwargs)

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._evaluations += 1
        with _aside():
            gradients = {name: w.grad for name, w in self._weights().items() if w.grad is not None}
            self._listener.on_gradients(f"gradients-{self._evaluations}", gradients)
        return loss

    def _weights(self) -> Tensors:
        assert self._stepping is not None
        names = {id(tensor): name for name, tensor in self._listener.models.tensors().items()}
        return {
            names.get(id(weight), f"{type(self._stepping).__name__}.params[{index}]"): weight
            for index, weight in enumerate(parameters_of(self._stepping))
        }


class HandSteps:
    """A step is a change of weights between a backward and the next call of a module.

    So it does not matter how the update is written, but only later does it show which backward a
    step follows. With `waits`, as in the reference, `listener` hears only of that one, afterwards.
    The other runs hear of each at once, and so take the reference's gradients in time.
    """

    def __init__(self, listener: StepListener, waits: bool) -> None:
        self._listener, self._waits = listener, waits
        self._is_watching = True
        self._backwards = 0  # In this step.
        self._gradients: Tensors = {}  # Of the latest, if it waits.
        self._digests: dict[str, int] = {}  # Of the weights, when the latest backward ended.
        self._held: list[nn.Module] = []  # A script's last step may outlive its `main()`.
        self._depth = 0  # What runs inside a module or a backward is not the script's loop.
        self._owner = _this_thread()  # Nor is a loader's worker, whose transforms may be modules.

    def install(self) -> None:
        wrap(nn.Module, "__call__", self._around_call)
        wrap(torch.autograd, "backward", self._around_backward)
        wrap(torch.autograd, "grad", self._around_grad)

    def stop(self) -> None:
        self._is_watching, self._held, self._gradients, self._digests = False, [], {}, {}

    def look(self) -> None:
        """Report a step, if one has been taken since the latest backward."""
        if self._depth or not self._digests:
            return
        with _aside():
            now = _digests_of(weights := self._weights())
            if any(now.get(name, before) != before for name, before in self._digests.items()):
                if self._waits:
                    self._listener.on_gradients(f"backward-{self._backwards}", self._gradients)
                self._digests, self._backwards = {}, 0
                self._listener.on_step(weights, [], is_exact=True)
                self._held = []

    def _around_call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _this_thread() != self._owner:
            return original(module, *args, **kwargs)
        is_outermost = not self._depth
        with self._inside():
            result = original(module, *args, **kwargs)
        if is_outermost and self._digests:
            with _aside():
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
        with _aside():
            found = {name: gradient_of(weight) for name, weight in self._weights().items()}
            if gradients := {name: each for name, each in found.items() if each is not None}:
                self._note_weights()
                self._backwards += 1
                if self._waits:
                    self._gradients = {name: each.clone() for name, each in gradients.items()}
                else:
                    self._listener.on_gradients(f"backward-{self._backwards}", gradients)

    def _note_weights(self) -> None:
        self._held = self._listener.models.alive()
        self._digests = _digests_of(self._weights())

    def _weights(self) -> Tensors:
        tensors = self._listener.models.tensors().items()
        return {name: each for name, each in tensors if each.requires_grad and each.is_leaf}


@contextmanager
def _aside() -> Iterator[None]:
    with compat.tracing.unobserved(), torch.no_grad():
        yield


def _digests_of(weights: Tensors) -> dict[str, int]:
    return {name: digest(own_part(weight)) for name, weight in weights.items()}


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()
