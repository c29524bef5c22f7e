"""Logits that are computed only where a loss has a label for them, and never all at once.

A language model's head returns `Logits`, which hold nothing. They follow what scripts do on the way
to `cross_entropy`, and that computes the labelled positions. Any other use computes them all.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from numbers import Real
from typing import Any, Self, final

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.base.nests import map_tensors
from shoal.whole import boundary
from shoal.whole.boundary import RowLayout
from shoal.whole.padding.token_losses import plain_loss, token_losses
from shoal.whole.site import Site
from shoal.whole.split.tensor import SplitTensor

_TENSOR: Any = Tensor
_PROPERTIES = "shape", "ndim", "dtype", "device", "layout", "is_nested"
_DESCRIBING = {
    *(getattr(_TENSOR, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
}
_REARRANGING = {Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten}
# With only numbers for their other arguments, these treat each logit by itself.
_ELEMENTWISE = {
    *(Tensor.contiguous, Tensor.float, Tensor.double, Tensor.tanh, torch.tanh),
    *(Tensor.mul, Tensor.div, Tensor.__mul__, Tensor.__rmul__, Tensor.__truediv__),
}
_WATCHING = {Tensor.retain_grad, Tensor.register_hook, torch.autograd.grad, torch.autograd.backward}

_UNSEEN = (
    "With `skip_padding`, logits are computed only when they are used, which an `autograd.Function`"
    " or `torch.tensor` hides. Give it `logits.clone()`, or pass `skip_padding=False`."
)
_BYPASSED = (
    "With `skip_padding`, a loss has been computed without these logits, so they get no gradient "
    "from it. Call `logits.retain_grad()` before the loss, or pass `skip_padding=False`."
)

Step = Callable[[Tensor], Tensor]


class UnseenUse(ShoalError):
    """Code that Shoal cannot follow has taken `Logits` for a tensor that needs no gradient."""


@final
class HeadCall:
    """A call of a linear layer on a split tensor. If its result `may_be_kept`, so is its weight."""

    def __init__(self, site: Site, layer: nn.Linear, may_be_kept: bool) -> None:
        self.is_computed = False
        self.has_graph = torch.is_grad_enabled()
        self.is_bypassed = False  # Whether a gradient will go round the logits.
        self.unused: list[weakref.ref[Logits]] = []
        self._site = site
        self._weights = [layer.weight, layer.bias]
        if may_be_kept:  # An optimizer may have stepped by the time that someone reads the logits.
            self._weights = map_tensors(Tensor.clone, self._weights)

    def run(self, hidden: SplitTensor) -> Tensor:
        self._layout = RowLayout(0, hidden.split_sizes, self._site.report.communicator)
        self._own = boundary.enter(hidden, self._layout).clone()
        self._elements = hidden.numel()
        self._site.context.loop.on_rows(len(self._own))
        with torch.no_grad():  # Autocast chooses the type.
            self._dtype = dtype = F.linear(self._own[:0], self._weights[0][:0]).dtype
        shape = *hidden.shape[:-1], len(self._weights[0])
        positions = torch.arange(hidden.shape[:-1].numel(), device=hidden.device)
        positions = positions.view(*shape[:-1], 1)
        blank = torch.empty(shape, dtype=dtype, device="meta")
        return Logits(self, blank, hidden.device, _as_now(hidden.device, self._all), positions, ())

    def compute(self) -> None:
        """All that was made of the logits, in order, since the script may now write to them."""
        if not self.is_computed:
            self.is_computed = True
            for logits in filter(lambda each: each is not None, [ref() for ref in self.unused]):
                logits.compute()  # type: ignore[union-attr]

    def losses(self, logits: "Logits", labels: Tensor, has_label: Tensor, **options: Any) -> Tensor:
        """`cross_entropy` for each of the positions of `logits`."""
        communicator, sizes = self._layout.communicator, self._layout.sizes
        communicator.note_operands([labels], "cross_entropy")
        communicator.use(communicator.samples.held)
        self.is_bypassed = self.has_graph
        own = self._own.flatten(0, -2)
        a_row = self._own.shape[1:-1].numel()
        positions = logits.positions.flatten()
        places = positions - sum(sizes[: communicator.rank]) * a_row
        chosen = (has_label & (places >= 0) & (places < len(own))).nonzero()[:, 0]

        steps, autocast = logits.steps, _autocast_as_now(own.device)

        is_plain = not (steps or any(options.values())) and self._dtype.itemsize >= 4

        def loss(scores: Tensor, labels: Tensor) -> Tensor:
            with autocast():
                scores = reduce(lambda scores, step: step(scores), steps, scores)
                return F.cross_entropy(scores, labels, reduction="none", **options)

        with self._counted(own.index_select(0, places[chosen])) as (hidden, weight, bias):
            found = token_losses(
                hidden, weight, bias, labels[chosen], plain_loss if is_plain else loss
            )
        losses = found.new_zeros(len(own)).index_copy(0, places[chosen], found)
        layout = self._layout._replace(sizes=tuple(size * a_row for size in sizes))
        return boundary.leave(losses, layout, True, self._site.observer)[positions]

    def _all(self) -> Tensor:
        with self._counted(self._own) as operands:
            own = F.linear(*operands)
        return boundary.leave(own, self._layout, False, self._site.observer)

    @contextmanager
    def _counted(self, hidden: Tensor) -> Iterator[list[Any]]:
        """The operands, in autocast's type. `explain` counts this block's work as divided."""
        context, scope = self._site.context, self._site.context.scope
        context.scope, context.own_share = "own rows", max(hidden.numel(), 1) / self._elements
        try:
            with torch.autocast(hidden.device.type, enabled=False):
                yield map_tensors(lambda each: each.to(self._dtype), [hidden, *self._weights])
        finally:
            context.scope = scope


@final
class Logits(Tensor):
    """`positions` has their shape but for the last axis, and says which of the head's each is."""

    __slots__ = ("blank", "head", "make", "positions", "steps", "value")

    blank: Tensor  # With the shape, strides and type, and no memory.
    head: HeadCall
    make: Callable[[], Tensor]
    positions: Tensor
    steps: tuple[Step, ...]  # What has been done to each logit since the head.
    value: Tensor | None

    def __new__(
        cls,
        head: HeadCall,
        blank: Tensor,
        device: torch.device,
        make: Callable[[], Tensor],
        positions: Tensor,
        steps: tuple[Step, ...],
    ) -> Self:
        compat.dispatch.before_taking_memory(cls, cls.computed)
        self: Self = compat.dispatch.make_wrapper(cls, blank.shape, None, None, blank.dtype, device)
        self.head, self.blank, self.make, self.value = head, blank, make, None
        self.positions, self.steps = positions, steps
        head.unused.append(weakref.ref(self))
        return self

    def compute(self) -> None:
        self.value = self.make()

    def computed(self, is_unseen: bool = False) -> Tensor:
        is_unseen |= _is_in_autograd_function()
        if is_unseen and self.head.has_graph:
            raise UnseenUse(_UNSEEN)
        self.head.compute()
        assert self.value is not None
        return self.value

    @classmethod
    @compat.uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and type(self := args[0]) is cls and not self.head.is_computed:
            if func in _DESCRIBING:
                with compat.without_subclasses():
                    return func(*args, **kwargs)
            follow = _cross_entropy if func is F.cross_entropy else partial(_follow, func)
            is_same_mode = self.head.has_graph == torch.is_grad_enabled()
            if is_same_mode and (result := follow(*args, **kwargs)) is not None:
                return result
        convert = _watched if func in _WATCHING else cls.computed
        args, kwargs = map_tensors(lambda t: convert(t) if type(t) is cls else t, (args, kwargs))
        if getattr(Tensor, name := getattr(func, "__name__", ""), None) is func:
            func = getattr(type(args[0]), name, func)  # A split tensor has its own `numpy`.
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = map_tensors(
            lambda t: t.computed(is_unseen=True) if type(t) is cls else t, (args, kwargs or {})
        )
        return op(*args, **kwargs)


