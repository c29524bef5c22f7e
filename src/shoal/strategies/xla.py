"""Replicas on the XLA devices of this process, through torch_xla."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any, final

from shoal.strategies.devices import xla_cores
from shoal.strategies.strategy import Strategy


@final
class XLAStrategy(Strategy):
    """As `MirroredStrategy`, on every XLA device, or on the first `max_cores` of them.

    Gradients are reduced through the host. Each `run` ends one graph, and XLA compiles a graph for
    each new shape, so give the loader `drop_last=True`.
    """

    requires_static_shapes = True

    def __init__(self, max_cores: int | None = None, *, timeout: float | None = None) -> None:
        try:
            self._xla = import_module("torch_xla")
        except ImportError as error:
            raise ImportError(
                "XLAStrategy needs torch_xla, and the torch that it was built for. Install Shoal "
                f"with its `xla` extra, in an environment of its own. ({error})"
            ) from error
        devices = xla_cores(self._xla.devices(), max_cores)
        super().__init__(devices, cross_device_ops="one_device", timeout=timeout)

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = super().run(fn, args, kwargs)
        self._xla.sync()
        return result
