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

from shoal.compat import core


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
    *("Add", "Sub", "Rsub", "Neg", "Stack", "Where", "NanToNum"),
    *("ToCopy", "Clone", "Alias", "View", "Squeeze", "Unsqueeze"),
)
_SUMS = _nodes("Sum")
_TOTALS = _SUMS | _nodes("Mean")
_MOST_FACTORS = 3  # Learned ones, of one mean. More are no weights, but a computation on scalars.


class MeanKind(IntEnum):
    LABELS = 0  # `cross_entropy` and `nll_loss`.
    QUOTIENT = 1  # `(losses * mask).sum() / mask.sum()`, and label smoothing.
    SELECTION = 2  # `losses[mask].mean()`.
    ELEMENTS = 3  # Any other `mean()`, `mse_loss` and the like.


class Factor(NamedTuple):
    """As `exp(-s)` in `loss * exp(-s)`. Its gradient counts by the same denominator as the loss."""

    product: Any
    operand: int  # Which of the product's two it is.


class Mean(NamedTuple):
    """A term of a loss."""

    kind: MeanKind
    node: Any
    denominator: Tensor | int
    size: int  # What the denominator would be, if nothing were left out or weighted.
    above: tuple[Any, ...]  # The nodes between it and the loss that scale it or total it.
    factors: frozenset[Factor]

    @property
    def has_options(self) -> bool:
        """Whether it was given class weights, or a label of its own to ignore."""
        return self.kind is MeanKind.LABELS and (
            self.node._saved_weight is not None
            or self.node._saved_ignore_index % 2**64 != _DEFAULT_IGNORE_INDEX
        )

    def scale(self) -> Any:
        """A number that is the same on two replicas if both have scaled the mean alike."""
        scalings = (node for node in self.above if type(node).__name__ in _SCALINGS)
        return math.prod(each for each in map(_constant_of, scalings) if each is not None)


def means_in(roots: Sequence[Any]) -> list[Mean]:
    """The means of which the scalars that `roots` made are sums. Each is listed once."""
    found = _candidates(roots)
    # A product of means is not linear in them, and neither is a quotient with one as its divisor.
    operands: dict[Any, set[tuple[Any, int]]] = {}
    for mean in found:
        for product, operand in mean.factors:
            operands.setdefault(product, set()).add((mean.node, operand))
    means: dict[Any, Mean] = {}
    for mean in found:
        if all(len(operands[each.product]) == 1 and _is_linear(each) for each in mean.factors):
            first = means.setdefault(mean.node, mean)
            if not mean.factors <= first.factors:
                means[mean.node] = first._replace(factors=first.factors | mean.factors)
    return [*means.values()]


def _is_linear(factor: Factor) -> bool:
    return factor.operand == 1 or type(factor.product).__name__ == "MulBackward0"


def _candidates(roots: Sequence[Any]) -> list[Mean]:
    """Walk down the scalar part of the graph, which may be long, and may share its terms."""
    found, seen = [], set()
    # Each node waits with what is above it, its factors, and the last division by a tensor.
    waiting: list[Any] = [(root, (), frozenset(), None) for root in reversed(roots)]
    while waiting:
        node, above, factors, division = waiting.pop()
        if node is None or (node, factors, division) in seen:
            continue
        seen.add((node, factors, division))
        name, operands = type(node).__name__, [each for each, _ in node.next_functions]
        reduction = _reduction_of(node, name)
        if reduction == _MEAN:
            found.append(_mean(node, name, above, factors))
            division = None
        elif reduction == _SUM and division is not None:
            found.append(_quotient(node, name, division, above, factors))

        if name in _SCALINGS and len(operands) == 2 and None not in operands:
            for own in (1, 0) if len(factors) < _MOST_FACTORS else ():
                waiting.append((operands[own], above, factors | {Factor(node, 1 - own)}, None))
            continue
        if name == "DivBackward0":
            if operands[0] is None:
                continue
            # A Python number is more often a constant, such as the number of batches to accumulate.
            division = division if _is_python_number(_constant_of(node)) else node
        if name in _SCALINGS or (name in _TOTALS and _is_of_scalars(node, division is None)):
            above = (*above, node)
        elif name not in _JOINS:
            continue
        waiting += [(each, above, factors, division) for each in reversed(operands)]
    # A mean or quotient of other means only scales them.
    outer = {node for mean in found for node in mean.above}
    return [mean for mean in found if mean.node not in outer]


