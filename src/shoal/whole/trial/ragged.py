"""Gathering the evidence that a module is row-wise on a ragged batch.

As in `evidence.py` it runs on rows `ab` and `baab`, but `divisions/sample.py` makes these up.
`structure.py` and `items.py` account for the operations that go by the rows' bounds.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from shoal import compat
from shoal.base.nests import map_leaves, tensors_in
from shoal.whole.arguments import leaves_of, map_once
from shoal.whole.divisions.division import Axis, Division, Total
from shoal.whole.divisions.documents import Positions
from shoal.whole.divisions.lists import Items, Listed, listed
from shoal.whole.divisions.numbering import Offsets
from shoal.whole.divisions.sample import Sample
from shoal.whole.plan import NO_TENSOR, Divisions, Plan
from shoal.whole.split.storage import order_of
from shoal.whole.trial import lengths
from shoal.whole.trial.chance import require_a_fill
from shoal.whole.trial.comparing import OTHER_RESULTS, TOLERANCES, agree, row_axes
from shoal.whole.trial.coupling import require_same_operations, require_uncoupled
from shoal.whole.trial.evidence import judging, takes_one_row
from shoal.whole.trial.items import without_loops
from shoal.whole.trial.recorder import Event
from shoal.whole.trial.refusals import NotRowWise, refuse
from shoal.whole.trial.runs import Roles, Subject, TrialRun
from shoal.whole.trial.structure import Structure, Totals, levels_of

_TWICE = [1, 0, 0, 1]

# The events on `ab` and on `baab`, and the runs after the first.
_Evidence = tuple[list[list[Event]], list[TrialRun]]


@final
class RaggedSubject(Subject):
    """`leaves` are the whole batch's. Its attributes describe the latest run."""

    def __init__(
        self,
        module: nn.Module,
        call: Any,
        leaves: Sequence[Any],
        divisions: Divisions,
        levels: int,
        roles: Roles,
    ) -> None:
        super().__init__(module, call, leaves, (None,) * len(leaves), roles)
        self.divisions = divisions
        self.levels = levels
        self.has_lists = any(isinstance(each, Items) for each in divisions)

    def _run(self, *args: Any) -> TrialRun:
        return super()._run(*args)._replace(sample=self.sample)

    def _pick(self, rows: Sequence[int]) -> tuple[list[Any], list[Tensor]]:
        assert self._sandbox is not None
        self.sample = sample = Sample(self.levels, rows)

        def stand_in(leaf: Any, division: Division | None) -> Any:
            own = leaf if division is None else division.stand_in(leaf, sample)
            is_tensor = isinstance(leaf, Tensor)
            return own.detach().clone().requires_grad_(leaf.requires_grad) if is_tensor else own

        picked = map_once(stand_in, self._leaves, self.divisions)
        cut = [(each, d) for each, d in zip(picked, self.divisions, strict=True) if d]
        self.marks = {compat.storage_id(x): d for x, d in cut if type(x) is Tensor}
        lists = [each for each, division in cut if isinstance(division, Items)]
        self.items = {compat.storage_id(x): row for each in lists for row, x in enumerate(each)}
        self.attention.documents = [x for x, d in cut if isinstance(d, (Positions, Offsets))]
        tensors = tensors_in([each for each, _ in cut])
        for each in tensors:
            self._sandbox.put(each, each)
        return picked, tensors

    def _follow_lengths(self, picked: list[Any], after: TrialRun | None) -> lengths.Lengths:
        read = _Lengths((), (), after and after.lengths)
        read.totals = () if self.has_lists else self.sample.totals
        for index, division in enumerate(self.divisions):
            if isinstance(division, Total):
                picked[index] = read.on_read(picked[index], is_dynamic=False)
        return read

    def _forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        with sdpa_kernel(SDPBackend.MATH):  # Its operations show what a fused kernel would hide.
            result = module.forward(*args, **kwargs)
        result = listed(result) if self.has_lists else result
        self.are_lists = [type(leaf) is Listed for leaf in leaves_of(result, ())]
        return map_leaves(self._summed, result)

    def _summed(self, leaf: Any) -> Any:
        """A list among the results is judged as the tensor of its items' sums."""
        if type(leaf) is not Listed:
            return leaf
        if any(compat.storage_id(item) in self.items for item in leaf.items):
            raise refuse("returns a view of its input")
        _require_in_order(leaf.items)
        return torch.stack([item.abs().float().sum() for item in leaf.items])


class _Lengths(lengths.Lengths):
    """Its formulas take each level's total for a count."""

    totals: Sequence[int]

    def formula_of(self, before: int, now: int) -> lengths.Formula:
        if now == 2 * before and now in self.totals:
            return lengths.COUNT, self.totals.index(now), 0
        is_rows = self.totals and now - before == lengths.TWICE - lengths.FEW
        return ("add", lengths.ROWS, now - lengths.TWICE) if is_rows else lengths.UNKNOWN


