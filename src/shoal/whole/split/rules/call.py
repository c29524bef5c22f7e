"""One call of an operator, and the steps that rules are made of."""

from collections.abc import Callable, Iterable, Mapping
from itertools import repeat
from typing import Any, final

import torch
from torch import Tensor

from shoal.compat.dispatch import Operator, Schema
from shoal.whole.split import folds
from shoal.whole.split.communicator import Communicator, Sizes
from shoal.whole.split.operand import Split
from shoal.whole.split.storage import Order, order_of

# It gives the result, or a `Local` if its choice holds for every call with such operands.
Rule = Callable[["OpCall"], Any]

# Given an argument's name and a tensor in it: the axis to cut, or None to pass it whole.
Cuts = Callable[[str, Tensor], int | None]

RULES: dict[str, Rule] = {}

_LISTS = (list, tuple)


class Declined(Exception):
    """The rule does not cover this call, which is therefore done on whole tensors."""


def require(condition: object) -> None:
    if not condition:
        raise Declined


def rule_for(names: str, backward: bool = False) -> Callable[[Rule], Rule]:
    """Use a rule for these operators, their in-place forms, and perhaps their `backward`.

    They are ATen's, unless their names say otherwise.
    """
    operators = [name if "." in name else f"aten.{name}" for name in names.split()]

    def add(rule: Rule) -> Rule:
        for suffix in ("", "_backward") if backward else ("",):
            RULES.update({name + suffix: rule for name in operators})
        return rule

    return add


def by_name(axes: Mapping[str, int | None]) -> Cuts:
    return lambda name, tensor: axes.get(name)


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def map_argument(fn: Callable[[Any], Any], value: Any) -> Any:
    """Apply `fn` to an operator's argument, or to each of its items.

    A local function that called itself for this would be a reference cycle, and would keep the
    operands until the garbage collector next ran.
    """
    return [*map(fn, value)] if isinstance(value, (list, tuple)) else fn(value)


class OpCall:
    """The `lead` is the operand whose division the others follow.

    It is the one that is written, or else the largest, so that only smaller ones are gathered.
    """

    def __init__(self, op: Operator, schema: Schema, given: dict[str, Any]) -> None:
        if "running_mean" in schema.written and (
            given["running_mean"] is None or not given.get("training", given.get("train", True))
        ):
            schema = schema._replace(written=())  # BatchNorm has no statistics to update.
        self.op, self.schema, self.given = op, schema, given
        self.tensors: list[Tensor] = []
        largest = 0
        for name, value in given.items():
            for index, tensor in enumerate(value) if isinstance(value, _LISTS) else [(None, value)]:
                if isinstance(tensor, Tensor):
                    self.tensors.append(tensor)
                    if not isinstance(tensor, Split):
                        require(tensor.layout is torch.strided and not tensor.is_quantized)
                    elif tensor.numel() > largest:
                        self.lead, largest = tensor, tensor.numel()
                        self.lead_name, self.lead_index = name, index
        require(largest)
        if schema.written:
            self.lead_name, self.lead_index = schema.written[0], None
            self.lead = given[self.lead_name]
            require(len(schema.written) == 1 and isinstance(self.lead, Split))
            require(self.lead.split_memory.whole is None)
            _begin_write(self.lead, schema)
        self.follow(self.lead)

    def follow(self, lead: Tensor | None) -> None:
        """Make another operand the lead."""
        if not isinstance(lead, Split) or sum(lead.split_sizes) < 2:  # One could be broadcast.
            raise Declined
        self.lead, self.sizes, self.communicator = lead, lead.split_sizes, lead.communicator

    def __getitem__(self, name: str) -> Any:
        return self.given[name] if name in self.given else self.schema.defaults.get(name)

    @property
    def has_rows(self) -> bool:
        return self.sizes[self.communicator.rank] > 0

    @property
    def own_length(self) -> int:
        """The length of the parts that `run` passes to the operator."""
        return max(self.sizes[self.communicator.rank], 1)

    def own_shape(self, shape: Iterable[int], axis: int) -> list[int]:
        """A whole shape that is given as an argument, as it must be for `run`."""
        own = [*shape]
        require(own[axis] == sum(self.sizes))
        own[axis] = self.own_length
        return own

    def cut(self, tensor: Tensor, axis: int | None, sizes: Sizes = ()) -> int | None:
        """`axis`, counted from the first, if the operand can be cut there."""
        if axis is None:
            return None
        length = sum(sizes or self.sizes)
        require(-tensor.ndim <= axis < tensor.ndim and tensor.shape[axis] == length)
        return axis % tensor.ndim

    def part(self, tensor: Tensor, axis: int | None, sizes: Sizes = ()) -> Tensor:
        """This replica's run of an operand along `axis`, or all of it for None."""
        require(self.lead.geometry.folds == 1)  # Whoever asks may go by where that run starts.
        axis = self.cut(tensor, axis, sizes)
        self.communicator.note_operands([tensor], self.schema.name)
        return _part(tensor, axis, sizes or self.sizes, 1, self.communicator, self.schema.name)

    def run(self, cuts: Cuts, /, **options: Any) -> Any:
        """The operator's own result on this replica's parts. `Local` has the options."""
        return Local(self, cuts, None, **options).run([*self.given.values()], self.lead)

    def split(self, result: Any, axis: int, order: Order = None) -> Any:
        """The split form of what `run` gave: a tensor, or several that have the same `axis`."""
        return self.lead if self.schema.written else _split_like(self.lead, result, axis, order)

    def total(self, part: Tensor | None) -> Any:
        """The plain sum over replicas of a fresh tensor that `run` gave."""
        return None if part is None else _total(self.lead, part, self.schema.name)

    def kept_order(self) -> Order:
        """The result's order in memory, for an operator that follows its inputs' order."""
        wanted = self.given.get("memory_format")
        if wanted not in (None, torch.preserve_format):
            return order_of(torch.empty(self.lead.shape, device="meta", memory_format=wanted))
        if all(tensor.is_contiguous() for tensor in self.tensors):
            return None
        return order_of(max(self.tensors, key=lambda t: (t.ndim, t.numel(), 0 not in t.stride())))


