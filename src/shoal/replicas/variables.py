"""Variables: tensors that have a component on each replica, and rules for writing them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, final

import torch
from torch import Tensor

from shoal.base import compat
from shoal.base.errors import MismatchError, contrast
from shoal.cluster.spec import Task
from shoal.groups.group import named
from shoal.groups.messages import all_gather_json, broadcast_value
from shoal.parameter_server.client import Remote, Servers
from shoal.replicas.combining import reduce_all
from shoal.replicas.component import Component, fitted
from shoal.replicas.context import Site, current_site, state
from shoal.replicas.distributed import Distributed, Mirrored, PerReplica
from shoal.replicas.naming import scoped, without_numbers
from shoal.replicas.options import Aggregation, Synchronization, parse_options
from shoal.replicas.tensor_like import TensorLike, resolved


class Variable(TensorLike, Distributed):
    """A tensor that replicas share, usable wherever torch takes one.

    In a strategy's scope, or inside `run`, this makes a `MirroredVariable` or a
    `SyncOnReadVariable` that starts from the chief's `value`. Every replica that runs the line gets
    the same variable. With one replica in the job, or outside any scope, it is an ordinary one.

    Args:
        value: A tensor, number or list, or a function that returns one.
        requires_grad: By default true for floating-point variables that are not sync-on-read.
        lazy: Leave the function uncalled until `initialize()`.
    """

    name: str
    aggregation: Aggregation
    synchronization: Synchronization
    _site: Site | None
    _homes: Sequence[torch.device]
    _parts: Sequence[Tensor]
    _make_parts: Callable[[], Sequence[Tensor]]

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
        return bool(self._parts)

    def initialize(self) -> None:
        """Give every component of a lazy variable its value."""
        self._for_all("initialize()", lambda _: setattr(self, "_parts", self._make_parts()), None)

    def get(self, device: str | torch.device | None = None) -> Tensor:
        """The component on `device`; without one, the tensor that expressions here would use."""
        if device is None:
            return self._tensor()
        wanted = torch.device(device)
        for home, part in zip(self._homes, self._local_results(), strict=True):
            if (home.type, home.index or 0) == (wanted.type, wanted.index or 0):
                return part
        raise ValueError(f"`{self.name}` is on {', '.join(map(str, self._homes))}, not {device}.")

    def read_value(self) -> Tensor:
        """A copy of the value. Inside `run`, gradients flow through it."""
        return self._tensor().clone() if state.in_run else self._tensor().detach().clone()

    def assign(self, value: Any, read_value: bool = True) -> Tensor | None:
        """Set the variable, and return its new value unless `read_value` is false."""
        return self._assign("copy_", value, read_value)

    def assign_add(self, value: Any, read_value: bool = True) -> Tensor | None:
        return self._assign("add_", value, read_value)

    def assign_sub(self, value: Any, read_value: bool = True) -> Tensor | None:
        return self._assign("sub_", value, read_value)

    @compat.eager
    def _assign(self, method: str, value: Any, read_value: bool) -> Tensor | None:
        self._write(method, resolved(value))
        return self._tensor().detach().clone() if read_value else None

    def _write(self, method: str, value: Any) -> None:
        if state.in_run and state.site is not None and state.site.size > 1:
            raise RuntimeError(
                f"`{self.name}` was made outside the strategy's scope, so replicas cannot write "
                "to it. Create it under `with strategy.scope():`."
            )
        self._write_all(method, value)

    def _write_all(self, method: str, value: Any) -> None:
        if type(value) is PerReplica:
            raise ValueError(f"`{self.name}` takes one value here. Use `strategy.reduce` first.")
        value = value.values[0] if isinstance(value, Mirrored) else value
        parts = self._local_results()
        value = fitted(value, parts[0], self.name).clone()  # It may be one of the components.
        for part in parts:
            getattr(part.detach(), method)(value.to(part.device))

    def _change(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = resolved(args), resolved(kwargs)
        if method in ("add_", "sub_", "copy_") and len(args) == 1 and not kwargs:
            self._assign(method, args[0], False)
        elif method in ("add_", "sub_"):
            change = torch.zeros_like(self._local_results()[0]).add_(*args, **kwargs)
            self._assign(method, change, False)
        elif method == "requires_grad_":
            for part in self._local_results():
                part.requires_grad_(*args, **kwargs)
        elif self._sums_writes():
            raise ValueError(
                f"Replicas' writes to `{self.name}` are summed, so `{method}` would count once for "
                "each. Use `assign_add`, or `strategy.update` outside `run`."
            )
        else:
            changed = getattr(self._tensor().detach().clone(), method)(*args, **kwargs)
            self._assign("copy_", changed, False)
        return self

    def _tensor(self) -> Tensor:
        parts, site = self._local_results(), self._site
        replica = site.own_context() if site is not None else None
        if replica is None:
            return self._read_for_all()
        if len(parts) > 1 or self._homes[0].type == replica.device.type:
            return parts[replica._index % len(parts)]
        return parts[0].to(replica.device)  # From central storage.

    def _any_tensor(self) -> Tensor:
        return self._local_results()[0]

    def _set_grad(self, grad: Tensor | None) -> None:
        is_own = self._site is not None and self._site.own_context() is not None
        for part in [self._tensor()] if is_own and len(self._parts) > 1 else self._parts:
            part.grad = None if grad is None else grad.to(part.device, copy=True)

    def _sums_writes(self) -> bool:
        return False

    def _read_for_all(self) -> Tensor:
        return self._parts[0]

    def _for_all(self, doing: str, fn: Callable[[list[Any]], Any], offer: Any) -> Any:
        replica = self._site.own_context() if self._site is not None else None
        return fn([offer]) if replica is None else replica._once(doing, fn, offer)

    def _for_replica(self, index: int) -> "Variable":
        return self

    def _local_results(self) -> Sequence[Tensor]:
        if not self._parts:
            raise RuntimeError(f"`{self.name}` is lazy and has no value yet. Call `initialize()`.")
        return self._parts

    @contextmanager
    def _updating(self) -> Iterator[list[Component]]:
        yield self._components()

    def _components(self) -> list[Component]:
        """The parts as `Component`s. A prepared module's parameters are aliased by them."""
        parts = self._local_results()
        return [p if isinstance(p, Component) else Component(p.detach(), False) for p in parts]


