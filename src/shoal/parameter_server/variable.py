"""A `shoal.Variable` whose value lives on a parameter server."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, final

from torch import Tensor

from shoal.cluster.spec import Task
from shoal.parameter_server.client import Remote, Servers
from shoal.replicas.tensor_like import Component
from shoal.replicas.variables import MirroredVariable


@final
class ServerVariable(MirroredVariable):
    """It lives on the `ps` task `task`. Its one component is a cache, which each read refreshes.

    Asynchronous workers' writes are applied as they arrive. Synchronous ones are aggregated first.
    """

    _servers: Servers
    _remote: Remote

    @classmethod
    def empty(cls, servers: Servers) -> Self:
        variable = object.__new__(cls)
        variable._servers = servers
        return variable

    @property
    def task(self) -> tuple[str, int]:
        return Task("ps", self._remote.task)

    def load_components(self, values: Sequence[Tensor]) -> None:
        self._write_all("copy_", values[0])

    def _initialize(self) -> None:
        super()._initialize()
        (self._remote,) = self._servers.place([self._parts[0].detach()])
        self._worker.group.barrier()  # Nobody reads it before the chief has sent it.

    def _local_results(self) -> Sequence[Tensor]:
        parts = super()._local_results()
        self._servers.pull([self._remote])
        return parts

    def _write(self, method: str, value: Any) -> None:
        if self._servers.is_asynchronous or self._worker.size == 1:
            return self._write_all(method, value)
        super()._write(method, value)

    def _write_all(self, method: str, value: Any) -> None:
        workers, value = self._worker.group, self._one_value(value)
        if self._servers.is_asynchronous:
            return self._servers.write([self._remote], [value], method)
        workers.barrier()  # Everyone has read the old value.
        if workers.rank == 0:
            self._servers.write([self._remote], [value], method)
        workers.barrier()

    @contextmanager
    def _updating(self) -> Iterator[list[Component]]:
        before = self._local_results()[0].detach().clone()
        yield [scratch := Component(before.clone(), False)]
        self._write_all("add_", scratch - before)  # So that others' writes meanwhile are kept.