@final
class Local:
    """A recipe: run an operator on this replica's parts, with `changes` to some arguments.

    Its results are split along `axis`, and have that `order` in memory. Without an axis, its one
    result is summed over replicas.

    Many kernels refuse empty tensors. So a replica without rows runs it on one row of zeros, to
    learn the results' shapes and dtypes, and that row is then dropped. `takes_empty` is for an
    operator that needs no such row and might refuse zeros, as `%` does. `keep_strides` is for
    kernels that count on their caller's `contiguous()`.
    """

    def __init__(
        self,
        call: OpCall,
        cuts: Cuts,
        axis: int | None,
        order: Order = None,
        /,
        *,
        keep_strides: bool = False,
        takes_empty: bool = False,
        **changes: Any,
    ) -> None:
        self._schema, self._changes, self._axis, self._order = call.schema, changes, axis, order
        self._keeps_strides, self._adds_row = keep_strides, not (call.has_rows or takes_empty)
        self._unread = int(call.given.get("beta") == 0)  # Then `addmm` may be given `torch.empty`.
        names = (*call.given,)
        self._lead = names.index(call.lead_name), call.lead_index
        is_positional = not changes and names == call.schema.positional[: len(names)]
        self._names = None if is_positional else names  # Passing by name is slower.
        self._axes: list[tuple[int, Any]] = []  # By position: an axis, or a list of them.
        for position, (name, value) in enumerate(call.given.items()):
            if name not in changes and (tensors := tensors_among([value])):
                axes = [call.cut(each, cuts(name, each)) for each in tensors]
                self._axes.append((position, axes if isinstance(value, _LISTS) else axes[0]))

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = [*args, *kwargs.values()]
        position, index = self._lead
        lead = values[position] if index is None else values[position][index]
        if self._axis is None:
            lead.keep_gradient_split()
            return _total(lead, self.run(values, lead), self._schema.name)
        if not self._schema.written:
            return _split_like(lead, self.run(values, lead), self._axis, self._order)
        _begin_write(lead, self._schema)
        self.run(values, lead)
        return lead

    def run(self, values: list[Any], lead: Split) -> Any:
        """The operator's own result."""
        communicator = lead.communicator
        where = lead.split_sizes, lead.geometry.folds, communicator, (name := self._schema.name)
        communicator.note_operands(values[self._unread :], name)
        part = self._fitted_part if self._keeps_strides or self._adds_row else _part
        for position, axis in self._axes:
            if isinstance(axis, list):
                communicator.note_operands(values[position], name)
                values[position] = [*map(part, values[position], axis, *map(repeat, where))]
            else:
                values[position] = part(values[position], axis, *where)
        if self._names is None:
            return self._schema.run(*values)
        return self._schema.run(**dict(zip(self._names, values, strict=True)) | self._changes)

    def _fitted_part(self, tensor: Tensor, axis: int | None, *where: Any) -> Tensor:
        if self._keeps_strides and isinstance(tensor, Split):
            tensor.split_memory.lay_out()
        part = _part(tensor, axis, *where)
        if self._adds_row and axis is not None:
            return part.new_zeros(*part.shape[:axis], 1, *part.shape[axis + 1 :])
        return part.contiguous() if self._keeps_strides and tensor.is_contiguous() else part


def _begin_write(tensor: Split, schema: Schema) -> None:
    tensor.split_memory.note_write(schema.name)
    tensor.split_memory.lay_out()


def _part(
    tensor: Tensor,
    axis: int | None,
    sizes: Sizes,
    fold_count: int,
    communicator: Communicator,
    reason: str,
) -> Tensor:
    if isinstance(tensor, Split):
        has = tensor.geometry
        is_in_place = has.axis == axis and has.sizes == sizes and has.folds == fold_count
        if is_in_place and tensor.communicator.group is communicator.group:
            return tensor.held_rows()
        tensor = tensor.for_reading(reason)
    return tensor if axis is None else folds.held(tensor, axis, sizes, fold_count, communicator)


def _split_like(lead: Split, result: Any, axis: int, order: Order) -> Any:
    if not isinstance(result, Tensor):
        return result and type(result)(_split_like(lead, each, axis, order) for each in result)
    sizes, communicator, ndim = lead.split_sizes, lead.communicator, result.ndim
    part = result if sizes[communicator.rank] else result.narrow(axis, 0, 0)
    order = order if order and len(order) == ndim else None
    where = axis % ndim, sizes, communicator, order
    return lead.of_part(part, *where, lead.selected_from, lead.geometry.folds)


def _total(lead: Split, part: Tensor, reason: str) -> Tensor:
    if not lead.split_sizes[lead.communicator.rank]:
        part.zero_()
    # Strides can depend on a replica's share, and a plain tensor's must not.
    return lead.communicator.total(part.contiguous(), reason)
