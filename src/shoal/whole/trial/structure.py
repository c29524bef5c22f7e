"""Following what a module does with the arguments that mark a ragged batch's rows.

Message passing, a bag's sum and masked attention all work along an axis of entries, which to
`coupling.py` is mixing. Each keeps rows apart if it goes by such an argument, whose values are
checked at every call. This file finds those operations, and hands on a record in which they look
harmless. Any other use of entries' numbers is refused, since a share numbers its entries anew.
"""

from collections.abc import Sequence
from enum import Enum, auto
from math import prod
from typing import Any, NamedTuple, final

from shoal.whole.divisions.division import Division
from shoal.whole.divisions.documents import Blocks, Positions
from shoal.whole.divisions.numbering import Offsets, Pointers
from shoal.whole.trial.coupling import row_axes_of
from shoal.whole.trial.pairs import Pairs, after, anything
from shoal.whole.trial.recorder import RESHAPING, Event, Mark, Value, takes_only_the_shape
from shoal.whole.trial.refusals import DoesNotFit, MixesRows

_MOVING = RESHAPING.union(
    """alias detach clone to_copy expand repeat unsqueeze squeeze t transpose permute select slice
    unbind split flip cat stack""".split()  # noqa: SIM905
)
_PICKING = frozenset(["index", "index_select", "gather"])
_INDEXING = _PICKING.union(
    "index_put index_add index_copy index_reduce scatter scatter_add scatter_reduce".split()  # noqa: SIM905
)
_COMPARING = frozenset(["lt", "le", "gt", "ge", "eq", "ne"])
_PRODUCTS = frozenset(["mm", "addmm", "bmm", "baddbmm"])
_PAIR_BY_PAIR = (_MOVING - {"flip"}) | {"tril", "triu", "masked_fill", "native_dropout"}
_ENTRY_BY_ENTRY = (_MOVING | _PRODUCTS).union(
    """copy fill zero masked_fill floor_divide gelu leaky_relu prelu_kernel log_sigmoid_forward mv
    embedding convolution native_layer_norm fused_rms_norm native_batch_norm cudnn_batch_norm
    view_as_complex view_as_real""".split()  # noqa: SIM905
)
_SOFTMAXES = frozenset(["softmax", "safe_softmax"])


Totals = Sequence[tuple[int, int]]  # Each level's entries in a smaller run and in a larger.


class _Holds(Enum):
    POINTERS = auto()  # The numbers of entries of its own row.
    OWNERS = auto()  # Each entry's row. Every row has entries, and they are in order.
    LAST = auto()  # The last row's number, plus a constant.
    OFFSETS = auto()
    LABELS = auto()  # Numbers that are equal within a row, and only there.
    # The rest are the same in any batch that has the row, so code may compute with them.
    POSITIONS = auto()
    STARTS = auto()  # True for each row's first entry.
    VALUES = auto()  # A constant, or something for each pair of entries.


_POINTING = _Holds.POINTERS, _Holds.OWNERS
_COMPARABLE = *_POINTING, _Holds.LABELS
_RENUMBERED = *_COMPARABLE, _Holds.LAST, _Holds.OFFSETS


class _Meaning(NamedTuple):
    holds: _Holds | None = None
    of: Any = None  # The level that it points into, its `Offsets` or `Pairs`, or labels' shift.


class _Input(NamedTuple):
    value: Value
    known: _Meaning
    levels: dict[int, int | None]


def levels_of(small: Value, large: Value, totals: Totals) -> dict[int, int | None]:
    """For each axis that grows with the rows, the level whose entries it has, if there is one."""
    by_lengths = {pair: level for level, pair in enumerate(totals)}
    return {a: by_lengths.get((small.shape[a], large.shape[a])) for a in row_axes_of(small, large)}


