"""One copy of the variables, and compute on every device."""

from collections.abc import Sequence
from typing import final

from shoal.strategies.devices import DeviceLike, central_device, device_list
from shoal.strategies.strategy import Strategy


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
