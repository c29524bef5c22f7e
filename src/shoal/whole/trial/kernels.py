"""Evidence about kernels that the dispatcher cannot see into, such as Triton's and flash-attn's.

Their operations cannot be analysed, so their results are compared. Two runs of one shape do the
same arithmetic, so a row must get the very same bits in both, whatever the other rows hold.
"""

import random
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from shoal.whole.plan import NO_TENSOR, Axes
from shoal.whole.trial.comparing import EXACTLY, agree, by_row, is_close, results_of, sample
from shoal.whole.trial.refusals import Inconclusive, MixesRows, NotRowWise
from shoal.whole.trial.runs import Subject, TrialRun


def require_independent_rows(subject: Subject, axes: Axes, rows: int) -> TrialRun:
    """Returns a run on this many copies of one row."""
    alike = subject.run([0] * rows)
    unlike, ends = subject.run([0, *[1] * (rows - 2), 0]), [(0, 0), (-1, -1)]
    if not agree(unlike, alike, axes, EXACTLY, ends):
        is_repeatable = agree(subject.run(alike.rows), alike, axes, EXACTLY, ends)
        raise (MixesRows if is_repeatable else NotRowWise)("mixes its rows inside a kernel")
    return alike


def require_like_rows_at_full_size(subject: Subject, axes: Axes, rows: int) -> None:
    """Along a sequence, a kernel may go by position, or mix only what is far apart.

    So wherever a row stands in a batch of the real length, it must get the very same bits.
    """
    run = subject.run([0, 1, *random.Random(0).choices([0, 1], k=rows - 2)])
    if not agree(run, run, axes, EXACTLY):
        raise NotRowWise("has a kernel that may go by where a row stands", on_any_axis=True)


def require_unlike_rows(few: TrialRun, axes: Axes) -> None:
    """On a batch of zeros, no mixing would show."""
    if agree(few, few, axes, EXACTLY, [(0, 1)]):
        raise Inconclusive("has a kernel, and was tried on rows that are alike", on_any_axis=True)


def require_draws_for_each_row(alike: TrialRun, axes: Axes, tolerance: float) -> None:
    """Each replica draws for itself, so one draw for the whole batch would become several."""
    for result, axis in zip(results_of(alike), axes, strict=True):
        if axis not in (None, NO_TENSOR):
            first, *others = by_row(result, axis, alike.rows)
            if not all(is_close(first, other, tolerance) for other in others):
                return
    raise NotRowWise("draws at random once for the whole batch", on_any_axis=True)


def require_linear_backward(
    subject: Subject, axes: Axes, tolerance: float, is_random: bool
) -> None:
    """Inside a row-wise module gradients are scaled, and each replica has only its own rows'."""

    def gradients(rows: Sequence[int], *weights: float) -> list[Tensor]:
        """The parameters' and the inputs', if the loss counts the first rows by these weights."""
        found: dict[int, Tensor] = {}
        subject.run(rows, backward=partial(_backward, axes, rows, weights, found))
        return [found[index] for index in sorted(found)]

    def require(these: list[Tensor], those: list[Tensor], tolerance: float) -> None:
        if len(these) != len(those) or not all(map(is_close, these, those, repeat(tolerance))):
            raise NotRowWise("has a kernel whose backward is not linear, or mixes rows")

    first, both = gradients([0, 1], 1), gradients([0, 1], 1, 1)
    # Kernels that add atomically give other bits every time.
    is_repeatable = all(map(torch.equal, both, gradients([0, 1], 1, 1)))
    strictly = EXACTLY if is_repeatable else tolerance
    require(gradients([0, 0], 1), first, strictly)
    require([a + b for a, b in zip(first, gradients([0, 1], 0, 1), strict=False)], both, tolerance)
    if not is_random:
        require(gradients([0, 1, 1, 1], 1), first, tolerance)
    # A power of two changes no digit, unless float16 runs out of range.
    has_half = torch.float16 in subject.dtypes
    for scale in (8.0, 1 / 8) if has_half else (2.0**24, 2.0**-24):
        scaled = [each / scale for each in gradients([0, 1], scale, scale)]
        require(scaled, both, tolerance if has_half else strictly)


def _backward(
    axes: Axes,
    rows: Sequence[int],
    weights: Sequence[float],
    found: dict[int, Tensor],
    outputs: list[Any],
    leaves: list[tuple[Tensor, int | None]],
) -> None:
    def take(index: int, axis: int | None, leaf: Tensor) -> None:
        """Keep only a sample, or the gradients would take as much memory as the weights."""
        assert leaf.grad is not None
        grad, leaf.grad = leaf.grad.to_dense(), None
        grad = grad if axis is None else torch.cat([*by_row(grad, axis, rows)[:2]], axis)
        found[index] = sample(grad).double() + found.get(index, 0)

    results, slopes = [], []
    for output, axis in zip(outputs, axes, strict=False):
        if axis not in (None, NO_TENSOR) and output.requires_grad:
            parts = by_row(output.detach(), axis, rows)
            wave = torch.arange(parts[0].numel(), device=output.device).sin().view(parts[0].shape)
            padded = [*weights, 0, 0, 0][: len(rows)]
            slope = torch.cat([wave.roll(i) * (1 + i) * w for i, w in enumerate(padded)], axis)
            results.append(output)
            slopes.append(slope.to(output.dtype))
    with ExitStack() as hooks:
        for index, (leaf, axis) in enumerate(leaves):
            hooks.enter_context(leaf.register_post_accumulate_grad_hook(partial(take, index, axis)))
        torch.autograd.backward(results, slopes)