def can_be_put_off() -> bool:
    """A checkpoint may end before the loss, and its results must then be real tensors."""
    return not (compat.sharding.has_saved_tensor_hooks() or _is_in_autograd_function())


def _is_in_autograd_function() -> bool:
    return compat.tracing.is_in_autograd_function() and not torch.is_inference_mode_enabled()


def _watched(logits: Logits) -> Tensor:
    if logits.head.is_bypassed:
        raise ShoalError(_BYPASSED)
    return logits.computed()


def _follow(func: Any, logits: Logits, *args: Any, **kwargs: Any) -> Logits | None:
    """The result of `func`, if that only picks, rearranges or changes each position's logits."""
    are_numbers = all(isinstance(each, Real) for each in args) and not kwargs
    index = args[0] if args and type(args[0]) is tuple else args[:1]
    is_slicing = func is Tensor.__getitem__ and all(
        each is ... or (type(each) is slice and not isinstance(each.stop, Tensor)) for each in index
    )
    is_elementwise = func in _ELEMENTWISE and are_numbers
    if not (is_slicing or is_elementwise or func in _REARRANGING):
        return None

    def step(tensor: Tensor) -> Tensor:
        return func(tensor, *args, **kwargs)  # type: ignore[no-any-return]

    blank, positions, steps = step(logits.blank), logits.positions, logits.steps
    if blank is logits.blank:
        return logits
    if blank.shape[-1:] != logits.shape[-1:] or not (is_elementwise or blank.dtype == logits.dtype):
        return None
    if is_elementwise:
        steps = *steps, step
    else:
        positions = step(positions) if is_slicing else positions.reshape(*blank.shape[:-1], 1)
    make = _as_now(logits.device, lambda: step(logits.value))  # type: ignore[arg-type]
    return Logits(logits.head, blank, logits.device, make, positions, steps)


def _cross_entropy(
    logits: Logits,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **older: Any,
) -> Tensor | None:
    are_labels = (
        target.dtype is torch.long and logits.ndim == 2 and target.shape == logits.shape[:1]
    )
    is_usual = reduction in ("none", "sum", "mean") and all(x is None for x in older.values())
    if not (are_labels and is_usual and weight is None):
        return None
    labels = boundary.as_plain(target)
    has_label = labels != ignore_index
    losses = logits.head.losses(logits, labels, has_label, label_smoothing=label_smoothing)
    if reduction == "none":
        return losses
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    return (total if reduction == "sum" else total / has_label.sum()).to(losses.dtype)


def _as_now(device: torch.device, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """`compute`, to be called later with gradients and autocast as they are now."""
    is_inference, has_graph = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    autocast = _autocast_as_now(device)

    def later() -> Tensor:
        with torch.inference_mode(is_inference), torch.set_grad_enabled(has_graph), autocast():
            return compute()

    return later


def _autocast_as_now(device: torch.device) -> Callable[[], torch.autocast]:
    state = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
    return partial(torch.autocast, device.type, *state)
