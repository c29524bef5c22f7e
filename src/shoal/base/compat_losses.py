"""Torch's private names for reading a loss's graph, and for hearing of backwards and clipping."""

import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import clip_grad

from shoal.base import compat


def _nodes(*names: str) -> frozenset[str]:
    return frozenset(f"{name}Backward{variant}" for name in names for variant in "01")


_MEAN, _SUM = 1, 2  # Values of a loss's `reduction`.
_DEFAULT_IGNORE_INDEX = -100 % 2**64  # A node gives it without its sign.
_OF_LABELS = _nodes("NllLoss", "NllLoss2D")
_OF_ELEMENTS = _nodes(
    *("Mean", "MseLoss", "SmoothL1Loss", "HuberLoss", "SoftMarginLoss"),
    *("BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"),
)
_SELECTIONS = _nodes("Index", "MaskedSelect")
_SELECTION_DEPTH = 3  # As in `(a[mask] - b[mask]).abs().mean()`.
_PICKS = _nodes("Select", "Unbind")
_CUTS = _nodes("Split", "SplitWithSizes", "Slice")
_SCALINGS = _nodes("Mul", "Div")
_JOINS = _nodes(
    *("Add", "Sub", "Rsub", "Neg", "Stack"),
    *("ToCopy", "Clone", "Alias", "View", "Squeeze", "Unsqueeze"),
)
_TOTALS = _nodes("Sum", "Mean")


class MeanKind(IntEnum):
    LABELS = 0  # `cross_entropy` and `nll_loss`.
    QUOTIENT = 1  # `(losses * mask).sum() / mask.sum()`, and label smoothing.
    SELECTION = 2  # `losses[mask].mean()`.
    ELEMENTS = 3  # Any other `mean()`, `mse_loss` and the like.


class Mean(NamedTuple):
    """A term of a loss."""

    kind: MeanKind
    node: Any
    denominator: Tensor | int
    size: int  # What the denominator would be, if nothing were left out or weighted.
    scalings: tuple[Any, ...]  # The nodes between it and the loss that multiply or divide it.
    product: Any = None  # The node that combines it with a differentiable factor.

    @property
    def has_options(self) -> bool:
        """Whether it was given class weights, or a label of its own to ignore."""
        return self.kind is MeanKind.LABELS and (
            self.node._saved_weight is not None
            or self.node._saved_ignore_index % 2**64 != _DEFAULT_IGNORE_INDEX
        )

    def scale(self) -> Any:
        """A number that is the same on two replicas if both have scaled the mean alike."""
        constants = (_constant_of(node) for node in self.scalings)
        return math.prod(each for each in constants if each is not None)


def means_in(node: Any, scalings: tuple[Any, ...] = ()) -> list[Mean]:
    """The means of which the scalar that `node` made is a sum, with any constant factors."""
    name = type(node).__name__
    if name in _OF_LABELS:
        if node._saved_reduction != _MEAN or _is_packed(node, "target"):
            return []  # To read what a hook has packed could run a checkpointed forward again.
        size = node._saved_target.numel()
        return [Mean(MeanKind.LABELS, node, _total_weight(node), size, scalings)]
    if name in _SCALINGS:
        if sum(each is not None for each, _ in node.next_functions) > 1:
            return _with_learned_factor(node, scalings)
        if name == "DivBackward0" and _operand(node) is None:
            return []
        if name == "DivBackward0" and (mean := _quotient(node, scalings)):
            return [mean]
        scalings = (*scalings, node)
    means = []
    if name in _JOINS or name in _SCALINGS or (name in _TOTALS and _is_of_scalars(node)):
        means = [mean for each, _ in node.next_functions for mean in means_in(each, scalings)]
    is_mean = name in _OF_ELEMENTS and getattr(node, "_saved_reduction", _MEAN) == _MEAN
    if is_mean and not means and _operand(node) is not None:
        return [_of_elements(node, scalings)]
    return means


def _total_weight(node: Any) -> Any:
    """What a mean over labels divides by. XLA's kernel saves a 1 in its place."""
    labels, weight = node._saved_target, node._saved_weight
    if labels.is_cpu or labels.is_cuda:
        return node._saved_total_weight
    is_kept = labels != (node._saved_ignore_index + 2**63) % 2**64 - 2**63
    return is_kept.sum() if weight is None else (weight[labels * is_kept] * is_kept).sum()


def _with_learned_factor(node: Any, scalings: tuple[Any, ...]) -> list[Mean]:
    """As in `loss * exp(-s)`, where the gradient of `s` counts by the same denominator."""
    first, second = (means_in(each, scalings) for each, _ in node.next_functions)
    is_linear = len(first + second) == 1 and (first or type(node).__name__ == "MulBackward0")
    return [(first + second)[0]._replace(product=node)] if is_linear else []


def _quotient(node: Any, scalings: tuple[Any, ...]) -> Mean | None:
    total, count = _operand(node), _constant_of(node)
    name = type(total).__name__
    if name in _OF_LABELS and total._saved_reduction == _SUM:
        size = math.prod(shape := _operand_shape(total)) // shape[min(1, len(shape) - 1)]
    elif name == "SumBackward0" and not _is_of_scalars(total):
        size = math.prod(_operand_shape(total))
    else:
        return None
    # A Python number is more often a constant, such as the number of batches to accumulate.
    is_count = count is not None and not _is_python_number(count)
    return Mean(MeanKind.QUOTIENT, node, count, size, scalings) if is_count else None


