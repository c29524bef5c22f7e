"""One call of an operator, and the steps that rules are made of."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shoal.base import compat
from shoal.base.compat_dispatch import Operator, Schema
from shoal.whole.communicator import Sizes
from shoal.whole.rules.operand import Split
from shoal.whole.rules.storage import Order, Storage, order_of

Rule = Callable[["Call"], Any]

# Given an argument's name and a tensor in it: the axis to cut, or None to pass it whole.
Cuts = Callable[[str, Tensor], int | None]


class Declined(Exception):
    """The rule does not cover this call, which is therefore done on whole tensors."""


def require(condition: object) -> None:
    if not condition:
        raise Declined


def rules_for(rule: Rule, names: str) -> dict[str, Rule]:
    """A table's entries for some operators of ATen. Each also covers the in-place form."""
    return {f"aten.{name}": rule for name in names.split()}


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


class Call:
    """The `lead` is the operand whose division the others follow.

    It is the one that is written, or else the largest, so that only smaller ones are gathered.
    """

    __slots__ = ("communicator", "given", "lead", "lead_name", "op", "schema", "sizes", "tensors")

    def __init__(self, op: Operator, schema: Schema, given: dict[str, Any]) -> None:
        self.op, self.schema, self.given = op, schema, given
        self.tensors: list[Tensor] = []
        largest = 0
        for name, value in given.items():
            for tensor in value if isinstance(value, (list, tuple)) else (value,):
                if isinstance(tensor, Tensor):
                    self.tensors.append(tensor)
                    if not isinstance(tensor, Split):
                        require(tensor.layout is torch.strided and not tensor.is_quantized)
                    elif tensor.numel() > largest:
                        self.lead, self.lead_name, largest = tensor, name, tensor.numel()
        require(largest)
        if schema.written:
            self.lead_name = schema.written[0]
            self.lead = given[self.lead_name]
            require(len(schema.written) == 1 and isinstance(self.lead, Split))
            require(self.lead.memory.whole is None)
            self.lead.memory.note_write(schema.name)
            self.lead.memory.lay_out()
        self.follow(self.lead)

    def follow(self, lead: Tensor | None) -> None:
        """Make another operand the lead."""
        if not isinstance(lead, Split) or sum(lead.sizes) < 2:  # A lone row could be broadcast.
            raise Declined
        self.lead, self.sizes, self.communicator = lead, lead.sizes, lead.communicator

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

    def part(self, tensor: Tensor, axis: int | None, sizes: Sizes = ()) -> Tensor:
        """This replica's part of an operand along `axis`, or all of it for None."""
        communicator, sizes = self.communicator, sizes or self.sizes
        if axis is not None:
            require(-tensor.ndim <= axis < tensor.ndim and tensor.shape[axis] == sum(sizes))
        if isinstance(tensor, Split):
            if (
                axis is not None
                and tensor.axis == axis % tensor.ndim
                and tensor.sizes == sizes
                and tensor.communicator.group is communicator.group
            ):
                return tensor.own_rows()
            tensor = tensor.for_reading(self.schema.name)
        elif axis is not None and compat.backward_id() != compat.NO_BACKWARD:
            communicator.targets.append(tensor)
        return tensor if axis is None else communicator.own(tensor, axis, sizes)

    def run(self, cuts: Cuts, /, *, keep_strides: bool = False, **changes: Any) -> Any:
        """Run the operator on this replica's parts, with some arguments replaced by `changes`.

        Many kernels refuse empty tensors. So a replica without rows runs it on one row of zeros,
        to learn the results' shapes and dtypes, and `split` and `total` drop that row.
        `keep_strides` is for kernels that count on their caller's `contiguous()`.
        """
        has_rows = self.has_rows

        def local(name: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            axis = cuts(name, value)
            if keep_strides and isinstance(value, Split):
                value.memory.lay_out()
            part = self.part(value, axis)
            if keep_strides and value.is_contiguous():
                part = part.contiguous()
            if has_rows or axis is None:
                return part
            return part.new_zeros(self.own_shape(value.shape, axis))

        parts = {
            name: map_argument(partial(local, name), value)
            for name, value in self.given.items()
            if name not in changes
        }
        return self.op(**parts, **changes)

    def run_even_if_empty(self, cuts: Cuts) -> Any:
        """`run`, for an operator that takes empty tensors and might refuse zeros, as `%` does."""
        parts = {
            name: self.part(value, cuts(name, value))
            for name, value in self.given.items()
            if isinstance(value, Tensor)
        }
        return self.op(**self.given | parts)

    def split(self, result: Any, axis: int, order: Order = None) -> Any:
        """The split form of what `run` gave: a tensor, or several that have the same `axis`."""
        if self.schema.written:
            return self.lead
        if not isinstance(result, Tensor):
            return result and type(result)(self.split(each, axis, order) for each in result)
        axis %= result.ndim
        part = result if self.has_rows else result.narrow(axis, 0, 0)
        order = order if order and len(order) == result.ndim else None
        storage = Storage(part, axis, self.sizes, self.communicator, order)
        return self.lead.of_storage(storage, self.lead.selected_from)

    def total(self, part: Tensor | None) -> Any:
        """The plain sum over replicas of a fresh tensor that `run` gave."""
        if part is None:
            return None
        if not self.has_rows:
            part.zero_()
        # Strides can depend on a replica's share, and a plain tensor's must not.
        part = part.contiguous()
        return self.communicator.all_reduce(part, "sum", self.schema.name)

    def kept_order(self) -> Order:
        """The result's order in memory, for an operator that follows its inputs' order."""
        wanted = self.given.get("memory_format")
        if wanted not in (None, torch.preserve_format):
            return order_of(torch.empty(self.lead.shape, device="meta", memory_format=wanted))
        if all(tensor.is_contiguous() for tensor in self.tensors):
            return None
        return order_of(max(self.tensors, key=lambda t: (t.ndim, t.numel(), 0 not in t.stride())))
