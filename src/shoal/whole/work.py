"""Counting the multiply-adds that a replica really does in a model's forward."""

import math
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, final

import torch
from torch import Tensor

from shoal import compat
from shoal.base.nests import tensors_in
from shoal.compat.dispatch import schema_of
from shoal.whole.context import Context
from shoal.whole.split.tensor import SplitTensor

_PRODUCTS = frozenset("mm addmm bmm baddbmm addbmm mv addmv dot scaled_mm int_mm".split())  # noqa: SIM905
# These count one for each element. They are all the work of embeddings and of message passing.
_MOVING = ("index", "gather", "scatter", "embedding", "softmax", "log_softmax")
# These are made of other operators that count.
_COMPOSED = (
    *("linear", "matmul", "einsum", "tensordot", "conv", "_conv", "softmax", "log_softmax"),
    *("lstm", "gru", "rnn"),
)


@dataclass
class MultiplyAdds:
    whole: float = 0.0  # What one process would do.
    own: float = 0.0
    undivided: Any = field(default_factory=Counter)  # What every replica does, by the opened call.

    def add(self, other: "MultiplyAdds", times: int) -> None:
        self.whole += other.whole * times
        self.own += other.own * times
        self.undivided.update({call: count * times for call, count in other.undivided.items()})

    @property
    def divided_share(self) -> float:
        return 1 - float(self.undivided.total()) / self.whole if self.whole else 1.0


@final
class Meter(compat.tracing.OnlookingMode):
    """Adds what runs inside it to `work`. It slows Python down, so few calls are measured."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.work = MultiplyAdds()
        self._context = context
        self._is_in_rule = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        work, context, kwargs = self.work, self._context, kwargs or {}
        before = work.own
        if SplitTensor not in types:
            result = op(*args, **kwargs)
            count: float = _multiply_adds(op, args, result)
            work.own += count
            if self._is_in_rule:
                return result
            count /= context.own_share if context.scope == "own rows" else 1
        elif self._is_in_rule:
            return NotImplemented  # Its rule will come back here, with plain tensors.
        else:
            self._is_in_rule = True
            try:
                with self:
                    result = op(*args, **kwargs)
            finally:
                self._is_in_rule = False
            count = _multiply_adds(op, args, result)
        work.whole += count
        if count and work.own - before >= count and context.opened:
            work.undivided[context.opened[-1]] += count
        return result


def in_parts() -> AbstractContextManager[Any]:
    """Let the dispatch modes that are now active see in inference mode what they see outside it.

    There they get `linear` or `dropout` whole, which hides products from us, and draws too.
    """
    if torch.is_inference_mode_enabled():
        with compat.tracing.without_modes() as modes:
            if modes:
                return _InParts()
    return nullcontext()


@final
class _InParts(compat.tracing.OnlookingMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        schema = schema_of(op) if getattr(op, "namespace", "") == "aten" else None
        if (
            schema
            and schema.decomposition
            and (schema.is_random or op.__name__.startswith(_COMPOSED))
        ):
            # Other kinds of tensor may have a kernel for the whole operator.
            is_dense = all(t.layout is torch.strided and not t.is_nested for t in tensors_in(args))
            if is_dense and {*types} <= {Tensor, SplitTensor}:
                with torch.overrides.enable_reentrant_dispatch(), self:
                    return schema.decomposition(*args, **kwargs)
        return op(*args, **kwargs)


def _multiply_adds(op: Any, args: Any, result: Any) -> int:
    outputs, name = tensors_in(result), op.__name__.partition(".")[0].strip("_")
    if not outputs or any(each.is_nested for each in (*outputs, *tensors_in(args))):
        return 0
    size = outputs[0].numel()
    if name in _PRODUCTS:
        left: Tensor = args[name.startswith(("add", "badd"))]
        return size * left.shape[-1]
    if name == "grouped_mm":
        return int(args[0].numel() * args[1].shape[-1])
    if name == "convolution":  # The seventh argument says whether it is transposed.
        return int((args[0].numel() if args[6] else size) * math.prod(args[1].shape[1:]))
    if name.startswith("scaled_dot_product"):
        return int((args[0].numel() + size) * args[1].shape[-2])
    if "rnn" in name:
        weights = tensors_in(args[1:3] if name.startswith("mkldnn") else args[1])
        return int(math.prod(args[0].shape[:-1]) * sum(each.numel() for each in weights))
    if name.startswith(_MOVING) or getattr(op, "namespace", "") != "aten":
        return max(each.numel() for each in (outputs[0], *tensors_in(args[1:])))
    return 0
