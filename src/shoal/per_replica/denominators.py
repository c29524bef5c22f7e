"""Weighting each mean in a loss by its own denominator, where that is not the replica's rows.

A replica's gradient counts by its part in the batch. That is right for a mean over rows, but not
for one over tokens, or with class weights. So before a backward, replicas *count*: they exchange
the denominators that the loss's graph holds, and a hook scales each mean's gradient by

    (its denominator / all replicas' denominators) / (this replica's part / all parts).

The arithmetic stays on the device, so the host does not wait for a GPU. Most losses need none of
this, and an exchange would slow them. So replicas count only in the backwards that the audit looks
at, until one of those shows a denominator that is not a part; from then on they always do. Between
those backwards each replica only looks at its own denominators, and raises if one was needed.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, final

import torch
from torch import Tensor

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.compat.hooks import Handle
from shoal.compat.losses import Mean, MeanKind
from shoal.data.shares import Shares
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.per_replica.audit import Audit
from shoal.per_replica.loss_weights import LossWeights
from shoal.step.gradients import GradientTable
from shoal.step.synchronous import SynchronousStep
from shoal.tensors.host_copy import HostCopy

_COUNT = named("backward(), counting what the loss is a mean over")
_MOST_MEANS = 32  # Of one kind. All replicas' tables must have one size, whatever their losses.
_UNPAIRED = -1  # In place of a number of means: these have no counterparts on other replicas.
_ROUNDING = 1e-6
_UNCOUNTED = (
    "This loss is a mean over {:g} things, but this replica counted for {:g}, so the gradient is "
    "not one process's. Shoal could not weight it, since earlier losses were plain means or its "
    "batch is in doubt. Give the mean's denominator to `strategy.weigh` before every `backward`, "
    "as in `weigh((labels != -100).sum())`, or use `shoal.distribute(model)` in place of `prepare`."
)

_everyone: list[weakref.ref["Denominators"]] = []  # Of this process's replicas.


class _Counts(NamedTuple):
    """What replicas exchange. Each field has a cell for every kind of mean, and place in it."""

    parts: Tensor
    numbers: Tensor  # Of means of that kind.
    denominators: Tensor
    scales: Tensor
    sizes: Tensor  # NaN for labels, which are always the share's.
    needs: Tensor  # Whether the denominator is not the part, or might not be in another batch.


@final
class Denominators:
    """One replica's."""

    def __init__(
        self,
        group: Group,
        device: torch.device,
        all_on_gpus: bool,
        step: SynchronousStep,
        weights: LossWeights,
        audit: Audit,
    ) -> None:
        self._group, self._device, self._all_on_gpus = group, device, all_on_gpus
        self._step, self._weights, self._audit = step, weights, audit
        self._always_counts = False
        self._has_varied: Any = False  # For each mean, out of proportion to replicas' parts.
        self._unread = deque[tuple[HostCopy, Callable[[float], None]]]()  # With their checks.

    def watch(self) -> None:
        """Look at every backward from now on, until `close`."""
        if self._group.size > 1 and weakref.ref(self) not in _everyone:
            _everyone.append(weakref.ref(self))
            compat.losses.around_backwards(_before_backward)
            compat.losses.mark_clipped_gradients()

    def close(self) -> None:
        if weakref.ref(self) in _everyone:
            _everyone.remove(weakref.ref(self))

    @property
    def is_counting(self) -> bool:
        return self._always_counts or self._audit.is_collecting

    def is_reached(self, roots: Sequence[Any], inputs: Sequence[Any]) -> bool:
        """Whether the backward is one that all replicas make, and weight by their parts."""
        tracker = self._step.tracker
        tables = [t for t in tracker.tables if tracker.loops[t].is_weighted]
        tables = [table for table in tables if not table.loss_is_summed]
        if self._step.is_paused or not tables:
            return False
        if inputs:
            return any(id(each) in table.row_of for each in inputs for table in tables)
        for node in compat.losses.nodes_below(roots, lambda _: False):
            if (leaf := getattr(node, "variable", None)) is not None:
                if any(id(leaf) in table.row_of for table in tables):
                    return True
            # Sharding and reentrant checkpoints hide a model's parameters, but not its output.
            elif (model := _model_that_made(node, tables)) is not None and any(
                parameter.requires_grad for parameter in model.parameters()
            ):
                return True
        return False

    def before_backward(self, means: list[Mean], grads: Sequence[Any]) -> list[Handle]:
        try:
            shares = self._weights.for_backward()
        except ShoalError:  # The backward will tell which batch it is of, or raise this again.
            self._require_plain(means, self._weights.input_rows)
            return []
        part = shares.parts[self._group.rank]
        if not self.is_counting:
            self._require_plain(means if part else [], part)
            return []
        if self._audit.is_collecting or not all(shares.parts):
            self._step.checks.announce_counting(self._weights.scene())
        return self._count(means if part else [], shares, grads)

    def sit_out(self) -> None:
        """Join the counting for a backward that only the other replicas make."""
        self._count([], Shares((0,) * self._group.size), ())

    @torch.no_grad()
    def _count(self, means: list[Mean], shares: Shares, grads: Sequence[Any]) -> list[Handle]:
        """Exchange denominators, and hook the means. Every replica calls this.

        A replica's means are paired with the others' by their kind, and their order within it.
        """
        group, device, weights = self._group, self._device, self._weights
        rank, is_weighed = group.rank, weights.stated is not None
        part = shares.parts[rank]
        expected = part if is_weighed or shares.place else weights.input_rows
        if is_weighed:  # The script may know better, as when it has weighted the elements.
            means = [mean for mean in means if mean.kind is not MeanKind.ELEMENTS]
        if self._always_counts and not self._all_on_gpus and self._are_proportional(means, part):
            return []

        dtype = torch.float64 if device.type in ("cpu", "cuda") else torch.float32
        shape = group.size, len(_Counts._fields), len(MeanKind), _MOST_MEANS
        table = torch.zeros(shape, dtype=dtype, device=device)
        own, paired = _Counts(*table[rank]), {}
        own.parts.fill_(part)
        for kind in {mean.kind for mean in means}:
            alike = [mean for mean in means if mean.kind is kind]
            if len(alike) > _MOST_MEANS or self._are_of_single_rows(alike, shares):
                own.numbers[kind].fill_(_UNPAIRED)
                own.needs[kind].fill_(kind is not MeanKind.ELEMENTS)
                continue
            own.numbers[kind].fill_(len(alike))
            for index, mean in enumerate(alike):
                paired[at := (int(kind), index)] = mean
                own.denominators[at].fill_(mean.denominator)
                own.scales[at].fill_(mean.scale() * math.prod(grad.sum() for grad in grads))
                own.sizes[at].fill_(torch.nan if kind is MeanKind.LABELS else mean.size)
                if kind is not MeanKind.ELEMENTS and not self._always_counts:
                    differs = (own.denominators[at] - expected).abs() > expected * _slack(mean)
                    own.needs[at].copy_(differs | (mean.has_options and not is_weighed))
        group.all_reduce_many(_COUNT, [table], "sum")

        everyone = _Counts(*table.unbind(1))
        ratios = self._ratios(everyone)
        if not self._always_counts:
            self._always_counts = bool(everyone.needs.any() | self._has_varied.any())
        if not self._always_counts:
            return []
        return [hook for at, mean in paired.items() for hook in _scale(mean, ratios[rank][at])]

    def _are_proportional(self, means: list[Mean], part: float) -> bool:
        """To the replicas' parts, as with no padding. On CPUs this is far quicker than a table."""
        densities = [(mean.kind, float(mean.denominator) / part) for mean in means]
        return len(set(self._group.all_gather_bytes(_COUNT, repr(densities).encode()))) == 1

    def _ratios(self, everyone: _Counts) -> Tensor:
        """By how much each replica is to scale each of its means."""
        parts, numbers, denominators, scales, sizes, _ = everyone
        ratios = (denominators / denominators.sum(0) * parts.sum(0) / parts).nan_to_num(1)
        # A script that scales a mean differently on each replica has weighted it by itself.
        is_paired = _are_same(torch.stack([numbers, scales], 1), numbers == 0)
        # A mean that never varies is not over the share, as in `losses.mean(0).mean()`.
        is_fixed = _are_same(torch.stack([denominators, sizes], 1), parts == 0)
        is_off = ((ratios - 1).abs() > _ROUNDING).any(0)
        self._has_varied = self._has_varied | (is_paired & is_off & ~is_fixed)
        return torch.where(is_paired & self._has_varied, ratios, 1)

    def _are_of_single_rows(self, means: list[Mean], shares: Shares) -> bool:
        """As in `sum(loss_of(row) for row in share) / len(share)`, which is a mean over rows."""
        weights = self._weights
        rows = shares.parts[weights.rank]
        if weights.stated is not None or not shares.place or weights.input_rows != rows:
            return len(means) > 1  # With the rows unknown, or the model called on pieces, they may.
        is_output = partial(_model_that_made, tables=self._step.tracker.tables)
        return len(means) % rows == 0 and any(
            not is_output(node) and compat.losses.cuts_rows(node, rows == 1)
            for node in compat.losses.nodes_below([means[0].node], is_output)
        )

    def _require_plain(self, means: list[Mean], part: float) -> None:
        """A GPU's denominators are read once they have reached the host, in a later backward."""
        while self._unread and self._unread[0][0].is_ready():
            copy, check = self._unread.popleft()
            check(float(copy.tensor))
        for mean in means:
            # It holds no node, which would keep the graph and the model alive.
            check = partial(_require_plain, mean.kind, mean.size, part, _slack(mean))
            if isinstance(mean.denominator, Tensor) and mean.denominator.is_cuda:
                self._unread.append((HostCopy(mean.denominator), check))
            else:
                check(float(mean.denominator))