@final
class Structure:
    """`marks` has the larger run's arguments, by storage."""

    def __init__(self, marks: dict[int, Division], totals: Totals) -> None:
        self.tells_rows_to_python = False
        self._known = {storage: _known_of(division) for storage, division in marks.items()}
        self._totals = totals
        self._elements: dict[int, int] = {}  # By storage.

    def rewritten(self, few: Sequence[Event], twice: Sequence[Event]) -> list[list[Event]]:
        """Both records, which have the same operations. Raises `NotRowWise`."""
        records: list[list[Event]] = [[], []]
        for small, large in zip(few, twice, strict=True):
            inputs = [
                _Input(b, self._known.get(b.storage, _Meaning()), levels_of(a, b, self._totals))
                for a, b in zip(small.inputs, large.inputs, strict=True)
            ]
            pairs = zip(small.outputs, large.outputs, strict=True)
            outputs = [levels_of(a, b, self._totals) for a, b in pairs]
            if large.name not in (Mark.INPUT, Mark.SLICED):
                known, excused = self._follow(large, inputs, outputs)
                for value in (*large.outputs, *large.written):
                    elements = self._elements.setdefault(value.storage, prod(value.shape))
                    is_part = large.written and prod(value.shape) < elements
                    _require(not (is_part and known.holds), large)  # The rest holds other things.
                    self._known[value.storage] = known
                _require(small.settings.get("diagonal") == large.settings.get("diagonal"), large)
                if known.holds is _Holds.LAST:
                    continue
                small, large = (_without(excused, event) for event in (small, large))
            for record, event in zip(records, (small, large), strict=True):
                if event.name != Mark.SLICED:  # One of a pair's axes is enough to show its rows.
                    given = [*map(_flattened, event.inputs, (each.levels for each in inputs))]
                    made = [*map(_flattened, event.outputs, outputs)]
                    event = event._replace(inputs=given, outputs=made)
                record.append(event)
        return records

    def _follow(
        self, event: Event, inputs: list[_Input], outputs: list[dict[int, int | None]]
    ) -> tuple[_Meaning, str | None]:
        """What its results hold, and the setting that `coupling.py` need not mind."""
        name, settings = event.name if event.is_aten else "", event.settings
        first = (
            inputs[0] if inputs else _Input(event.outputs[0], _Meaning(), {}) if outputs else None
        )
        if (constant := _constant(event)) is not None:
            return _Meaning(_Holds.VALUES, Pairs({constant}, {constant})), None
        if first is None or takes_only_the_shape(name):
            return _Meaning(), None
        holds, level = first.known.holds, next(iter(outputs[0].values()), None) if outputs else None
        is_along_rows = isinstance(dim := settings.get("dim"), int) and all(
            dim % max(len(each.value.shape), 1) in each.levels for each in inputs
        )
        are_alike = all(each.known == first.known for each in inputs)
        is_shifted = name in ("add", "sub", "to_copy") and len(inputs) == 1

        if name == "arange" and level is not None and settings.get("start", 0) == 0:
            _require(settings.get("step", 1) == 1, event)
            return _Meaning(_Holds.POINTERS, level), "arange"
        if holds is _Holds.OWNERS and outputs == [{}]:
            is_last = name == "max" or (name == "select" and settings["index"] == -1)
            _require(is_last and None not in first.levels.values(), event)
            return _Meaning(_Holds.LAST), None
        if holds is _Holds.LAST and (is_shifted or name == Mark.ITEM):
            self.tells_rows_to_python |= name == Mark.ITEM
            return first.known, None
        if holds is _Holds.POSITIONS and name == "eq" and settings.get("other") == 0:
            return _Meaning(_Holds.STARTS), None
        if holds is _Holds.STARTS and name == "cumsum" and is_along_rows:
            return _Meaning(_Holds.LABELS), "dim"
        if holds is _Holds.LABELS and is_shifted:
            return first.known if name == "to_copy" else _Meaning(holds, id(event)), None
        if holds in _COMPARABLE and name in _COMPARING and are_alike and len(inputs) == 2:
            return _Meaning(_Holds.VALUES, after(event, _operands(event, inputs))), None
        if holds in _POINTING and name == "bincount":
            _require(level == first.known.of, event)
            _require(settings["minlength"] or holds is _Holds.OWNERS, event)
            _require_no_numbers(event, inputs[1:])
            return _Meaning(), "minlength"
        if name in _INDEXING:
            return _index(event, inputs, outputs), "dim"
        if name.startswith("embedding_bag") and inputs[2].known.holds is _Holds.OFFSETS:
            return _sum_bags(event, inputs), None
        if any(len(levels) > 1 for levels in (*outputs, *(each.levels for each in inputs))):
            return _on_pairs(event, inputs, outputs), "dim" if name in _SOFTMAXES else "diagonal"
        if name == "cat" and is_along_rows:  # As when loops are added to the edges.
            is_kept = are_alike and holds is _Holds.POINTERS
            _require_no_numbers(event, [] if is_kept else inputs)
            return first.known if is_kept else _Meaning(), "dim"
        if any(set(each.levels.values()) - {0} for each in inputs):
            _require(_keeps_entries(event, first, outputs), event)
        if name in _MOVING and are_alike:
            return first.known, None
        _require_no_numbers(event, inputs)
        return _Meaning(), None


