"""Following rows through a sort and back, as a mixture of experts groups its tokens by expert.

A sort along the rows mixes nothing by itself. Each entry still belongs to one row, and only its
*place* depends on the others. So rows stay apart as long as no value comes to depend on a place:

- Sorted entries meet only those that the same sort has ordered, and one by one.
- They are put back by the positions that they came from, or by the sort's inverse.
- Groups of them are cut only where the sorted key changes, so an entry's group goes by its own key.

A limit on an expert's capacity compares places, or changes the groups' lengths, and so breaks one
of these. Whatever this file does not recognise counts as mixing.
"""

from collections import Counter
from collections.abc import Hashable
from enum import Enum, auto
from math import prod
from typing import NamedTuple, final

from shoal.whole.trial.recorder import RESHAPING, Event, Value, takes_only_the_shape
from shoal.whole.trial.taints import Kind, Operand, Taint

SORTS = "works along its rows, in `sort`"

_COPYING = RESHAPING | {"alias", "detach", "clone", "to_copy"}
_PICKING = frozenset(["index", "index_select", "gather", "embedding"])
_PUTTING = frozenset(["index_put", "index_copy", "index_add", "scatter", "scatter_add"])
# Like pointwise operators and those that name their axes, these hide no work along the rows.
_ENTRY_BY_ENTRY = _COPYING.union(
    "t transpose expand copy floor_divide where masked_fill gelu mm addmm bmm".split()  # noqa: SIM905
)


class _Role(Enum):
    KEYS = auto()  # Some integers, in any order.
    COUNTS = auto()  # How many of those fall in each of some fixed, rising ranges.
    ENDS = auto()  # The running sum of such counts.
    PLACES = auto()  # 0, 1, 2 and so on.
    SOURCES = auto()  # For each place after a sort, where its entry came from.
    INVERSE = auto()  # For each entry, its place after a sort.


class _Fact(NamedTuple):
    """What a tensor is known to hold."""

    role: _Role | None
    of: Hashable = None  # Which keys, or which sort.


class _Sort(NamedTuple):
    sources: Value  # This tells it from another sort of the same keys, which may break ties apart.
    ends: _Fact | None  # What may cut its entries into groups.


