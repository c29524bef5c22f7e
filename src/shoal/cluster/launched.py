"""What a script under `shoal run` says as it joins its job, and its error if it never does."""

import sys
import threading

from shoal import compat
from shoal.base import environment
from shoal.base.errors import ShoalError

# They join processes in ways of their own.
_OTHER_LIBRARIES = ("mpi4py", "horovod", "hivemind", "flwr", "ray.train", "torch_xla")

has_strategy = threading.Event()


def on_strategy(replicas: int, device: str, transport: str) -> None:
    """At a process's first strategy, the chief says what the job has turned out to be."""
    is_first = not has_strategy.is_set()
    has_strategy.set()
    if is_first and environment.is_under_shoal_run() and environment.variable("RANK") == "0":
        if replicas == 1:
            line = f"1 replica on {device}, so no transport. For more, use `shoal run -n 4`."
        else:
            line = f"{replicas} replicas on {device}, transport {transport}."
        print(f"shoal: {line}", file=sys.stderr, flush=True)


def require_joined(processes: int) -> None:
    """At the script's end, raise if it has trained, and nothing joined it to the others."""
    if (
        has_strategy.is_set()
        or environment.may_train_alone()
        or compat.distributed.has_joined_processes()
    ):
        return
    if sys.modules.keys().isdisjoint(_OTHER_LIBRARIES) and compat.has_run_backward():
        raise ShoalError(
            f"The script never called Shoal, so each of the {processes} processes trained a model "
            "of its own. Add `model = shoal.distribute(model)` after the model is built. If they "
            "are meant to train apart, or meet in another way, set SHOAL_TRAIN_ALONE=1."
        )
