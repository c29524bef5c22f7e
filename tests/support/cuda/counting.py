"""Counting what would cost a GPU time. Shoal's background threads are free to wait."""

import contextlib
import threading
import traceback
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch


class Collective(NamedTuple):
    name: str
    dtype: torch.dtype
    nbytes: int  # Of this rank's input.
    in_backward: bool
    detail: object  # Its operator, or its root.


@dataclass
class Counts:
    """An entry of the first three lists says what happened, and which lines called for it."""

    syncs: list[str] = field(default_factory=list)
    host_rounds: list[str] = field(default_factory=list)  # Blocking exchanges, on any transport.
    peer_copies: list[str] = field(default_factory=list)
    nccl: list[Collective] = field(default_factory=list)  # In order, from any thread.

    @property
    def nccl_bytes(self):
        totals = Counter()
        for call in self.nccl:
            totals[call.dtype] += call.nbytes
        return dict(totals)


_open = []
_thread = threading.local()


@contextlib.contextmanager
def counted():
    """Gives the `Counts` of this process while the block runs."""
    _open.append(counts := Counts())
    try:
        yield counts
    finally:
        _open[:] = [each for each in _open if each is not counts]


@contextlib.contextmanager
def uncounted():
    """For the simulation's own work, which `set_sync_debug_mode` does not see either."""
    before, _thread.is_exempt = is_exempt(), True
    try:
        yield
    finally:
        _thread.is_exempt = before


def is_exempt():
    return getattr(_thread, "is_exempt", False)


def _is_training_thread():
    """The main thread, a replica's, or one of autograd's, which Python knows as a dummy."""
    thread = threading.current_thread()
    return thread.name.startswith(("MainThread", "shoal-replica-", "Dummy-"))


def count(kind, what):
    if _open and not is_exempt() and _is_training_thread():
        frames = [f for f in traceback.extract_stack() if "support/cuda/" not in f.filename]
        places = [f"{'/'.join(f.filename.split('/')[-2:])}:{f.lineno}" for f in frames[:-5:-1]]
        for counts in _open:
            getattr(counts, kind).append(" < ".join([what, *places]))


def count_collective(name, tensor, detail=None):
    in_backward = torch._C._current_graph_task_id() != -1
    call = Collective(name, tensor.dtype, tensor.nbytes, in_backward, detail)
    for counts in _open:
        counts.nccl.append(call)
