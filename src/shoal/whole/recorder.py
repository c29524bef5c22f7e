"""Recording every operation of a trial run, with chance taken out and every write undone."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from shoal.base import compat, compat_tracing
from shoal.base.nests import tensors_in
from shoal.whole.plan import NotRowWise
from shoal.whole.snapshot import put_back
from shoal.whole.split import SplitTensor

_DROPOUT_ARGUMENTS = ("dropout_p", "dropout")  # Of fused attention and recurrent kernels.
_NARROW_WIDTH = 32
_WORTH_NARROWING = 1 << 17  # Elements of a weight matrix.

_TO_PYTHON = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
_READING = {
    *(Tensor.item, Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__),
    *(Tensor.equal, torch.equal, torch.allclose, *_TO_PYTHON),
}
_LAYERS = tuple(torch.nn.__path__)
_HOOKING = {Tensor.register_hook, Tensor.retain_grad}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class Value(NamedTuple):
    """What is kept of a tensor. Holding the tensor itself would hold all of a forward's memory."""

    storage: int
    view: tuple[Any, ...]  # With the storage, this identifies it.
    shape: tuple[int, ...]
    dtype: torch.dtype


class Event(NamedTuple):
    """One operation, or one of the things below that take a tensor out of the forward."""

    name: str
    inputs: list[tuple[str, Value]]  # With the name of the argument that each is, or is in.
    outputs: list[Value]
    settings: dict[str, Any] = {}  # noqa: RUF012 - The other arguments.
    written: Sequence[Value] = ()
    is_random: bool = False
    is_pointwise: bool = False


ITEM = "local_scalar_dense"
INPUT, OUTPUT, KEPT, TO_PYTHON, SLICED = "input", "output", "kept", "to Python", "sliced"


class Recorder:
    """Watches one run of a module on `rows`."""

    def __init__(self, rows: Sequence[Tensor], others: Sequence[Tensor]) -> None:
        self.events: list[Event] = []
        self.has_dynamic_shapes = False
        self.elements = 0  # Computed in all, which is a measure of the run's cost.
        self.is_checking = False  # Inside one of torch's own checks of a range, which only raise.
        self._alive: dict[int, Any] = {}  # So that no address is used twice.
        self._undo: list[tuple[Tensor, Tensor]] = []
        self._replaced: list[tuple[Tensor, Tensor]] = []
        self._inputs = {self.value(tensor).storage for tensor in [*rows, *others]}
        self._from_rows = {self.value(tensor).storage for tensor in rows}
        self._made: set[int] = set()
        self._constants: set[int] = set()  # Made of nothing that was there before the run.
        self.events.append(Event(INPUT, [], [self.value(tensor) for tensor in rows]))

    @contextmanager
    def watching(self) -> Iterator[None]:
        with _Methods(self), _Operations(self):
            yield

    def undo_writes(self) -> None:
        for tensor, old in reversed(self._undo):
            put_back(tensor, old)
        for tensor, old in reversed(self._replaced):
            tensor.data = old

    def value(self, tensor: Tensor) -> Value:
        if isinstance(tensor, SplitTensor):
            raise NotRowWise("uses a split tensor that is not an argument", on_any_axis=True)
        if tensor.layout is not torch.strided or tensor.is_nested:
            self._alive[id(tensor)] = tensor
            return Value(id(tensor), (), () if tensor.is_nested else (*tensor.shape,), tensor.dtype)
        storage, shape = compat.storage_id(tensor), (*tensor.shape,)
        if storage not in self._alive:
            self._alive[storage] = StorageWeakRef(tensor.untyped_storage())
        return Value(
            storage, (tensor.storage_offset(), shape, tensor.stride()), shape, tensor.dtype
        )

    def is_from_rows(self, tensor: Tensor) -> bool:
        return self.value(tensor).storage in self._from_rows

    def survivors(self) -> list[StorageWeakRef]:
        """The memory, of all that this run computed from its rows, that something still holds."""
        found = [self._alive[storage] for storage in self._from_rows]
        return [each for each in found if isinstance(each, StorageWeakRef) and not each.expired()]

    def on_read(self, tensor: Tensor) -> None:
        """Python code has the value. What it does with rows' values, `coupling.py` judges."""
        storage = self.value(tensor).storage
        if storage not in self._constants and storage not in self._from_rows:
            raise NotRowWise(
                "reads a tensor's value in Python, as a switch might", on_any_axis=True
            )

    def note(self, kind: str, tensor: Tensor, **settings: Any) -> None:
        self.events.append(Event(kind, [("self", self.value(tensor))], [], settings))

    def replace_data(self, tensor: Tensor, new: Tensor) -> None:
        if self.value(tensor).storage not in self._made:
            if self.is_from_rows(new):
                raise NotRowWise("sets `.data` from its rows", on_any_axis=True, needs_plain=True)
            self._replaced.append((tensor, tensor.data))
            self.note(KEPT, new)

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, arguments = _schema(op)
        if self.is_checking and name == ITEM:
            return op(*args, **kwargs)
        given = {key: default for key, _, default in arguments}
        given |= dict(zip(given, args, strict=False)) | kwargs
        tensors = {key: tensors_in(value) for key, value in given.items()}
        inputs = [(key, self.value(t)) for key, held in tensors.items() for t in held]
        has_rows = any(value.storage in self._from_rows for _, value in inputs)
        written = [t for key, is_written, _ in arguments if is_written for t in tensors[key]]
        for tensor in written:
            self._before_writing(tensor, has_rows)

        if given.get("scale_grad_by_freq"):
            raise NotRowWise("scales gradients by counts over the batch", on_any_axis=True)
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if is_random:
            result, is_random = _without_chance(op, name, given, len(args), kwargs)
        elif name in ("mm", "addmm") and not self.is_from_rows(args[-1]):
            result = op(*_narrowed(args), **kwargs)
        else:
            result = op(*args, **kwargs)

        outputs = [self.value(tensor) for tensor in tensors_in(result)]
        fresh = {value.storage for value in outputs} - {value.storage for _, value in inputs}
        self._made |= {value.storage for value in outputs} if name == "lift_fresh" else fresh
        self.elements += sum(math.prod(v.shape) for v in outputs if v.storage in fresh)
        self.has_dynamic_shapes |= name in ("nonzero", "masked_select", "repeat_interleave") or (
            name == "index" and any(value.dtype is torch.bool for _, value in inputs[1:])
        )
        if has_rows and not takes_only_the_shape(name):
            self._from_rows.update(value.storage for value in outputs)
        is_constant = name == "lift_fresh" or takes_only_the_shape(name)
        if is_constant or all(value.storage in self._constants for _, value in inputs):
            self._constants.update(value.storage for value in outputs)
        else:
            self._constants.difference_update(value.storage for value in outputs)
        settings = {key: value for key, value in given.items() if not tensors[key]}
        is_pointwise = torch.Tag.pointwise in op.tags
        changed = [self.value(tensor) for tensor in written]
        self.events.append(Event(name, inputs, outputs, settings, changed, is_random, is_pointwise))
        for value in changed:
            if value.storage not in self._made:
                self.events.append(Event(KEPT, [("self", value)], []))
        return result

    def _before_writing(self, tensor: Tensor, has_rows: bool) -> None:
        storage = self.value(tensor).storage
        if storage in self._inputs:
            raise NotRowWise("changes its input in place", on_any_axis=True)
        if storage not in self._made:
            if has_rows:
                raise NotRowWise(
                    "writes what it learns from the rows into a parameter or buffer",
                    on_any_axis=True,
                )
            self._undo.append((tensor, tensor.detach().clone()))


