"""Making "cuda" mean a worker's own GPU, in a script that uses it before it imports Shoal.

From that import on, `strategies/devices.py` does the same under any launcher.
"""

import os
import sys
from typing import Any


def prefer_own_gpu(cuda: Any) -> None:
    def choose() -> None:
        if "shoal" not in sys.modules and (local_rank := os.environ.get("LOCAL_RANK")):
            cuda.set_device(int(local_rank) % cuda.device_count())

    if devices := sys.modules.get("shoal.strategies.devices"):
        devices.prefer_own_gpu()  # The template imported it, outside of any job.
    elif hasattr(cuda, "_lazy_call"):
        cuda._lazy_call(choose)