class MirroredVariable(Variable):
    """Its components are always equal. Replicas' writes are aggregated, then applied to all."""

    _site: Site

    def _sums_writes(self) -> bool:
        return self.aggregation is Aggregation.SUM and self._site.own_context() is not None

    def _write(self, method: str, value: Any) -> None:
        site = self._site
        if site.own_context() is None:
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
            (total,) = reduce_all(
                site, self.aggregation, [tensors[0] if shared else PerReplica(tensors)]
            )
            self._write_all(method, total)

        self._for_all(f"writing to `{self.name}` by {method}", aggregate, value)


@final
class SyncOnReadVariable(Variable):
    """Each replica reads and writes its own component. Cross-replica reads aggregate them."""

    _site: Site

    def _write(self, method: str, value: Any) -> None:
        if self._site.own_context() is not None:
            mine = self._tensor().detach()
            getattr(mine, method)(fitted(value, mine, self.name))
        elif self.aggregation is not Aggregation.SUM:
            self._write_all(method, value)
        elif self._local_results()[0].is_floating_point():  # So that the sum changes by `value`.
            self._write_all(method, fitted(value, self._parts[0], self.name) / self._site.size)
        else:  # An integer need not divide, so the chief takes all of it.
            self._write_all(method, 0)
            if self._site.ids[0] == 0:
                self._components()[0].write(method, value)

    def _read_for_all(self) -> Tensor:
        if self.aggregation is Aggregation.NONE:
            raise ValueError(
                f"`{self.name}` has no aggregation, so only replicas can read it. "
                "Use `strategy.local_results`, or create it with `aggregation='sum'`."
            )
        return reduce_all(self._site, self.aggregation, [self])[0]


