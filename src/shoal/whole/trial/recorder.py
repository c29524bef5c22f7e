"""Recording every operation of a run, with chance taken out and no write to what is real."""

import math
import traceback
from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from shoal import compat
from shoal.base.nests import tensors_in
from shoal.state.streams import Streams
from shoal.whole.split.tensor import SplitTensor
from shoal.whole.trial.refusals import NotRowWise, refuse

RESHAPING = frozenset(["view", "unsafe_view", "reshape_alias"])  # As events name them.

_DROPOUT_ARGUMENTS = ("dropout_p", "dropout")  # Of fused attention and recurrent kernels.
_IN_PLACE = "changes its input in place"
_NARROW_WIDTH = 32
_WORTH_NARROWING = 1 << 17  # Elements of a weight matrix.


class Value(NamedTuple):
    """What is kept of a tensor. Holding the tensor itself would hold all of a forward's memory."""

    storage: int
    view: tuple[Any, ...]  # With the storage, this identifies it.
    shape: tuple[int, ...]
    dtype: torch.dtype
    argument: str = ""  # Of an input, the name of the argument that it is, or is in.


class Event(NamedTuple):
    """One operation, or one of the things below that happen to a tensor outside any."""

    name: str
    inputs: list[Value]
    outputs: list[Value]
    settings: dict[str, Any] = {}  # noqa: RUF012 - The other arguments.
    written: Sequence[Value] = ()
    is_random: bool = False
    is_aten: bool = True
    is_pointwise: bool = False


class Mark(StrEnum):
    """The names of events that are no computation."""

    INPUT, OUTPUT, KEPT, SLICED = "input", "output", "kept", "sliced"
    KERNEL = "from a kernel"
    TO_PYTHON, ITEM = "to Python", "local_scalar_dense"