def _keeps_entries(event: Event, first: _Input, outputs: list[dict[int, int | None]]) -> bool:
    """Whether any work along the entries would show. Pooling, for one, does not name its axes."""
    if event.name in RESHAPING and None not in (*first.levels.values(), *outputs[0].values()):
        old, new = first.value.shape, event.outputs[0].shape
        return [prod(old[:a]) for a in first.levels] == [prod(new[:a]) for a in outputs[0]]
    is_known = event.is_aten and (event.name in _ENTRY_BY_ENTRY or "dim" in event.settings)
    return is_known or event.is_pointwise or event.is_random or not outputs


def _known_of(division: Division) -> _Meaning:
    if isinstance(division, Pointers):
        return _Meaning(_Holds.POINTERS if division.target else _Holds.OWNERS, division.target)
    if isinstance(division, Offsets):
        return _Meaning(_Holds.OFFSETS, division)
    if isinstance(division, Blocks):
        return _Meaning(_Holds.VALUES, Pairs({division.hidden}, {division.seen}))
    return _Meaning(_Holds.POSITIONS if type(division) is Positions else None)


def _constant(event: Event) -> float | None:
    """The number that it fills a new tensor with."""
    name = event.name.removeprefix("new_").removesuffix("_like")
    key = {"full": "fill_value", "scalar_tensor": "s", "lift_fresh": "item"}.get(name, "")
    return {"zeros": 0, "ones": 1}.get(name, event.settings.get(key))


def _index(event: Event, inputs: list[_Input], outputs: list[dict[int, int | None]]) -> _Meaning:
    """An axis of entries may be indexed only by pointers into their level."""
    (table, index, *rest), dim = inputs, event.settings.get("dim")
    axes = {*table.levels} if dim is None else {dim % max(len(table.value.shape), 1)}
    _require_no_numbers(event, rest)
    if index.known.holds not in _POINTING:
        has_rows = dim is not None or any(each.levels for each in inputs[1:])
        _require(not (has_rows and axes & {*table.levels}), event)
        _require(all(len(levels) < 2 for levels in outputs), event)
        _require_no_numbers(event, inputs)
        return _Meaning()
    _require(len(axes) == 1 and table.levels == dict.fromkeys(axes, index.known.of), event)
    entries = [*index.levels.values()]
    _require(len(entries) == len(outputs[0]) == 1, event)
    _require(all([*each.levels.values()] in ([], entries) for each in rest), event)
    if event.name in _PICKING and table.known.holds in _POINTING:
        return _Meaning(_Holds.POINTERS, table.known.of)
    _require_no_numbers(event, [table])
    return _Meaning()


