"""One replica."""

from typing import final

from shoal.strategies.devices import DeviceLike, canonical
from shoal.strategies.strategy import Strategy


@final
class OneDeviceStrategy(Strategy):
    """A job of one replica, on `device`. It runs the same code as a job of many."""

    def __init__(self, device: DeviceLike) -> None:
        super().__init__([canonical(device)])
