"""Variables: tensors that have a component on each replica, and rules for writing them."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from typing import Any, cast, final

import torch
from torch import Tensor

from shoal import compat
from shoal.base.errors import MismatchError, contrast
from shoal.groups.calls import named
from shoal.groups.messages import all_gather_json, broadcast_value
from shoal.groups.reductions import reduce_many
from shoal.replicas.context import WorkerContext, scoped, state, worker_in_scope
from shoal.replicas.distributed import Mirrored, PerReplica, terms_of
from shoal.replicas.tensor_like import Component, TensorLike, fitted, resolved


class Aggregation(StrEnum):
    """How the replicas' writes (mirrored) or components (sync-on-read) become one value."""

    NONE = "none"
    SUM = "sum"
    MEAN = "mean"
    ONLY_FIRST_REPLICA = "only_first_replica"


class Synchronization(StrEnum):
    """When components are combined: at each write, which is what AUTO means, or when read."""

    AUTO = "auto"
    NONE = "none"
    ON_WRITE = "on_write"
    ON_READ = "on_read"


class Variable(TensorLike):
    """A tensor that replicas share, usable wherever torch takes one.

    In a strategy's scope, or inside `run`, this makes a `MirroredVariable` or a
    `SyncOnReadVariable` that starts from the chief's `value`. Every replica that runs the line gets
    the same variable. With one replica in the job, or outside any scope, it is an ordinary one.

    Args:
        value: A tensor, number or list, or a function that returns one.
        name: For messages, and for `shoal.naming`.
        aggregation: "none", "sum", "mean" or "only_first_replica".
        synchronization: "auto" or "on_write" for a mirrored variable; or "on_read".
        requires_grad: By default true for floating-point variables that are not sync-on-read.
        lazy: Leave the function uncalled until `initialize()`.
    """

    name: str
    aggregation: Aggregation
    synchronization: Synchronization
    devices: Sequence[torch.device]  # One for each component.
    _worker: WorkerContext | None
    _parts: Sequence[Tensor] = ()
    _initial: tuple[Any, bool | None]  # The arguments `value` and `requires_grad`.

    def __new__(
        cls,
        value: Any,
        name: str | None = None,
        aggregation: Aggregation | str | None = None,
        synchronization: Synchronization | str | None = None,
        *,
        requires_grad: bool | None = None,
        lazy: bool = False,
    ) -> "Variable":
        name = scoped(name or "Variable", "name", "variable")
        return _create(value, name, aggregation, synchronization, requires_grad, lazy)

    def __repr__(self) -> str:
        parts = [part.tolist() if part.numel() < 9 else tuple(part.shape) for part in self._parts]
        return f"<{type(self).__name__} {self.name!r}: {parts or 'not initialised'}>"

    def __reduce__(self) -> Any:
        raise TypeError("A variable cannot be copied or pickled. Save its `read_value()`.")

    @property
    def is_initialized(self) -> bool:
        """False only for a lazy variable, before `initialize()`."""
        return bool(self._parts)

    def initialize(self) -> None:
        """Give every component of a lazy variable its value."""
        _merge(self._worker, "initialize()", lambda _: self._initialize(), None)

    def load_components(self, values: Sequence[Tensor]) -> None:
        """Give each local component its own value, as checkpoints do. Every process calls this."""
        for part, value in zip(self._local_results(), values, strict=False):
            part.detach().copy_(value)

    def get(self, device: str | torch.device | None = None) -> Tensor:
        """The component on `device`; without one, the tensor that expressions here would use."""
        if device is None:
            return self._tensor()
        wanted = torch.device(device)
        for home, part in zip(self.devices, self._local_results(), strict=True):
            if (home.type, home.index or 0) == (wanted.type, wanted.index or 0):
                return part
        raise ValueError(f"`{self.name}` is on {', '.join(map(str, self.devices))}, not {device}.")

    def read_value(self) -> Tensor:
        """A copy of the value. Inside `run`, gradients flow through it."""
        return self._tensor().clone() if state.in_run else self._tensor().detach().clone()

    def assign(self, value: Any, read_value: bool = True) -> Tensor | None:
        """Set the variable, and return its new value unless `read_value` is false."""
        return self._assign("copy_", value, read_value)

    def assign_add(self, value: Any, read_value: bool = True) -> Tensor | None:
        """As `assign`, but add `value`."""
        return self._assign("add_", value, read_value)

    def assign_sub(self, value: Any, read_value: bool = True) -> Tensor | None:
        """As `assign`, but subtract `value`."""
        return self._assign("sub_", value, read_value)

    @compat.eager
    def _assign(self, method: str, value: Any, read_value: bool) -> Tensor | None:
        self._write(method, resolved(value))
        return self._tensor().detach().clone() if read_value else None

    def _write(self, method: str, value: Any) -> None:
        if state.in_run and state.worker is not None and state.worker.size > 1:
            raise RuntimeError(
                f"`{self.name}` was made outside the strategy's scope, so replicas cannot write "
                "to it. Create it under `with strategy.scope():`."
            )
        self._write_all(method, value)

    def _write_all(self, method: str, value: Any) -> None:
        if type(value) is PerReplica:
            raise ValueError(f"`{self.name}` takes one value here. Use `strategy.reduce` first.")
        value = self._one_value(value).clone()  # It may be one of the components.
        for part in self._parts:
            getattr(part.detach(), method)(value.to(part.device))

    def _one_value(self, value: Any) -> Tensor:
        value = value.values[0] if isinstance(value, Mirrored) else value
        return fitted(value, self._any_tensor(), self.name)

    def _initialize(self) -> None:
        (value, requires_grad), worker, name = self._initial, self._worker, self.name
        value = resolved(value() if callable(value) else value)
        # A tensor stays where it is. Numbers go to the default device, as they do in torch.
        tensor = torch.as_tensor(
            value, device=value.device if isinstance(value, Tensor) else None
        ).detach()
        if worker is not None:
            call = named(f"creating the variable `{name}`")
            tensor = broadcast_value(worker.group, call, tensor, 0, worker.devices[0])
        is_fractional = tensor.is_floating_point() or tensor.is_complex()
        if self.aggregation is Aggregation.MEAN and not is_fractional:
            raise ValueError(
                f"A mean does not fit in `{name}`, of {tensor.dtype}. Start it at a float."
            )
        if requires_grad is None:
            requires_grad = is_fractional and self.synchronization is not Synchronization.ON_READ
        devices, ids = (self.devices, worker.ids) if worker else ([tensor.device], range(1))
        parts = [Component(tensor.to(device, copy=True), requires_grad) for device in devices]
        for part, replica in zip(parts, ids, strict=False):
            part.name, part.owner = f"{name}/replica_{replica}" if replica else name, self
        self._parts = parts

    def _change(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = resolved(args), resolved(kwargs)
        is_summed = isinstance(self, MirroredVariable) and self.aggregation is Aggregation.SUM
        if method in ("add_", "sub_", "copy_") and len(args) == 1 and not kwargs:
            self._assign(method, args[0], False)
        elif method in ("add_", "sub_"):
            change = torch.zeros_like(self._any_tensor()).add_(*args, **kwargs)
            self._assign(method, change, False)
        elif method == "requires_grad_":
            for part in self._local_results():
                part.requires_grad_(*args, **kwargs)
        elif is_summed and self._running_index() is not None:
            raise ValueError(
                f"Replicas' writes to `{self.name}` are summed, so `{method}` would count once for "
                "each. Use `assign_add`, or `strategy.update` outside `run`."
            )
        else:
            changed = getattr(self._tensor().detach().clone(), method)(*args, **kwargs)
            self._assign("copy_", changed, False)
        return self

    def _running_index(self) -> int | None:
        return None if self._worker is None else self._worker.running_index()

    def _tensor(self) -> Tensor:
        parts, index = self._local_results(), self._running_index()
        if index is None or self._worker is None:
            return self._read_for_all()
        if len(parts) > 1 or self.devices[0].type == self._worker.devices[index].type:
            return parts[index % len(parts)]
        return parts[0].to(self._worker.devices[index])  # From central storage.

    def _any_tensor(self) -> Tensor:
        if not self._parts:
            raise RuntimeError(f"`{self.name}` is lazy and has no value yet. Call `initialize()`.")
        return self._parts[0]

    def _set_grad(self, grad: Tensor | None) -> None:
        is_own = self._running_index() is not None and len(self._parts) > 1
        for part in [self._tensor()] if is_own else self._parts:
            part.grad = None if grad is None else grad.to(part.device, copy=True)

    def _read_for_all(self) -> Tensor:
        return self._parts[0]

    def _for_replica(self, index: int) -> "Variable":
        return self

    def _local_results(self) -> Sequence[Tensor]:
        self._any_tensor()  # Raises if there is none yet.
        return self._parts

    @contextmanager
    def _updating(self) -> Iterator[list[Component]]:
        """The components, to be changed in place. A model's parameters are aliased by them."""
        parts = self._local_results()
        yield [p if isinstance(p, Component) else Component(p.detach(), False) for p in parts]


class MirroredVariable(Variable):
    """Its components are always equal. Replicas' writes are aggregated, then applied to all."""

    _worker: WorkerContext

    def _write(self, method: str, value: Any) -> None:
        if self._running_index() is None:
            return self._write_all(method, value)
        if self.aggregation is Aggregation.NONE:
            raise ValueError(
                f"Replicas cannot write to `{self.name}` without a rule to combine their values. "
                "Create it with `aggregation='sum'`, 'mean' or 'only_first_replica', or use "
                "`strategy.update`."
            )

        def aggregate(values: list[Any]) -> None:
            # Equal counts are often the very same int, and are still one for each replica.
            shared = len(values) > 1 and all(v is value and not isinstance(v, int) for v in values)
            tensors = [fitted(each, self._parts[0], self.name) for each in values]
            given = tensors[0] if shared else PerReplica(tensors)
            self._write_all(method, _aggregated(self._worker, self, given))

        self._worker.merge(f"writing to `{self.name}` by {method}", aggregate, value)


@final
class SyncOnReadVariable(Variable):
    """Each replica reads and writes its own component. Cross-replica reads aggregate them."""

    _worker: WorkerContext

    def _write(self, method: str, value: Any) -> None:
        if self._running_index() is not None:
            mine = self._tensor().detach()
            getattr(mine, method)(fitted(value, mine, self.name))
        elif self.aggregation is not Aggregation.SUM:
            self._write_all(method, value)
        elif self._any_tensor().is_floating_point():  # So that the sum changes by `value`.
            self._write_all(method, fitted(value, self._parts[0], self.name) / self._worker.size)
        else:  # An integer need not divide, so the chief takes all of it.
            self._write_all(method, 0)
            if self._worker.ids[0] == 0:
                getattr(self._parts[0].detach(), method)(fitted(value, self._parts[0], self.name))

    def _read_for_all(self) -> Tensor:
        if self.aggregation is Aggregation.NONE:
            raise ValueError(
                f"`{self.name}` has no aggregation, so only replicas can read it. "
                "Use `strategy.local_results`, or create it with `aggregation='sum'`."
            )
        return _aggregated(self._worker, self, self)


def _aggregated(worker: WorkerContext, variable: Variable, value: Any) -> Tensor:
    """Reduce the components of `variable`, or the writes to it, over the whole job."""
    worker.require_open(f"`{variable.name}`")
    op = str(variable.aggregation)
    terms = terms_of(op, value, worker.count)
    return reduce_many(worker.group, f"reducing by {op!r}", op, [terms], worker.size)[0]


_unscoped: dict[str, Variable] = {}


def get_variable(
    name: str,
    value: Any = None,
    aggregation: Aggregation | str | None = None,
    synchronization: Synchronization | str | None = None,
    *,
    requires_grad: bool | None = None,
    lazy: bool = False,
) -> Variable:
    """The variable of this name in the open variable scopes; made, as by `Variable`, if need be."""
    worker, name = worker_in_scope(), scoped(name, "variable")
    known = _unscoped if worker is None else worker.variables
    _parse_options(name, aggregation, synchronization)
    if name not in known:
        if value is None:
            raise ValueError(f"There is no variable `{name}` yet. Give a `value` to create it.")
        known[name] = _create(value, name, aggregation, synchronization, requires_grad, lazy)
    return known[name]


@compat.eager
def _create(
    value: Any, name: str, how: Any, when: Any, requires_grad: bool | None, lazy: bool
) -> Variable:
    aggregation, synchronization = _parse_options(name, how, when)
    if lazy and not callable(value):
        raise TypeError(f"`{name}` is lazy, so its value must be a function that makes it.")
    worker = worker_in_scope()

    def create(names: list[str]) -> Variable:
        if worker is not None:
            everyone = all_gather_json(worker.group, named("creating a variable"), names)
            names = [each for of_worker in everyone for each in of_worker]
        if len({re.sub(r"_\d+(?=/|$)", "", each) for each in names}) > 1:  # "a_1/b" matches "a/b".
            raise MismatchError(
                f"Replicas created different variables: {contrast(f'`{n}`' for n in names)}. "
                "Create the same ones, in the same order."
            )
        variable = empty_variable(worker, names[0], aggregation, synchronization)
        variable._initial = value, requires_grad
        if not lazy:
            variable._initialize()
        return variable

    return cast(Variable, _merge(worker, "creating a variable", create, name))


def _parse_options(name: str, how: Any, when: Any) -> tuple[Aggregation, Synchronization]:
    for setting, given, usable in [
        ("aggregation", how, [*map(str, Aggregation)]),
        ("synchronization", when, ["auto", "on_write", "on_read"]),
    ]:
        if given is not None and given not in usable:
            raise ValueError(f"`{name}` cannot have the {setting} {given!r}. Use one of {usable}.")
    return Aggregation(how or "none"), Synchronization(when or "auto")


def _merge(worker: WorkerContext | None, doing: str, fn: Callable[..., Any], value: Any) -> Any:
    return fn([value]) if worker is None else worker.merge(doing, fn, value)


def empty_variable(
    worker: WorkerContext | None,
    name: str,
    aggregation: Aggregation,
    synchronization: Synchronization,
    may_be_remote: bool = True,
) -> Variable:
    """A variable of the class that the strategy calls for, with no components yet."""
    on_read = synchronization is Synchronization.ON_READ
    kind: type[Variable] = SyncOnReadVariable if on_read else MirroredVariable
    variable = object.__new__(Variable if worker is None or worker.size == 1 else kind)
    devices: Sequence[torch.device] = worker.devices if worker else [torch.get_default_device()]
    if worker is not None and not on_read:
        if worker.new_remote_variable is not None and may_be_remote:
            variable = worker.new_remote_variable()
        if worker.central_device is not None:
            devices = [worker.central_device]
    variable.name, variable.devices, variable._worker = name, devices, worker
    variable.aggregation, variable.synchronization = aggregation, synchronization
    return variable