def _before_backward(losses: Sequence[Any], grads: Sequence[Any], inputs: Any) -> list[Handle]:
    if not _everyone:
        return []
    with compat.without_subclasses():
        roots = [each.grad_fn if isinstance(each, Tensor) else each.node for each in losses]
        means = compat.losses.means_in(roots) if all(map(_is_scalar, grads)) else []
        is_plain = all(map(_is_plain, means))
        for reference in _everyone.copy():
            if (own := reference()) is None or (is_plain and not own.is_counting):
                continue
            if own.is_reached(roots, inputs):
                return own.before_backward(means, grads)
    return []


def _is_scalar(grad: Tensor | None) -> bool:
    return grad is not None and grad.numel() == 1


def _is_plain(mean: Mean) -> bool:
    """Whether it is known, with no wait, to have left nothing out."""
    count = mean.denominator
    return (isinstance(count, int) or count.is_cpu) and float(count) == mean.size


def _require_plain(kind: MeanKind, size: int, part: float, slack: float, count: float) -> None:
    is_known = any(abs(count - each) <= each * slack for each in (size, part))
    # Indexing and dividing have other uses, which leave a whole number of things for each row.
    if not is_known and (kind is MeanKind.LABELS or not part or count % part):
        raise ShoalError(_UNCOUNTED.format(count, part))


