"""Gathering the evidence that a module is row-wise.

It runs on two rows `ab`, on `baab`, and on `a`. Each row must get the same results in all three,
and `coupling.py` must find no operation that mixes rows.
"""

import gc
from typing import Any

import torch
from torch import nn

from shoal import compat
from shoal.whole.draws import Orders
from shoal.whole.plan import Axes, Plan
from shoal.whole.split.storage import order_of
from shoal.whole.trial import kernels
from shoal.whole.trial.chance import Draws, find_draws
from shoal.whole.trial.comparing import OTHER_RESULTS, TOLERANCES, agree, row_axes
from shoal.whole.trial.coupling import require_uncoupled
from shoal.whole.trial.lengths import TWICE
from shoal.whole.trial.refusals import DoesNotFit, MixesRows, NotRowWise, refuse
from shoal.whole.trial.runs import Run, Subject

_CHEAP_ELEMENTS = 1 << 22  # Kernels in a forward that computes no more are tried at full size.


def require_no_inner_hooks(module: nn.Module) -> None:
    """A hook must see the whole batch. The module's own run outside its `forward`, and so do."""
    for name, child in list(module.named_modules())[1:]:
        hooks = [hook for each in compat.tracing.call_hooks(child) for hook in each.values()]
        if not all(map(compat.tracing.is_torchs_hook, hooks)):
            raise refuse(f"has a hook on `{name}`")
        if any(compat.tracing.GLOBAL_MODULE_HOOKS):
            raise refuse("has children, and there is a hook on all modules")


def judge(subject: Subject, axis: int, rows: int, is_guess: bool) -> tuple[Plan, Orders]:
    """The plan for a row-wise module, whose real batch has `rows`. Raises `NotRowWise`.

    If the axis `is_guess`, it may as well be a sequence's.
    """
    was_collecting = gc.isenabled()
    gc.disable()  # The copy's many objects would set off a full collection, longer than the trial.
    try:
        return _judge(subject, axis, rows, is_guess)
    except NotRowWise as refusal:
        # Another axis costs a kernel runs at full size, so only if this one is known to be wrong.
        is_wrong_axis = isinstance(refusal, (DoesNotFit, MixesRows))
        refusal.on_any_axis |= subject.has_kernel and not is_wrong_axis
        if subject.attention.calls_flex:  # The compiler takes no split tensor.
            refusal.needs_plain = refusal.gathers = True
        raise
    finally:
        subject.close()
        if was_collecting:
            gc.enable()


def _judge(subject: Subject, axis: int, rows: int, is_guess: bool) -> tuple[Plan, Orders]:
    few, twice = _first_runs(subject)
    require_uncoupled(few.recorder.events, twice.recorder.events)
    axes, tolerance = row_axes(few, twice), TOLERANCES[_narrowest(subject)]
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
    draws = any(event.is_random for event in few.recorder.events)
    has_own_stream = few.draws_unseen or few.recorder.has_fused_draws
    has_own_stream |= subject.attention.has_dropout or (draws and subject.is_compiled)
    found = Draws({}, {}) if has_own_stream else _draws(few, twice)
    results = tuple(order_of(t) if isinstance(t, torch.Tensor) else None for t in twice.outputs)
    knows_orders = len(found.orders) == len(found.axes)
    knows_orders &= not (subject.has_fast_path and any(results))
    takes_one_row = knows_orders and _takes_one_row(subject, few, axes, tolerance)
    plan = Plan(
        axis=axis,
        inputs=subject.axes,
        outputs=axes[: len(few.outputs)],
        least_rows=1 if takes_one_row else 2,
        draw_axes=(*found.axes.items(),),
        has_own_stream=has_own_stream,
        has_dynamic_shapes=few.recorder.has_dynamic_shapes,
        goes_by_shape=subject.has_kernel or twice.lengths.has_loose_ends,
        is_vouched=subject.is_vouched,
        conditions=tuple(twice.lengths.conditions),
    )
    return plan, Orders(found.orders, results)


def _first_runs(subject: Subject) -> tuple[Run, Run]:
    def runs() -> tuple[Run, Run]:
        return (few := subject.run([0, 1])), subject.run(
            [1, 0, 0, 1], None if subject.is_vouched else few
        )

    few, twice = runs()
    # A kernel tunes itself when it first meets a shape, with operations of its own.
    is_alike = len(few.recorder.events) == len(twice.recorder.events)
    return (few, twice) if is_alike or not subject.has_kernel else runs()


def _draws(few: Run, twice: Run) -> Draws:
    found = find_draws(few.recorder.events, twice.recorder.events, TWICE)
    if found.axes and few.recorder.has_dynamic_shapes:
        raise refuse("draws at random, and picks rows by their values")
    if few.recorder.draws_in_checkpoint:  # Nothing would know of the shares when it draws again.
        raise refuse("draws at random inside an activation checkpoint")
    return found


def _narrowest(subject: Subject) -> Any:
    return min((dtype.itemsize for dtype in subject.dtypes if dtype.is_floating_point), default=4)


def _takes_one_row(subject: Subject, few: Run, axes: Axes, tolerance: float) -> bool:
    """One that squeezes its tensors does not."""
    try:
        return agree(subject.run([0]), few, axes, tolerance)
    except NotRowWise:
        subject.close()  # It may have stopped halfway.
        return False