def _reduction_of(node: Any, name: str) -> int | None:
    if name in _OF_LABELS:
        # To read what a hook has packed could run a checkpointed forward again.
        return None if _is_packed(node, "target") else int(node._saved_reduction)
    if name not in _OF_ELEMENTS and name not in _SUMS:
        return None
    if node._input_metadata[0].shape:  # It has a value for each row, if only for one.
        return None
    return getattr(node, "_saved_reduction", _SUM if name in _SUMS else _MEAN)


def _mean(node: Any, name: str, above: tuple[Any, ...], factors: frozenset[Factor]) -> Mean:
    if name in _OF_LABELS:
        size = node._saved_target.numel()
        return Mean(MeanKind.LABELS, node, _total_weight(node), size, above, factors)
    count, below = math.prod(_operand_shape(node)), node
    for _ in range(_SELECTION_DEPTH):
        if (below := _operand(below)) is None:
            break
        if type(below).__name__ in _SELECTIONS:
            size = math.prod(_operand_shape(below))
            return Mean(MeanKind.SELECTION, node, count, size, above, factors)
    return Mean(MeanKind.ELEMENTS, node, count, count, above, factors)


def _total_weight(node: Any) -> Any:
    """What a mean over labels divides by. XLA's kernel saves a 1 in its place."""
    labels, weight = node._saved_target, node._saved_weight
    if labels.is_cpu or labels.is_cuda:
        return node._saved_total_weight
    is_kept = labels != (node._saved_ignore_index + 2**63) % 2**64 - 2**63
    return is_kept.sum() if weight is None else (weight[labels * is_kept] * is_kept).sum()


def _quotient(
    total: Any, name: str, division: Any, above: tuple[Any, ...], factors: frozenset[Factor]
) -> Mean:
    size = math.prod(shape := _operand_shape(total))
    if name in _OF_LABELS:
        size //= shape[min(1, len(shape) - 1)]
    others = tuple(node for node in above if node is not division)
    return Mean(MeanKind.QUOTIENT, division, _constant_of(division), size, others, factors)


def _first_edge(node: Any) -> tuple[Any, int]:
    """To the first of its operands that has a gradient."""
    return next((edge for edge in node.next_functions if edge[0] is not None), (None, 0))


def _operand(node: Any) -> Any:
    return _first_edge(node)[0]


def _operand_shape(node: Any) -> Sequence[int]:
    operand, index = _first_edge(node)
    metadata = operand._input_metadata[index]
    return [1] if metadata.is_nested_tensor else metadata.shape


def _is_of_scalars(total: Any, may_be_weighted: bool) -> bool:
    """Whether a sum or mean only joins losses, as in `(weights * torch.stack(losses)).sum()`."""
    operand = _operand(total)
    if may_be_weighted and type(operand).__name__ == "MulBackward0" and _operand_shape(total):
        operand = _operand(operand)
    is_stack = type(operand).__name__ == "StackBackward0"
    return len(_operand_shape(total)) == is_stack


def _constant_of(node: Any) -> Any:
    """What a product or quotient combines its differentiable operand with, if that can be read."""
    name = "self" if node.next_functions[0][0] is None else "other"
    if _is_packed(node, name):
        return None
    value = getattr(node, f"_saved_{name}")
    if isinstance(value, Tensor):
        return value.detach().sum() if value.requires_grad or value.ndim else value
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

    @core.uncompiled
    def run_backward(losses: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
        is_outermost = kwargs.get("accumulate_grad") and core.backward_id() == core.NO_BACKWARD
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
