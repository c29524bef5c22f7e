"""A parameter server: it holds weights and runs the optimizer, for workers that push gradients."""

import inspect
import math
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from shoal.base import environment
from shoal.base.errors import StallError
from shoal.base.nests import map_tensors
from shoal.cluster.deadline import since_debugging
from shoal.cluster.preemption import EXIT_CODE, signals_to_put_off
from shoal.peers.wire import Refused, Server

_HISTORY = 256  # A worker that is more sparse updates behind than this gets the whole table.


@dataclass
class _Value:
    tensor: Tensor
    version: int = 0
    touched: deque[Tensor] = field(default_factory=lambda: deque(maxlen=_HISTORY))

    def changed(self, rows: Tensor | None = None) -> None:
        """Note an update of these rows, or of all."""
        self.version += 1
        self.touched.clear() if rows is None else self.touched.append(rows)

    def since(self, version: int) -> list[Any]:
        """[version, rows or None for all, their values or None if nothing has changed]."""
        behind = self.version - version
        if behind == 0:
            return [self.version, None, None]
        if not 0 < behind <= len(self.touched):
            return [self.version, None, self.tensor]
        rows = torch.cat([self.touched[-1 - age] for age in range(behind)]).unique()
        return [self.version, rows, self.tensor[rows]]


class ParameterServer:
    """Public methods are requests. They are served one at a time, so each is atomic."""

    def __init__(self, workers: int) -> None:
        self._values: dict[int, _Value] = {}
        self._optimizers: dict[int, Optimizer] = {}
        self._steps = dict.fromkeys(range(workers), 0)  # Of the workers that have not finished.
        self._idle: set[int] = set()

    def serve(self, host: str, port: int, key: bytes, timeout: float) -> None:
        """Return when every worker has finished.

        After SIGTERM the workers still need this server to save, so it serves on for the grace
        period, and only then exits with code 143.
        """
        grace, deadline = environment.grace(), math.inf

        def set_deadline(number: int, frame: object) -> None:
            nonlocal deadline
            deadline = min(deadline, time.monotonic() + grace)

        def is_over() -> bool:
            if time.monotonic() > deadline:
                sys.exit(EXIT_CODE)
            if since_debugging(time.monotonic() - server.last_request) > timeout:
                raise StallError(
                    f"No worker has spoken to this parameter server for {timeout:g} s; workers "
                    f"{list(self._steps)} have not finished. If that is usual, raise SHOAL_TIMEOUT."
                )
            return not self._steps

        if threading.current_thread() is threading.main_thread():
            for number in signals_to_put_off():
                signal.signal(number, set_deadline)
        server = Server(self._handle, host, port, key)
        server.serve(until=is_over)

    def _handle(self, request: dict[str, Any]) -> Any:
        name = request.pop("op")
        if name.startswith("_") or name == "serve" or name not in vars(ParameterServer):
            raise Refused(f"there is no request {name!r}")
        return getattr(self, name)(**request)

    def open(self) -> None:
        """Nothing: it shows that the server is up."""

    def finish(self, worker: int) -> None:
        self._steps.pop(worker, None)

    def mark_idle(self, worker: int) -> None:
        """This worker waits for the others, so they must not wait for it."""
        self._idle.add(worker)

    def create(self, values: dict[int, Tensor]) -> None:
        self._values.update({key: _Value(tensor.clone()) for key, tensor in values.items()})

    def write(self, values: dict[int, Tensor], method: str) -> None:
        if method not in ("copy_", "add_", "sub_"):
            raise Refused(f"there is no way of writing called {method!r}")
        for key, tensor in values.items():
            getattr(self._values[key].tensor, method)(tensor)
            self._values[key].changed()

    def pull(self, versions: dict[int, int]) -> dict[int, list[Any]]:
        return {key: self._values[key].since(version) for key, version in versions.items()}

    def create_optimizer(
        self, number: int, kind: str, defaults: dict[str, Any], groups: list[dict[str, Any]]
    ) -> None:
        known = _optimizer_classes()
        if kind not in known:
            raise Refused(
                f"the server does not know the optimizer {kind}. Import or define it before the "
                "strategy is created"
            )
        accepted = inspect.signature(known[kind]).parameters
        groups = [g | {"params": [self._values[key].tensor for key in g["params"]]} for g in groups]
        settings = {name: value for name, value in defaults.items() if name in accepted}
        self._optimizers[number] = known[kind](groups, **settings)

    def step(
        self,
        worker: int,
        number: int,
        settings: list[dict[str, Any]],
        gradients: dict[int, Tensor | None],
        versions: dict[int, int],
    ) -> dict[int, list[Any]]:
        """Apply a worker's gradients with its hyperparameters, and return what it has not seen."""
        optimizer = self._optimizers[number]
        given = {key: gradient for key, gradient in gradients.items() if gradient is not None}
        for group, its_settings in zip(optimizer.param_groups, settings, strict=True):
            group.update(its_settings | {"params": group["params"]})
        try:
            for key, gradient in given.items():
                self._values[key].tensor.grad = gradient
            by_rows = _changes_only_touched_rows(optimizer)
            optimizer.step()
        finally:
            for key in given:
                self._values[key].tensor.grad = None
        for key, gradient in given.items():
            is_partial = by_rows and gradient.is_sparse
            self._values[key].changed(gradient.indices()[0].clone() if is_partial else None)
        self._steps[worker] += 1
        self._idle.discard(worker)
        return self.pull(versions)

    def lead(self, worker: int) -> int:
        """How many steps `worker` is ahead of the slowest that is still training."""
        busy = [steps for other, steps in self._steps.items() if other not in self._idle]
        return self._steps[worker] - min(busy, default=self._steps[worker])

    def get_state(self, number: int, keys: Iterable[int]) -> dict[int, dict[str, Any]]:
        state = self._optimizers[number].state
        return {key: state.get(self._values[key].tensor, {}) for key in keys}

    def set_state(self, number: int, states: dict[int, dict[str, Any]]) -> None:
        for key, state in states.items():
            parameter = self._values[key].tensor
            self._optimizers[number].state[parameter] = map_tensors(Tensor.clone, state)


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _optimizer_classes() -> dict[str, Any]:
    """Only classes that this process has loaded by itself: a request imports nothing."""
    found: list[type] = [Optimizer]
    for kind in found:
        found += kind.__subclasses__()
    return {class_name(kind): kind for kind in found}


def _changes_only_touched_rows(optimizer: Optimizer) -> bool:
    groups = optimizer.param_groups
    is_plain_sgd = type(optimizer) is optim.SGD and not any(group["momentum"] for group in groups)
    return is_plain_sgd or type(optimizer) in (optim.SparseAdam, optim.Adagrad)