def _of_elements(node: Any, scalings: tuple[Any, ...]) -> Mean:
    count, below = math.prod(_operand_shape(node)), node
    for _ in range(_SELECTION_DEPTH):
        if (below := _operand(below)) is None:
            break
        if type(below).__name__ in _SELECTIONS:
            return Mean(MeanKind.SELECTION, node, count, math.prod(_operand_shape(below)), scalings)
    return Mean(MeanKind.ELEMENTS, node, count, count, scalings)


def _operand(node: Any) -> Any:
    edges = node.next_functions
    return edges[0][0] if edges else None


def _operand_shape(node: Any) -> Sequence[int]:
    operand, index = node.next_functions[0]
    metadata = operand._input_metadata[index]
    return [1] if metadata.is_nested_tensor else metadata.shape


def _is_of_scalars(total: Any) -> bool:
    """Whether a sum or mean only joins losses, as in `torch.stack(losses).mean()`."""
    is_stack = type(_operand(total)).__name__ == "StackBackward0"
    return len(_operand_shape(total)) == is_stack


def _constant_of(node: Any) -> Any:
    """What a product or quotient combines its differentiable operand with, if that can be read."""
    name = "self" if _operand(node) is None else "other"
    if _is_packed(node, name):
        return None
    value = getattr(node, f"_saved_{name}")
    if isinstance(value, Tensor):
        return value.detach().reshape(()) if value.requires_grad or value.ndim else value
    return value


class _Packed(Exception):
    pass


def _is_packed(node: Any, name: str) -> bool:
    """Whether a hook has packed what the node saved under this name. The hook does not run."""
    saved = getattr(node, f"_raw_saved_{name}", None)
    if saved is None or hasattr(saved, "unpack_hook"):
        return bool(saved and saved.unpack_hook)

    def stop(*_: object) -> None:
        raise _Packed

    # Torch 2.9 does not tell. So read the value, and stop any Python function that this calls.
    tracer = sys.gettrace()
    try:
        sys.settrace(stop)
        getattr(node, f"_saved_{name}")
    except _Packed:
        return True
    finally:
        sys.settrace(tracer)
    return False


def _is_python_number(value: Any) -> bool:
    """Torch saves one as a tensor, which differs only in giving way to any other's dtype."""
    if not isinstance(value, Tensor):
        return True
    dtype = torch.half if value.is_floating_point() else torch.int8
    narrow = torch.empty((), dtype=dtype, device="cpu")
    return value.itemsize == 8 and torch.result_type(value, narrow) == narrow.dtype


def nodes_below(roots: Sequence[Any], is_last: Callable[[Any], object]) -> Iterator[Any]:
    """Each node of the graph once, but none that lies only beyond one that `is_last`."""
    waiting, seen = [*roots], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            if not is_last(node):
                waiting += [each for each, _ in reversed(node.next_functions)]


def cuts_rows(node: Any, is_one_row: bool) -> bool:
    """Whether it takes a part of its operand's first axis. Of one row, only an index shows that."""
    name = type(node).__name__
    if name in _PICKS:
        return bool(node._saved_dim == 0)
    if is_one_row or name not in _CUTS | _SELECTIONS:
        return False
    return bool(node._input_metadata[0].shape[:1] != _operand_shape(node)[:1])


@functools.cache
def around_backwards(before: Callable[[Any, Any, Any], Sequence[Any]]) -> None:
    """From now on, call `before(losses, their gradients, inputs)` as each `backward()` begins.

    It returns the handles of hooks, which last for that backward. Torch itself has no hook that
    runs before the loss's nodes have, and they then free what they saved.
    """
    autograd: Any = torch.autograd
    run = autograd._engine_run_backward

    @compat.uncompiled
    def run_backward(losses: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
        is_outermost = kwargs.get("accumulate_grad") and compat.backward_id() == compat.NO_BACKWARD
        handles = before(losses, grads, args[2]) if is_outermost else ()
        try:
            return run(losses, grads, *args, **kwargs)
        finally:
            for handle in handles:
                handle.remove()

    autograd._engine_run_backward = run_backward


@functools.cache
def mark_clipped_gradients() -> None:
    """From now on, torch's functions for clipping leave a mark for `was_clipped`.

    Scripts import those by name, so this takes the place of a helper that they all call.
    """
    module: Any = clip_grad
    group = module._group_tensors_by_device_and_dtype

    def group_gradients(lists: Any, *args: Any, **kwargs: Any) -> Any:
        is_eager = not torch.compiler.is_compiling()
        if is_eager and sys._getframe(1).f_code.co_name != "_get_total_norm":
            for grad in lists[0]:
                grad._shoal_clipped = True
        return group(lists, *args, **kwargs)

    module._group_tensors_by_device_and_dtype = group_gradients


def was_clipped(grad: Tensor | None) -> bool:
    return hasattr(grad, "_shoal_clipped")