@final
class Sorts:
    """Is shown the operations of a run in turn."""

    def __init__(self) -> None:
        self._orders: dict[int, _Sort] = {}  # By storage. Any other is in the batch's order.
        self._facts: dict[Hashable, _Fact] = {}
        self._writes = Counter[int]()

    def is_sorted(self, value: Value) -> bool:
        return value.storage in self._orders

    def follow(
        self, event: Event, inputs: list[Operand], axes_out: list[list[int]], taint: Taint
    ) -> list[Taint]:
        """The taint of each output. `taint` is what they would have if nothing were sorted."""
        if not event.is_aten:  # A library may name its operator as torch does another.
            event = event._replace(name="", settings={}, is_pointwise=False)
        fact, order = self._fact_about(event, inputs), None
        if event.name == "sort" and _has_rows_first(inputs[0]) and len(inputs[0].value.shape) == 1:
            return self._sort(event, inputs[0], taint)
        if any(self.is_sorted(each.value) for each in inputs):
            taint, order = self._result(event, inputs, axes_out, taint)
        self._writes.update(value.storage for value in event.written)
        for value in event.outputs:
            if order is not None:
                self._orders[value.storage] = order
            if fact is not None:
                self._facts[self._key(value)] = fact
        return [taint] * len(event.outputs)

    # ---- What tensors hold ----

    def _key(self, value: Value) -> Hashable:
        """A write ends all that is known of a storage's views."""
        return *value[:2], self._writes[value.storage]

    def _fact(self, value: Value) -> _Fact:
        role = None if value.dtype.is_floating_point else _Role.KEYS
        return self._facts.get(key := self._key(value), _Fact(role, key))

    def _fact_about(self, event: Event, inputs: list[Operand]) -> _Fact | None:
        """About an operation's result."""
        name, settings, facts = event.name, event.settings, [self._fact(x.value) for x in inputs]
        roles = [fact.role for fact in facts]
        if name == "arange" and (settings.get("start", 0), settings.get("step", 1)) == (0, 1):
            return _Fact(_Role.PLACES)
        if name in _COPYING:
            dtype = event.outputs[0].dtype
            is_exact = dtype == inputs[0].value.dtype or (name == "to_copy" and dtype.itemsize >= 4)
            return facts[0] if is_exact else None
        # With equal bounds, `histc` takes its ranges from the data. It leaves out keys below its
        # first, which would shift every group, but no expert has a negative number.
        is_count = name == "bincount" or (
            name == "histc" and settings["min"] == 0 < settings["max"]
        )
        if is_count and roles == [_Role.KEYS]:
            return _Fact(_Role.COUNTS, facts[0].of)
        if name == "cumsum" and roles == [_Role.COUNTS] and len(inputs[0].value.shape) == 1:
            return _Fact(_Role.ENDS, facts[0].of)
        if name in _PUTTING and roles[1:] == [_Role.SOURCES, _Role.PLACES]:
            adds = name.endswith("add") or settings.get("accumulate") or settings.get("reduce")
            is_whole = len({each.value.shape for each in inputs}) == 1
            return _Fact(_Role.INVERSE, facts[1].of) if is_whole and not adds else None
        return None

    def _sort(self, event: Event, keys: Operand, taint: Taint) -> list[Taint]:
        (values, sources), fact = event.outputs, self._fact(keys.value)
        is_rising = not event.settings["descending"]
        if fact.role is _Role.SOURCES and is_rising:
            self._facts[self._key(sources)] = _Fact(_Role.INVERSE, fact.of)
        if keys.taint.kind > Kind.ROWS or self.is_sorted(keys.value) or event.written:
            self._writes.update(value.storage for value in event.written)
            return [taint, taint]
        has_groups = fact.role is _Role.KEYS and is_rising
        sort = _Sort(sources, _Fact(_Role.ENDS, fact.of) if has_groups else None)
        self._orders |= {values.storage: sort, sources.storage: sort}
        self._facts[self._key(sources)] = _Fact(_Role.SOURCES, sort)
        if has_groups:
            self._facts[self._key(values)] = fact
        return [Taint(Kind.ROWS), Taint(Kind.POSITIONS, SORTS)]

    # ---- Operations on sorted entries ----

    def _result(
        self, event: Event, inputs: list[Operand], axes_out: list[list[int]], taint: Taint
    ) -> tuple[Taint, _Sort | None]:
        """Its taint, and the sort whose order it has."""
        name, first = event.name, inputs[0]
        if takes_only_the_shape(name) and not event.is_random:
            return taint, None
        if name in _PICKING and axes_out == [[0]]:
            found = self._pick(event, first, inputs[1:])
        elif name in _PUTTING:
            found = self._put(event, first, inputs[1:])
        elif name == "grouped_mm":
            found = self._multiply_groups(inputs)
        elif name not in _PICKING and taint.kind < Kind.MIXED:
            order = self._common_order(inputs)
            found = (taint, order) if order and _keeps_entries(event, first, axes_out) else None
        else:
            found = None
        return found or (taint if taint.kind is Kind.MIXED else Taint(Kind.MIXED, SORTS), None)

    def _common_order(self, inputs: list[Operand]) -> _Sort | None:
        """That of all those that have something of the rows, if none of them is mixed."""
        orders = {self._orders.get(each.value.storage) for each in inputs if each.taint.kind}
        is_mixed = any(each.taint.kind is Kind.MIXED for each in inputs)
        return orders.pop() if len(orders) == 1 and not is_mixed else None

    def _pick(
        self, event: Event, table: Operand, indices: list[Operand]
    ) -> tuple[Taint, _Sort | None] | None:
        if event.settings.get("dim") or any(x.value.dtype.itemsize == 1 for x in indices):
            return None  # A mask would leave entries out, and so move the others.
        if sort := self._orders.get(table.value.storage):
            is_undone = [self._fact(x.value) for x in indices] == [_Fact(_Role.INVERSE, sort)]
            return (table.taint, None) if is_undone and _has_rows_first(table) else None
        order, kinds = self._common_order(indices), [each.taint.kind for each in indices]
        if order is None or table.taint.kind is Kind.MIXED:
            return None
        # A table with rows is read at each entry's own position, and any other by its values.
        is_own = _has_rows_first(table) and kinds[0] is Kind.POSITIONS
        is_looked_up = not table.row_axes and Kind.POSITIONS not in kinds
        return (max(table.taint, Taint(Kind.ROWS)), order) if is_own or is_looked_up else None

    def _put(
        self, event: Event, target: Operand, others: list[Operand]
    ) -> tuple[Taint, None] | None:
        """Each entry goes back to the position that it came from."""
        index, source = others[0], others[-1]
        is_back = (
            (len(others) == 2 and not event.settings.get("dim"))
            and (_has_rows_first(target) and not self.is_sorted(target.value))
            and (index.taint.kind is Kind.POSITIONS and self._common_order(others))
            and (index.row_axes == source.row_axes == [0] and event.settings.get("alpha", 1) == 1)
        )
        return (max(target.taint, source.taint, Taint(Kind.ROWS)), None) if is_back else None

    def _multiply_groups(self, inputs: list[Operand]) -> tuple[Taint, _Sort] | None:
        """Each group of entries has a matrix of its own."""
        if len(inputs) != 3:
            return None
        entries, matrices, ends = inputs
        sort = self._orders.get(entries.value.storage)
        is_by_key = sort is not None and sort.ends == self._fact(ends.value)
        are_weights = len(matrices.value.shape) == 3 and not matrices.taint.kind
        is_grouped = is_by_key and are_weights and len(entries.value.shape) == 2
        return (entries.taint, sort) if sort and is_grouped and _has_rows_first(entries) else None


def _has_rows_first(operand: Operand) -> bool:
    return operand.row_axes == [0]


def _keeps_entries(event: Event, first: Operand, axes_out: list[list[int]]) -> bool:
    """Whether each result has the same entries, where `coupling.py` sees no work along them.

    Neighbours in a sort are of different rows, so they may not be reshaped into one entry. Nor can
    a replica make one process's draws for them, as it does not know their places there.
    """
    name, settings = event.name, event.settings
    if name in RESHAPING:
        (before,), (after,) = first.row_axes, axes_out[0]
        old, new = first.value.shape, event.outputs[0].shape
        return (prod(old[:before]), old[before]) == (prod(new[:after]), new[after])
    names_axes = settings.get("dim") is not None or "normalized_shape" in settings
    return (event.is_pointwise or name in _ENTRY_BY_ENTRY or names_axes) and not event.is_random
