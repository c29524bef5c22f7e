"""Strategies whose replicas all live in this process, so that they need no launcher."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any, final

from shoal.strategies.devices import DeviceLike, canonical, central_device, device_list, xla_cores
from shoal.strategies.strategy import Strategy


@final
class OneDeviceStrategy(Strategy):
    """A job of one replica, on `device`. It runs the same code as a job of many.

    Inside `scope()`, that device is torch's default. MPS has no float64, so for that name the CPU.
    """

    def __init__(self, device: DeviceLike) -> None:
        super().__init__([canonical(device)])


@final
class MirroredStrategy(Strategy):
    """One replica on each of `devices`, as threads that `run` drives. It needs no launcher.

    Concurrent replicas share one random stream, and on CPUs the cores: divide those with
    `torch.set_num_threads`. Once parameters have been taken outside `run`, each step reads them to
    notice edits, and so waits for the GPU.

    Args:
        devices: GPUs, or logical CPU devices such as "cpu:0" and "cpu:1". By default every GPU,
            or else the CPU.
        concurrent: Whether replicas run at the same time. By default they take turns, which is
            repeatable and still overlaps GPU kernels.
        cross_device_ops: "all_reduce", in which every device adds up one slice, or "one_device".
            By default the first for like devices that can work at once, otherwise the second.
        timeout: Seconds to wait for a replica. By default `SHOAL_TIMEOUT`, or else 1800.
    """

    def __init__(
        self,
        devices: Sequence[DeviceLike] | None = None,
        *,
        concurrent: bool = False,
        cross_device_ops: str | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(
            device_list(devices),
            concurrent=concurrent,
            cross_device_ops=cross_device_ops,
            timeout=timeout,
        )


@final
class CentralStorageStrategy(Strategy):
    """As `MirroredStrategy`, but variables and optimizer state exist once, and are updated once.

    They live on the only device if there is one, and otherwise on the CPU.
    """

    def __init__(
        self,
        devices: Sequence[DeviceLike] | None = None,
        *,
        concurrent: bool = False,
        timeout: float | None = None,
    ) -> None:
        chosen = device_list(devices)
        super().__init__(
            chosen, central=central_device(chosen), concurrent=concurrent, timeout=timeout
        )


@final
class XLAStrategy(Strategy):
    """As `MirroredStrategy`, on every XLA device, or on the first `max_cores` of them.

    Gradients are reduced through the host. Each `run` ends one graph, and XLA compiles a graph for
    each new shape, so give the loader `drop_last=True`.
    """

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
