"""Gathering the evidence that a module is row-wise.

It runs on two rows `ab`, on `baab`, and on `a`. Each row must get the same results in all three,
and `coupling.py` must find no operation that mixes rows.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from shoal import compat
from shoal.whole.plan import Axes, Plan
from shoal.whole.split.storage import order_of
from shoal.whole.trial import kernels
from shoal.whole.trial.chance import find_draws
from shoal.whole.trial.comparing import OTHER_RESULTS, TOLERANCES, agree, row_axes
from shoal.whole.trial.coupling import require_uncoupled
from shoal.whole.trial.lengths import TWICE
from shoal.whole.trial.refusals import DoesNotFit, MixesRows, NotRowWise, refuse
from shoal.whole.trial.runs import Subject, TrialRun

_CHEAP_ELEMENTS = 1 << 22  # Kernels in a forward that computes no more are tried at full size.


def inner_hook(module: nn.Module) -> str | None:
    """A hook must see the whole batch. The module's own run outside its `forward`, and so do."""
    for name, child in list(module.named_modules())[1:]:
        hooks = [hook for each in compat.tracing.call_hooks(child) for hook in each.values()]
        if not all(map(compat.tracing.is_blind_hook, hooks)):
            return f"has a hook on `{name}`"
        if any(compat.tracing.GLOBAL_MODULE_HOOKS):
            return "has children, and there is a hook on all modules"
    return None


def judge(subject: Subject, axis: int, rows: int, is_guess: bool) -> Plan:
    """The plan for a row-wise module, whose real batch has `rows`. Raises `NotRowWise`.

    If the axis `is_guess`, it may as well be a sequence's.
    """
    with judging(subject):
        return _judge(subject, axis, rows, is_guess)


@contextmanager
def judging(subject: Subject) -> Iterator[None]:
    if reason := inner_hook(subject.module):
        raise refuse(reason)
    was_collecting = gc.isenabled()
    gc.disable()  # The copy's many objects would set off a full collection, longer than the trial.
    try:
        with compat.tracing.unobserved():
            yield
    except NotRowWise as refusal:
        # Another axis costs a kernel runs at full size, so only if this one is known to be wrong.
        is_wrong_axis = isinstance(refusal, (DoesNotFit, MixesRows))
        refusal.on_any_axis |= subject.has_kernel and not is_wrong_axis
        refusal.gathers |= subject.attention.calls_flex  # The compiler takes no split tensor.
        raise
    finally:
        subject.close()
        if was_collecting:
            gc.enable()


def _judge(subject: Subject, axis: int, rows: int, is_guess: bool) -> Plan:
    for _ in range(2):  # A kernel tunes itself on a new shape, with operations of its own.
        few = subject.run([0, 1])
        twice = subject.run([1, 0, 0, 1], None if subject.is_vouched else few)
        if not subject.has_kernel or len(few.recorder.events) == len(twice.recorder.events):
            break
    require_uncoupled(few.recorder.events, twice.recorder.events)
    axes, tolerance = row_axes(few, twice), TOLERANCES[subject.float_bytes]
    if subject.is_vouched:
        tolerance = torch.inf
    elif subject.has_kernel:
        kernels.require_unlike_rows(few, axes)
        is_cheap = few.recorder.elements // 2 * rows <= _CHEAP_ELEMENTS
        alike = kernels.require_independent_rows(subject, axes, max(TWICE, rows * is_cheap))
        if is_guess:
            kernels.require_like_rows_at_full_size(subject, axes, max(TWICE, rows))
        if few.draws_unseen:
            kernels.require_draws_for_each_row(alike, axes, tolerance)
        elif not agree(alike, few, axes, tolerance):
            raise NotRowWise(OTHER_RESULTS)
        if any(getattr(output, "requires_grad", False) for output in few.outputs):
            kernels.require_linear_backward(subject, axes, tolerance, few.draws_unseen)
    elif few.has_custom_backward:  # Opened, its operations are divided one by one, and are right.
        raise refuse("has a backward of its own")
    elif few.draws_unseen:
        raise refuse("draws random numbers unseen, or seeds the generator")

    if few.draws_unseen:
        tolerance = torch.inf
    elif not agree(twice, few, axes, tolerance) and not subject.is_vouched:
        # Float32 kernels may round to TF32, which is as coarse as float16.
        if tolerance != TOLERANCES[4] or not agree(twice, few, axes, tolerance := TOLERANCES[2]):
            raise NotRowWise(OTHER_RESULTS)
        kernels.require_independent_rows(subject, axes, TWICE)
    is_random = any(event.is_random for event in few.recorder.events)
    has_own_stream = few.draws_unseen or few.recorder.has_fused_draws
    has_own_stream |= subject.attention.has_dropout or (is_random and subject.is_compiled)
    draws = [] if has_own_stream else find_draws(few.recorder.events, twice.recorder.events)
    if draws and few.recorder.has_dynamic_shapes:
        raise refuse("draws at random, and picks rows by their values")
    if not has_own_stream and few.recorder.draws_in_checkpoint:
        # Nothing would know of the shares when it draws again.
        raise refuse("draws at random inside an activation checkpoint")

    results = tuple(order_of(t) if isinstance(t, torch.Tensor) else None for t in twice.outputs)
    # Attention has a path for evaluation, with contiguous results, that it takes in no trial.
    modules = subject.module.modules()
    has_fast_path = any(isinstance(m, nn.MultiheadAttention) and not m.training for m in modules)
    knows_orders = all(orders for *_, orders in draws) and not (has_fast_path and any(results))
    return Plan(
        axis=axis,
        inputs=subject.used_axes(),
        replaced=subject.replaced(),
        written=tuple(sorted(subject.written)),
        outputs=axes[: len(few.outputs)],
        least_rows=1 if knows_orders and takes_one_row(subject, few, axes, tolerance) else 2,
        result_orders=results,
        draws=tuple((ndim, where, orders[-1] if orders else None) for ndim, where, orders in draws),
        has_own_stream=has_own_stream,
        has_effects=subject.has_effects,
        has_dynamic_shapes=few.recorder.has_dynamic_shapes,
        goes_by_shape=subject.has_kernel or bool(twice.lengths.loose_ends),
        loose_ends=", ".join(sorted(twice.lengths.loose_ends)),
        is_vouched=subject.is_vouched,
        conditions=tuple(twice.lengths.conditions),
    )


def takes_one_row(subject: Subject, few: TrialRun, axes: Axes, tolerance: float) -> bool:
    """One that squeezes its tensors does not."""
    try:
        return agree(subject.run([0]), few, axes, tolerance)
    except NotRowWise:
        subject.close()  # It may have stopped halfway.
        return False
