"""Keeping torchmetrics from adding up the replicas' results, which in this loop are all the same.

It does so whenever torch's default process group exists, and Hugging Face's `TrainingArguments` and
Ray Train both start that.
"""

import functools
import importlib
import sys
import weakref
from importlib.util import find_spec
from typing import Any, final

import torch.distributed as dist


@final
class LocalMetrics:
    """While one lives and has not been removed, a metric counts only what it was given."""

    def __init__(self) -> None:
        _holders.add(self)
        has_group = dist.is_available() and dist.is_initialized()
        if sys.modules.get("torchmetrics") or (has_group and find_spec("torchmetrics")):
            _intercept_sync()

    def remove(self) -> None:
        _holders.discard(self)


_holders = weakref.WeakSet[LocalMetrics]()


@functools.cache
def _intercept_sync() -> None:
    metric = importlib.import_module("torchmetrics").Metric
    original = metric.sync

    @functools.wraps(original)
    def sync(*args: Any, **kwargs: Any) -> None:
        if not _holders:
            original(*args, **kwargs)

    metric.sync = sync