def judge_ragged(subject: RaggedSubject, most_rows: int) -> Plan:
    """The plan for batches of up to `most_rows`. Raises `NotRowWise`."""
    with judging(subject):
        few, sample = subject.run([0, 1]), subject.sample
        if subject.has_kernel or few.has_custom_backward or few.draws_unseen:
            raise refuse("has a kernel or a backward of its own")
        if few.recorder.has_dynamic_shapes:
            raise refuse("picks entries by their values")
        many_rows = _TWICE * max(most_rows // len(_TWICE), 1) + [0]  # An odd number, too.
        records, runs = (_judge_lists if subject.has_lists else _judge)(subject, few, many_rows)
        twice, totals = runs[0], [(total, 2 * total) for total in sample.totals]

        axes, division_of = row_axes(few, twice), partial(_division_of, totals)
        results = tuple(map(division_of, few.outputs, twice.outputs, axes, subject.are_lists))
        narrowest = subject.float_bytes
        # Float32 kernels may round to TF32 on a GPU, which is as coarse as float16.
        is_on_cpu = all(each.is_cpu for each in tensors_in(few.outputs))
        tolerance = TOLERANCES[2 if narrowest == 4 and not is_on_cpu else narrowest]
        if not all(agree(run, few, axes, tolerance) for run in runs):
            raise NotRowWise(OTHER_RESULTS)
        has_own_stream = few.recorder.has_fused_draws or subject.attention.has_dropout
        draws = [pair for pair in zip(*records, strict=True) if pair[1].is_random]
        has_own_stream |= bool(draws) and subject.is_compiled
        if not has_own_stream and few.recorder.draws_in_checkpoint:
            raise refuse("draws at random inside an activation checkpoint")
        return Plan(
            results=results,
            ragged_draws=() if has_own_stream else (*(_draw_of(a, b, totals) for a, b in draws),),
            has_own_stream=has_own_stream,
            conditions=tuple(twice.lengths.conditions),
            least_rows=1 if takes_one_row(subject, few, axes, tolerance) else 2,
        )


def _judge(subject: RaggedSubject, few: TrialRun, many_rows: list[int]) -> _Evidence:
    small, runs = subject.sample, list[TrialRun]()
    for rows in _TWICE, many_rows:
        runs.append(run := subject.run(rows, None if runs else few))
        require_same_operations(few.recorder.events, run.recorder.events)
        totals = [*zip(small.totals, subject.sample.totals, strict=True)]
        structure = Structure(subject.marks, totals)
        require_uncoupled(*structure.rewritten(few.recorder.events, run.recorder.events))
        if not structure.tells_rows_to_python:  # As `int(graph.max())` does, which is not followed.
            break
    return [few.recorder.events, runs[0].recorder.events], runs


def _judge_lists(subject: RaggedSubject, few: TrialRun, many_rows: list[int]) -> _Evidence:
    """Python knows each tensor's place in the list, so it must treat it alike in every place."""
    if subject.is_sharded:  # Replicas have unlike numbers of tensors, but must gather together.
        raise refuse("would gather its weights for each tensor of a list")
    runs, items = [few], [subject.items]
    for rows in _TWICE, many_rows, [0], [1]:  # The last finds code that goes by a tensor's shape.
        runs.append(subject.run(rows, runs[-1] if rows == [1] else None))
        items.append(subject.items)
    records, recipes = [], dict[int, Any]()
    for run, given in zip(runs, items, strict=True):
        record, exits = without_loops(run, given, subject.has_effects)
        if any(recipes.setdefault(row, x) != x for row, x in zip(run.rows, exits, strict=True)):
            raise NotRowWise("treats a tensor of a list by its place, or by the others' shapes")
        records.append(record)
    for record in records[1:3]:
        require_uncoupled(records[0], record)
    return records[:2], runs[1:]


def _division_of(
    totals: Totals, small: Any, large: Any, axis: int | None, is_list: bool
) -> Division | None:
    if axis == NO_TENSOR or (axis is None and not is_list):
        return None
    levels = levels_of(small, large, totals)
    if axis is None or len(levels) > 1 or (level := levels[axis]) is None:
        raise NotRowWise("returns something that has no entry for each row, token or edge")
    _require_in_order([large])
    return Items(1) if is_list else Axis(axis, level)


def _require_in_order(results: list[Tensor]) -> None:
    """Joining them would lose another order in memory, which a later dropout would draw in."""
    if any(order_of(each) not in (None, (*range(each.ndim),)) for each in results):
        raise refuse("returns a transposed tensor")


def _draw_of(small: Event, large: Event, totals: Totals) -> tuple[tuple[int, ...], int]:
    """The axes along which a draw has entries, and their level."""
    require_a_fill(large)
    levels = levels_of(small.outputs[0], drawn := large.outputs[0], totals)
    level, *others = set(levels.values())
    has_chances = large.name == "bernoulli" and "p" not in large.settings
    is_dense = torch.empty_strided(*drawn.view[1:], device="meta").is_contiguous()
    if others or level is None or has_chances or not is_dense:
        raise refuse("draws at random for rows that lie in several ways")
    return tuple(levels), level