def _sum_bags(event: Event, inputs: list[_Input]) -> _Meaning:
    table, ids, offsets, *weights = inputs
    (start, (length,), _), division = offsets.value.view, offsets.known.of
    are_theirs = ids.levels == {0: division.of[start // length]}
    if not are_theirs or event.settings["include_last_offset"] != division.has_last:
        raise DoesNotFit("reads its offsets in another way")
    _require(not table.levels, event)
    _require_no_numbers(event, [ids, *weights])
    return _Meaning()


def _on_pairs(event: Event, inputs: list[_Input], outputs: list[dict[int, int | None]]) -> _Meaning:
    """What is computed for pairs of entries leaves only in a sum that weighs other rows by 0."""
    name, operands = event.name, _operands(event, inputs)
    grids = [[*each.values()] for each in (*outputs, *(x.levels for x in inputs)) if len(each) > 1]
    is_kept = bool(outputs) and all(len(levels) > 1 for levels in outputs)
    if name in _MOVING and len(inputs) == 1 and inputs[0].known.holds in _RENUMBERED:
        return inputs[0].known
    _require_no_numbers(event, inputs)
    if name in _PRODUCTS:
        factors = [operands[i].between for i in (-2, -1) if len(inputs[i].levels) > 1]
        is_safe = factors == ([] if is_kept else [{0}])
    elif name in _SOFTMAXES:
        is_along = event.settings["dim"] % len(inputs[0].value.shape) in inputs[0].levels
        is_safe = is_along and operands[0].hides_other_rows()
    else:
        is_safe = is_kept and (event.is_pointwise or event.is_random or name in _PAIR_BY_PAIR)
    if not (is_safe and all(grid[0] and grid == grid[:1] * 2 for grid in grids)):
        raise MixesRows(f"lets entries of different rows meet, in `{name}`")
    if name in _MOVING and name != "to_copy":
        return _Meaning(_Holds.VALUES, Pairs(*map(set.union, *operands)))
    held = Pairs({0}, {None}) if name in _SOFTMAXES else after(event, operands)
    return _Meaning(_Holds.VALUES, held) if is_kept else _Meaning()


def _operands(event: Event, inputs: list[_Input]) -> list[Pairs]:
    """Of a vector that is compared with its own transpose, only the difference matters."""
    if event.name in (*_COMPARING, "sub") and len(inputs) == 2:
        (one, known, _), (other, other_known, _) = inputs
        axes = [[a - len(v.shape) for a in levels if v.view[2][a]] for v, _, levels in inputs]
        are_labels = known == other_known and known.holds in (_Holds.OWNERS, _Holds.LABELS)
        is_same = (one.storage, one.view[0]) == (other.storage, other.view[0])
        if len(axes[0]) == len(axes[1]) == 1 and axes[0] != axes[1] and (are_labels or is_same):
            return [Pairs({0}, {0}), Pairs({-1, 1} if are_labels else {None}, {0})]
    return [*map(_possible, inputs)]


def _possible(given: _Input) -> Pairs:
    if given.known.holds is _Holds.VALUES:
        return given.known.of  # type: ignore[no-any-return]
    may_hide = given.levels and given.value.dtype.is_floating_point  # As a bias for padding does.
    return Pairs({None, -1e4}, {None, -1e4}) if may_hide else anything(given.value.dtype)


def _require(condition: Any, event: Event) -> None:
    if not condition:
        raise MixesRows(f"goes by where entries stand in the batch, in `{event.name}`")


def _require_no_numbers(event: Event, inputs: list[_Input]) -> None:
    _require(not any(each.known.holds in _RENUMBERED for each in inputs), event)


def _without(excused: str | None, event: Event) -> Event:
    if excused == "arange":  # Its numbers are followed here, as an argument's are.
        return Event(Mark.INPUT, [], event.outputs)
    return event._replace(settings={k: v for k, v in event.settings.items() if k != excused})


def _flattened(value: Value, levels: dict[int, int | None]) -> Value:
    later = [*levels][1:]
    return value._replace(shape=(*(1 if a in later else n for a, n in enumerate(value.shape)),))