def takes_only_the_shape(name: str) -> bool:
    return name.startswith("new_") or name.endswith("_like")


@cache
def _schema(op: Any) -> tuple[str, list[tuple[str, bool, Any]]]:
    return op.overloadpacket.__name__.strip("_"), compat_tracing.arguments_of(op)


def _without_chance(
    op: Any, name: str, given: dict[str, Any], positional: int, kwargs: dict[str, Any]
) -> tuple[Any, bool]:
    """A random operation's result with constants for its draws, and whether it had any."""
    if given.get("generator") is not None:
        raise NotRowWise("draws from a generator of its own", on_any_axis=True)
    rate = next((key for key in _DROPOUT_ARGUMENTS if key in given), None)
    rate = "p" if name == "native_dropout" else rate
    calm = given if rate is None else given | {rate: 0.0}
    keys = list(given)
    keywords = {key: calm[key] for key in keys[positional:] if key in kwargs}
    result = op(*[calm[key] for key in keys[:positional]], **keywords)
    if rate is not None:
        return result, bool(given[rate]) and given.get("train") is not False
    for tensor in tensors_in(result):
        tensor.fill_(
            1
            if "bernoulli" in name
            else 0.5
            if tensor.is_floating_point()
            else given.get("low") or 0
        )
    return result, True


def _narrowed(args: Sequence[Any]) -> Sequence[Any]:
    """A product with a large weight, over only a few features: it treats rows in the same way."""
    *bias, left, right = args
    if right.layout is not torch.strided or left.layout is not torch.strided:
        return args
    if right.numel() < _WORTH_NARROWING or len(right) <= _NARROW_WIDTH:
        return args
    return [*bias, left[:, :_NARROW_WIDTH], right[:_NARROW_WIDTH]]


class _Operations(compat_tracing.TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(op, "overloadpacket"):
            raise NotRowWise(f"uses {op.name()}", on_any_axis=True, needs_plain=True)
        return self._recorder.run(op, args, kwargs or {})


class _Methods(TorchFunctionMode):
    """Sees what never reaches the dispatcher."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Torch's own layers read only what cannot make them mix rows, such as a causal mask.
        if func in _READING and not sys._getframe(1).f_code.co_filename.startswith(_LAYERS):
            for tensor in tensors_in(args):
                self._recorder.on_read(tensor)
        if func in _TO_PYTHON:
            self._recorder.note(TO_PYTHON, args[0])
        elif func in _HOOKING:
            raise NotRowWise("hooks a tensor's gradient", on_any_axis=True)
        elif func is F.one_hot and (*args[1:], (kwargs or {}).get("num_classes", -1))[0] != -1:
            self._recorder.is_checking = True
            try:
                return func(*args, **kwargs or {})
            finally:
                self._recorder.is_checking = False
        elif func == _SET_DATA:
            self._recorder.replace_data(*args)
        elif func in (Tensor.__getitem__, Tensor.__setitem__):
            # On a few rows `x[:16]` is all of `x`, and torch skips the operation.
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            for axis, part in enumerate(index):
                if not isinstance(part, (slice, int)):
                    break
                if isinstance(part, slice) and isinstance(part.stop, int):
                    self._recorder.note(SLICED, args[0], dim=axis, stop=part.stop)
        return func(*args, **kwargs or {})