def _slack(mean: Mean) -> float:
    """How far rounding may put its denominator from the same count, made in another way."""
    count = mean.denominator
    if isinstance(count, Tensor) and count.is_floating_point():
        return max(torch.finfo(count.dtype).eps, _ROUNDING)
    return 0


def _are_same(values: Tensor, is_left_out: Tensor) -> Tensor:
    """For each mean, whether all replicas that are not left out have the same `values`."""
    is_left_out = is_left_out[:, None]
    largest = values.masked_fill(is_left_out, -torch.inf).amax(0)
    return ((values == largest) | is_left_out).all((0, 1))


def _model_that_made(node: Any, tables: Sequence[GradientTable]) -> torch.nn.Module | None:
    return next((table.model() for table in tables if compat.is_kept_with(node, table)), None)


def _scale(mean: Mean, ratio: Tensor) -> list[Handle]:
    def times_ratio(grad: Tensor) -> Tensor:
        by = ratio.to(grad.device, grad.dtype)
        return torch.where(by == 0, 0, grad * by)

    @compat.uncompiled
    def scaled(operand: int, grads: Sequence[Any], *_: Any) -> tuple[Any, ...]:
        return tuple(
            times_ratio(grad) if index == operand and grad is not None else grad
            for index, grad in enumerate(grads)
        )

    # A product or quotient gives NaN if nothing was counted, so it is scaled after it has run.
    node = mean.node
    register = node.register_hook if mean.kind is MeanKind.QUOTIENT else node.register_prehook
    hooks = [product.register_hook(partial(scaled, operand)) for product, operand in mean.factors]
    return [register(partial(scaled, 0)), *hooks]
