"""Watching a script between its steps: its models, its batches and the operations that it runs."""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from shoal import compat
from shoal.base.nests import tensors_in
from shoal.check.chance import Chance
from shoal.check.comparison import coarsest, precision_of
from shoal.check.patching import wrap
from shoal.check.records import Batch, Step
from shoal.per_replica.loop import PerReplicaLoop
from shoal.tensors.digests import digest
from shoal.whole.calls import DividedModule

_MEANS = (torch.ops.aten.nll_loss_forward.default, torch.ops.aten.nll_loss2d_forward.default)
_DIVIDE = torch.ops.aten.div.Tensor
_CONVOLUTION = torch.ops.aten.convolution_backward.default
_RELU = torch.ops.aten.threshold_backward.default
_LEAKY_RELU = torch.ops.aten.leaky_relu_backward.default
_RAMP_WIDTHS = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.1}  # float64 needs none.


class Models:
    """Every model that the script has given to Shoal or called, by a name that all runs share."""

    def __init__(self, on_new: Callable[[Tensor], None]) -> None:
        self._on_new = on_new  # It is given each parameter.
        self._names = weakref.WeakKeyDictionary[nn.Module, str]()
        self._seen = weakref.WeakSet[nn.Module]()  # With all of their parts.
        self._counts: Counter[str] = Counter()

    def install(self) -> None:
        wrap(nn.Module, "__call__", self._on_call)  # A global hook would change what is divided.

    def _on_call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if compat.hooks.attached(module, DividedModule) is None:
            self.add(module)
        return original(module, *args, **kwargs)

    def add(self, model: nn.Module) -> None:
        model = compat.uncompiled_module(model)
        if model in self._seen:
            return
        self._seen.update(model.modules())
        if [*model.parameters(), *model.buffers()]:
            self._counts[kind := type(model).__name__] += 1
            self._names[model] = kind if self._counts[kind] == 1 else f"{kind}#{self._counts[kind]}"
            for parameter in model.parameters():
                self._on_new(parameter)

    def alive(self) -> list[nn.Module]:
        return list(self._names)

    def tensors(self) -> dict[str, Tensor]:
        """Their parameters and buffers, each once, but for caches that no state dict has."""
        found: dict[int, tuple[str, Tensor]] = {}
        for model, prefix in list(self._names.items()):
            for key, tensor in model.state_dict(keep_vars=True).items():
                if isinstance(tensor, Tensor) and not is_lazy(tensor) and not tensor.is_meta:
                    found.setdefault(id(tensor), (f"{prefix}.{compat.plain_key(key)}", tensor))
        return dict(found.values())


class Observer(compat.tracing.TorchDispatchMode):
    """Fills in `step`, and hands random operations to a `Chance`."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.step = Step()
        self._chance = Chance()

    def install(self) -> None:
        self._chance.install()
        wrap(nn.Module, "__call__", self._on_call)
        wrap(PerReplicaLoop, "state_count", self._on_weigh)
        self.__enter__()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            return self._chance.draw(op, args, kwargs or {})
        if (op is _RELU or op is _LEAKY_RELU) and args[1].dtype in _RAMP_WIDTHS:
            return _smoothed(op, *args)
        result = op(*args, **kwargs or {})
        if compat.backward_id() != compat.NO_BACKWARD:
            self._note_precision(op, result)
        elif op in _MEANS and args[0].requires_grad:
            self._note_denominator(result[1])
        elif op is _DIVIDE and result.ndim == 0 and getattr(args[0], "requires_grad", False):
            self._note_denominator(args[1])
        return result

    def _note_precision(self, op: Any, result: Any) -> None:
        for tensor in tensors_in(result):
            precision = precision_of(tensor.dtype) if tensor.ndim else "float64"
            if precision == "float32" and _may_use_tf32(op, tensor):
                precision = "float16"
            self.step.precision = coarsest(self.step.precision, precision)

    def _note_denominator(self, count: Any) -> None:
        if isinstance(count, (int, float)) or (_is_plain(count) and not count.requires_grad):
            self.step.denominators.append(float(abs(count)))

    def _on_weigh(self, original: Callable[..., float], loop: PerReplicaLoop, count: Any) -> float:
        self.step.is_weighed = True
        return original(loop, count)

    def _on_call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_divided = compat.hooks.attached(module, DividedModule) is not None  # It counts its work.
        is_training = torch.is_grad_enabled() and [*module.parameters(recurse=False)]
        if is_training and not is_divided and (given := tensors_in((args, kwargs))):
            with compat.tracing.unobserved():
                self._note_input(given[0])
        return original(module, *args, **kwargs)

    def _note_input(self, tensor: Tensor) -> None:
        self.step.work += tensor.numel()
        if self.step.batch is None and _is_plain(tensor):
            magnitude = float((tensor.detach() * 1.0).abs().nansum(dtype=torch.float64))
            self.step.batch = Batch(list(tensor.shape), digest(tensor), magnitude)


def _smoothed(op: Any, grad: Tensor, activation: Tensor, setting: float, *_: Any) -> Tensor:
    """A ReLU's backward, with a ramp for its jump. `setting` is its threshold, or negative slope.

    An activation that rounds to the other side of 0 switches its whole gradient on or off. With
    rounding of 1e-6 that befalls a millionth of them, which moves a layer's gradient by the square
    root of that, 0.1%, and a deep network's by more than a real fault would.
    """
    threshold, leak = (setting, 0.0) if op is _RELU else (0.0, setting)
    ramp = ((activation - threshold) / _RAMP_WIDTHS[activation.dtype]).clamp(0, 1)
    slope = leak + (1 - leak) * ramp
    return torch.where(slope == 0, 0, grad * slope)  # Like ReLU, it stops an infinite gradient.


def _is_plain(tensor: Any) -> bool:
    """Whether its values can simply be read."""
    if type(tensor) is not Tensor or compat.tracing.is_being_transformed():
        return False
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)


def _may_use_tf32(op: Any, tensor: Tensor) -> bool:
    if not tensor.is_cuda:
        return False
    settings: Any = torch.backends.cudnn.conv if op is _CONVOLUTION else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return bool(settings.fp32_precision == "tf32")