class Recorder(compat.tracing.TorchDispatchMode):
    """Watches one run of a module on `rows`.

    `is_private(storage)` says whether one of the module's tensors is the trial's own copy, and is
    None for memory that is not the module's. `call(op, args, kwargs)` runs an operator.
    """

    def __init__(
        self,
        rows: Sequence[Tensor],
        others: Sequence[Tensor],
        is_private: Callable[[int], bool | None],
        call: Callable[[Any, Any, dict[str, Any]], Any],
    ) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.kernel_results: list[Tensor] = []  # What code has written that no operator shows.
        self.written: set[int] = set()  # The module's storages that operators have changed.
        self.writable: dict[int, int] = {}  # By storage, the positions of inputs that may change.
        self.changed: set[int] = set()  # Those of them that have.
        self.has_fused_draws = False  # Such as attention's dropout on a GPU.
        self.draws_in_checkpoint = False
        self.has_dynamic_shapes = False
        self.elements = 0  # Computed in all, which is a measure of the run's cost.
        self.is_checking = False  # Inside one of torch's own checks of a range, which only raise.
        self._is_private = is_private
        self._call = call
        self._alive: dict[int, Any] = {}  # So that no address is used twice.
        self._unseen: set[int] = set()  # Whose values, if anything reads them, a kernel wrote.
        self._made: set[int] = set()
        self._constants: set[int] = set()  # Made of nothing that was there before the run.
        self._inputs = {self._value(tensor).storage for tensor in [*rows, *others]}
        self._from_rows = {self._value(tensor).storage for tensor in rows}
        self._streams = Streams.of_torch(tensor.device for tensor in rows)
        self._unseen.clear()
        self._made.clear()
        self.events.append(Event(Mark.INPUT, [], [self._value(tensor) for tensor in rows]))

    def is_from_rows(self, tensor: Tensor) -> bool:
        return self._value(tensor).storage in self._from_rows

    def is_made(self, tensor: Tensor) -> bool:
        return self._value(tensor).storage in self._made

    def on_read(self, tensor: Tensor) -> None:
        """Python code has the value. What it does with rows' values, `coupling.py` judges."""
        storage = self._use(tensor).storage
        if storage not in self._constants and storage not in self._from_rows:
            raise refuse("reads a tensor's value in Python, as a switch might")

    def on_address(self, tensor: Tensor) -> None:
        """Python code has its address, to give to a kernel."""
        if self.is_made(tensor):
            self._unseen.add(self._value(tensor).storage)

    def note(self, kind: str, tensor: Tensor, **settings: Any) -> None:
        value = self._value(tensor) if kind == Mark.SLICED else self._use(tensor)
        self.events.append(Event(kind, [value], [], settings))

    def _value(self, tensor: Tensor) -> Value:
        if isinstance(tensor, SplitTensor):
            raise refuse("uses a split tensor that is not an argument")
        if tensor.layout is not torch.strided or tensor.is_nested:
            self._alive[id(tensor)] = tensor
            return Value(id(tensor), (), () if tensor.is_nested else (*tensor.shape,), tensor.dtype)
        storage, shape = compat.storage_id(tensor), (*tensor.shape,)
        if storage not in self._alive:
            self._alive[storage] = StorageWeakRef(tensor.untyped_storage())
            if self._is_private(storage) is None:  # Unless an operator has just made it.
                self._unseen.add(storage)
        view = tensor.storage_offset(), shape, tensor.stride()
        return Value(storage, view, shape, tensor.dtype)

    def _use(self, tensor: Tensor) -> Value:
        """Its values are about to be read."""
        value = self._value(tensor)
        if value.storage in self._unseen and tensor.numel():
            self._unseen.remove(value.storage)
            self._from_rows.add(value.storage)
            self._constants.discard(value.storage)
            with compat.tracing.without_modes():
                self.kernel_results.append(tensor.detach().clone())
            self.events.append(Event(Mark.KERNEL, [], [value], written=[value]))
        return value

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(op, "overloadpacket") or "c10d" in op.namespace:
            raise NotRowWise(f"uses {op.name()}", on_any_axis=True, gathers=True)
        kwargs = kwargs or {}
        name, arguments = _schema(op)
        if self.is_checking and name == Mark.ITEM:
            return op(*args, **kwargs)
        given = {key: default for key, _, default in arguments}
        given |= dict(zip(given, args, strict=False)) | kwargs
        tensors = {key: tensors_in(value) for key, value in given.items()}
        if "dropout_state" in tensors:  # cuDNN's, from earlier calls. A rate of 0 ignores it.
            tensors["dropout_state"] = []
        written = [t for key, is_written, _ in arguments if is_written for t in tensors[key]]
        reads_values = not (op.is_view or takes_only_the_shape(name))
        inputs = [
            (self._use if reads_values and not is_written else self._value)(t)._replace(
                argument=key
            )
            for key, is_written, _ in arguments
            for t in tensors[key]
        ]
        has_rows = any(value.storage in self._from_rows for value in inputs)
        for tensor in written:
            self._before_writing(tensor, has_rows)
        if given.get("scale_grad_by_freq"):
            raise refuse("scales gradients by counts over the batch")

        result, is_random = self._run(op, name, given, args, kwargs)
        outputs = self._on_results(op, name, inputs, tensors_in(result), has_rows)
        changed = [self._value(tensor) for tensor in written]
        settings = {key: value for key, value in given.items() if not tensors[key]}
        if name == "lift_fresh" and not result.ndim:  # As `torch.tensor(-1e9)` gives.
            settings["item"] = result.item()
        is_aten = op.namespace == "aten"
        traits = is_random, is_aten, torch.Tag.pointwise in op.tags
        self.events.append(Event(name, inputs, outputs, settings, changed, *traits))
        for value in changed:
            (self._unseen.discard if is_aten else self._unseen.add)(value.storage)
            if value.storage in self.writable:
                if value[:2] not in [each[:2] for each in inputs]:  # As by `t_` or `resize_`.
                    raise refuse(_IN_PLACE)
                self.events.append(Event(Mark.OUTPUT, [value], []))
            elif value.storage not in self._made:
                self.events.append(Event(Mark.KEPT, [value], []))
        return result

    def _before_writing(self, tensor: Tensor, has_rows: bool) -> None:
        storage = self._value(tensor).storage
        if storage in self.writable and (storage in self._from_rows or not has_rows):
            self.changed.add(self.writable[storage])
        elif storage in self._inputs:
            raise refuse(_IN_PLACE)
        elif storage not in self._made:
            if has_rows:
                raise refuse("writes what it learns from the rows into a parameter or buffer")
            if not self._is_private(storage):
                raise refuse("changes a parameter, or a large buffer")
            self.written.add(storage)

    def _run(
        self, op: Any, name: str, given: dict[str, Any], args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, bool]:
        """The operation's result, with constants for any draws; and whether it would draw."""
        rate = next((key for key in _DROPOUT_ARGUMENTS if key in given), None)
        if rate is None and torch.Tag.nondeterministic_seeded not in op.tags:
            if name in ("mm", "addmm") and not self.is_from_rows(args[-1]):
                args = _narrowed(args)
            return self._call(op, args, kwargs), False

        if not compat.tracing.is_default_generator(given.get("generator")):
            raise refuse("draws from a generator of its own")
        calm = given if rate is None else given | {rate: 0.0}
        is_fused = rate is not None
        if name == "native_dropout":  # At a rate of 0 its kernel still drops an element at times.
            rate, calm, is_fused = "p", given | {"train": False}, not args[0].is_cpu
        if op.overloadpacket.__name__ == "bernoulli_":  # Masks are much of a forward's time.
            result = given["self"]
        else:
            with self._streams.set_aside():
                result = self._call(op, [*calm.values()][: len(args)], {k: calm[k] for k in kwargs})
        for tensor in tensors_in(result) if rate is None else ():
            middle = 0.5 if tensor.is_floating_point() else given.get("low") or 0
            tensor.fill_(1 if "bernoulli" in name else middle)
        draws = rate is None or (bool(given[rate]) and given.get("train") is not False)
        self.has_fused_draws |= draws and is_fused
        self.draws_in_checkpoint |= draws and is_called_through("torch.utils.checkpoint")
        # cuDNN's recurrent layers take a seed in this way.
        is_seed = op is torch.ops.aten.random_.default and "generator" in kwargs
        return result, draws and not is_seed

    def _on_results(
        self, op: Any, name: str, inputs: list[Value], results: list[Tensor], has_rows: bool
    ) -> list[Value]:
        old = {value.storage for value in inputs if name != "lift_fresh"}
        outputs = [self._value(tensor) for tensor in results]
        fresh = {v.storage for v in outputs if self._is_private(v.storage) is None} - old
        self._made |= fresh
        if op.namespace == "aten" and "empty" not in name:
            self._unseen -= fresh
        self.elements += sum(math.prod(v.shape) for v in outputs if v.storage in fresh)
        self.has_dynamic_shapes |= name in ("nonzero", "masked_select", "repeat_interleave") or (
            name == "index" and any(value.dtype is torch.bool for value in inputs[1:])
        )
        # An operator may hand a weight back untouched, as cuDNN's recurrent ones do.
        storages = {value.storage for value in outputs}
        affected = (storages & self._made) | (storages & self.written)
        if has_rows and not takes_only_the_shape(name):
            self._from_rows |= affected
        if takes_only_the_shape(name) or old <= self._constants:
            self._constants |= affected - self.written
        else:
            self._constants -= affected
        return outputs


def takes_only_the_shape(name: str) -> bool:
    return name.startswith("new_") or name.endswith("_like")


@cache
def _schema(op: Any) -> tuple[str, list[tuple[str, bool, Any]]]:
    return op.overloadpacket.__name__.strip("_"), compat.tracing.arguments_of(op)


def is_called_through(package: str) -> bool:
    """Whether that module's code lies between the trial and this call."""
    names = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return package in takewhile("shoal.whole.trial.runs".__ne__, names)


def _narrowed(args: Sequence[Any]) -> Sequence[Any]:
    """A product with a large weight, over only a few features: it treats rows in the same way."""
    *bias, left, right = args
    if right.layout is not torch.strided or left.layout is not torch.strided:
        return args
    if right.numel() < _WORTH_NARROWING or len(right) <= _NARROW_WIDTH:
        return args
    return [*bias, left[:, :_NARROW_WIDTH], right[:_NARROW_WIDTH]]
