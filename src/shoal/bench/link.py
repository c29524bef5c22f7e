"""`shoal bench train --link`: a job on two hosts made of network namespaces, over a slow link."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from shoal.base.errors import ShoalError
from shoal.bench.network import two_hosts

_DEADLINE_SECONDS = 1800


def on_two_hosts(rate: str, replicas: int, fn: Callable[..., Any], *args: Any) -> Any:
    """The chief's result of `fn(*args)`, with `replicas` on each host."""
    with two_hosts(rate) as hosts, tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        (Path(folder) / "call").write_bytes(pickle.dumps(sys.path) + pickle.dumps((fn, args)))
        worker = Path(__file__).parents[1] / "launcher" / "function_worker.py"
        listing = ",".join(f"{host.address}:{replicas}" for host in hosts)
        # All the replicas share this machine's cores, which neither launcher knows.
        threads = max(1, len(os.sched_getaffinity(0)) // (2 * replicas))
        launchers = []
        for host in hosts:
            command = [sys.executable, "-m", "shoal", "run", "--hosts", listing]
            command += ["--interface", host.interface, str(worker), folder]
            environment = {"OMP_NUM_THREADS": str(threads), "TORCH_CPP_LOG_LEVEL": "ERROR"}
            launchers.append(
                subprocess.Popen([*host.prefix, *command], env=environment | os.environ)
            )
            stack.callback(launchers[-1].wait)
            stack.callback(launchers[-1].terminate)  # Killed, it could not stop its replicas.
        if any(launcher.wait(_DEADLINE_SECONDS) for launcher in launchers):
            raise ShoalError("The benchmark failed. See the output above.")
        return pickle.loads((Path(folder) / "result-0").read_bytes())