@final
class ServerVariable(MirroredVariable):
    """It lives on the `ps` task `task`. Each read pulls it.

    Asynchronous workers' writes are applied as they arrive. Synchronous ones are aggregated first.
    """

    _site: Site
    _servers: Servers
    _remote: Remote

    @property
    def task(self) -> tuple[str, int]:
        return Task("ps", self._remote.task)

    def _local_results(self) -> Sequence[Tensor]:
        parts = super()._local_results()
        self._servers.pull([self._remote])
        return parts

    def _write(self, method: str, value: Any) -> None:
        if self._site.is_asynchronous or self._site.size == 1:
            return self._write_all(method, value)
        super()._write(method, value)

    def _write_all(self, method: str, value: Any) -> None:
        site, parts = self._site, super()._local_results()
        value = fitted(
            value.values[0] if isinstance(value, Mirrored) else value, parts[0], self.name
        )
        barrier = (lambda: None) if site.is_asynchronous else site.workers.barrier
        barrier()  # Everyone has read the old value.
        if site.is_asynchronous or site.workers.rank == 0:
            self._servers.write([self._remote], [value], method)
        barrier()

    @contextmanager
    def _updating(self) -> Iterator[list[Component]]:
        before = self._local_results()[0].detach().clone()
        yield [scratch := Component(before.clone(), False)]
        self._write_all("add_", scratch - before)  # So that others' writes meanwhile are kept.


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
    site, name = current_site(), scoped(name, "variable")
    known = _unscoped if site is None else site.variables
    parse_options(name, aggregation, synchronization)
    if name not in known:
        if value is None:
            raise ValueError(f"There is no variable `{name}` yet. Give a `value` to create it.")
        known[name] = _create(value, name, aggregation, synchronization, requires_grad, lazy)
    return known[name]


def over(site: Site, name: str, parts: Sequence[Tensor]) -> Variable:
    """A mirrored variable whose components are tensors that exist already."""
    variable = _blank(site, name, Aggregation.MEAN, Synchronization.AUTO, may_be_remote=False)
    variable._parts = parts
    return variable


@compat.eager
def _create(
    value: Any, name: str, how: Any, when: Any, requires_grad: bool | None, lazy: bool
) -> Variable:
    aggregation, synchronization = parse_options(name, how, when)
    if lazy and not callable(value):
        raise TypeError(f"`{name}` is lazy, so its value must be a function that makes it.")
    site = current_site()

    def create(names: list[str]) -> Variable:
        if site is not None:
            everyone = all_gather_json(site.workers, named("creating a variable"), names)
            names = [each for of_worker in everyone for each in of_worker]
        if len(set(map(without_numbers, names))) > 1:
            raise MismatchError(
                f"Replicas created different variables: {contrast(f'`{n}`' for n in names)}. "
                "Create the same ones, in the same order."
            )
        variable = _blank(site, names[0], aggregation, synchronization)
        variable._make_parts = lambda: _make_parts(variable, value, requires_grad)
        variable._parts = [] if lazy else variable._make_parts()
        return variable

    replica = site.own_context() if site is not None else None
    made: Variable = (
        replica._once("creating a variable", create, name) if replica else create([name])
    )
    return made


def _blank(
    site: Site | None,
    name: str,
    how: Aggregation,
    when: Synchronization,
    may_be_remote: bool = True,
) -> Variable:
    on_read = when is Synchronization.ON_READ
    kind: type[Variable] = SyncOnReadVariable if on_read else MirroredVariable
    kind = Variable if site is None or site.size == 1 else kind
    is_remote = site is not None and site.servers is not None and not on_read and may_be_remote
    variable: Variable = object.__new__(ServerVariable if is_remote else kind)
    variable.name, variable.aggregation, variable.synchronization = name, how, when
    variable._site = site
    if site is None:
        variable._homes = [torch.get_default_device()]
    else:
        variable._homes = (
            [site.central_device] if site.central_device and not on_read else site.devices
        )
    return variable


def _make_parts(variable: Variable, value: Any, requires_grad: bool | None) -> list[Tensor]:
    site, name = variable._site, variable.name
    tensor = torch.as_tensor(resolved(value() if callable(value) else value)).detach()
    if site is not None:
        call = named(f"creating the variable `{name}`")
        tensor = broadcast_value(site.workers, call, tensor, 0, site.devices[0])
    is_fractional = tensor.is_floating_point() or tensor.is_complex()
    if variable.aggregation is Aggregation.MEAN and not is_fractional:
        raise ValueError(
            f"A mean does not fit in `{name}`, of {tensor.dtype}. Start it at a float."
        )
    if requires_grad is None:
        requires_grad = is_fractional and variable.synchronization is not Synchronization.ON_READ
    parts: list[Tensor] = []
    for index, home in enumerate(variable._homes):
        part = Component(tensor.to(home if site else tensor.device, copy=True), requires_grad)
        replica = site.ids[index] if site is not None else 0
        part.name, part.owner = f"{name}/replica_{replica}" if replica else name, variable
        parts.append(part)
    if isinstance(variable, ServerVariable) and site is not None and site.servers is not None:
        variable._servers = site.servers
        (variable._remote,) = site.servers.place([parts[0].detach()])
        site.workers.barrier()
    return parts
