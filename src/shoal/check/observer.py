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
from shoal.check import kinks
from shoal.check.chance import Chance
from shoal.check.comparison import coarsest, precision_of
from shoal.check.patching import wrap
from shoal.check.records import Batch, Step
from shoal.step.replica import Replica
from shoal.tensors.digests import digest
from shoal.whole.calls import DividedModule

_MEANS = (torch.ops.aten.nll_loss_forward.default, torch.ops.aten.nll_loss2d_forward.default)
_DIVIDE = torch.ops.aten.div.Tensor
_CONVOLUTION = torch.ops.aten.convolution_backward.default


class Models:
    """Every model that the script has given to Shoal or called, by a name that all runs share."""

    def __init__(self, on_new: Callable[[nn.Module], None]) -> None:
        self._on_new = on_new
        self._names = weakref.WeakKeyDictionary[nn.Module, str]()
        self._seen = weakref.WeakSet[nn.Module]()  # With all of their parts.
        self._counts: Counter[str] = Counter()

    def add(self, model: nn.Module) -> None:
        model = compat.uncompiled_module(model)
        if model in self._seen:
            return
        self._seen.update(model.modules())
        if any(True for _ in model.parameters()) or any(True for _ in model.buffers()):
            self._counts[kind := type(model).__name__] += 1
            self._names[model] = kind if self._counts[kind] == 1 else f"{kind}#{self._counts[kind]}"
            self._on_new(model)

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

    def __init__(self, models: Models) -> None:
        super().__init__()
        self.step = Step()
        self._models = models
        self._chance = Chance()

    def install(self) -> None:
        self._chance.install()
        wrap(nn.Module, "__call__", self._on_call)  # A global hook would change what is divided.
        wrap(Replica, "weigh", self._on_weigh)
        self.__enter__()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            return self._chance.draw(op, args, kwargs or {})
        if kinks.is_kinked(op, args):
            return kinks.smoothed(op, *args)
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

    def _on_weigh(self, original: Callable[..., float], replica: Replica, count: Any) -> float:
        self.step.is_weighed = True
        return original(replica, count)

    def _on_call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if compat.hooks.attached(module, DividedModule) is None:  # Those count their own work.
            with compat.tracing.unobserved():
                self._models.add(module)
                has_weights = any(True for _ in module.parameters(recurse=False))
                if (
                    has_weights
                    and torch.is_grad_enabled()
                    and (given := tensors_in((args, kwargs)))
                ):
                    self._note_input(given[0])
        return original(module, *args, **kwargs)

    def _note_input(self, tensor: Tensor) -> None:
        self.step.work += tensor.numel()
        if self.step.batch is None and _is_plain(tensor):
            magnitude = float((tensor.detach() * 1.0).abs().nansum(dtype=torch.float64))
            self.step.batch = Batch(list(tensor.shape), digest(tensor), magnitude)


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
