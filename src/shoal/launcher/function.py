"""Running a function on several processes, from a script or a notebook."""

import pickle
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from shoal.base.errors import ReplicaLostError
from shoal.cluster.allocation import refuse_one_host_of_several
from shoal.launcher.plan import Plan

T = TypeVar("T")


def launch(
    fn: Callable[..., T],
    n: int,
    args: Sequence[Any] = (),
    *,
    timeout: float | None = None,
    ps: int = 0,
    max_restarts: int = 0,
) -> list[T]:
    """Call `fn(*args)` in each of `n` new processes, and return the results by replica.

    `fn` calls `shoal.auto_strategy()` to join the others. It may be defined in a notebook cell, or
    be a closure. If it fails anywhere, every process is ended and a `ShoalError` that holds the
    traceback is raised. `timeout` is how many seconds a replica waits for another.

    `ps` more processes call `fn` as parameter servers. They have no results. After a failure all
    start again, up to `max_restarts` times. SIGTERM is passed on to the workers, and once they
    have saved and exited this raises `SystemExit(143)`.
    """
    from shoal.launcher.supervisor import Interrupted, run_job  # Workers need not import it.

    if not callable(fn):
        raise TypeError(f"`launch` takes a function first, not {fn!r}: `shoal.launch(train, 2)`.")
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"`args` must be a tuple, not a {type(args).__name__}: `args=(value,)`.")
    # The pickles stay in a folder that only this user can read or write.
    with tempfile.TemporaryDirectory(prefix="shoal-") as name:
        folder = Path(name)
        command = [str(Path(__file__).with_name("function_worker.py")), name]
        plan = Plan(command, n, timeout, ps=ps, max_restarts=max_restarts)
        refuse_one_host_of_several(n)
        with (folder / "call").open("wb") as file:
            pickle.dump(sys.path, file)
            try:
                cloudpickle.dump((fn, args), file)
            except (pickle.PicklingError, TypeError) as error:
                raise TypeError(
                    f"The function or its arguments cannot be sent to a new process: {error}. "
                    "Create the strategy, open files and the like inside the function."
                ) from None
        try:
            report = run_job(plan)
        except Interrupted as interruption:
            raise SystemExit(128 + interruption.how) from None
        if report is not None:
            raise report.as_error()
        size, first = _result(folder, 0)  # The function may have resized the job.
        return [first, *(_result(folder, rank)[1] for rank in range(1, size))]


def _result(folder: Path, rank: int) -> Any:
    """The job's last size, and what the function returned."""
    if not (file := folder / f"result-{rank}").exists():
        raise ReplicaLostError(f"replica {rank} exited before its function returned.")
    return pickle.loads(file.read_bytes())
