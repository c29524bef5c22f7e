"""Running a function on several processes, from a script or a notebook."""

import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from shoal.base.errors import ReplicaLostError
from shoal.cluster.allocation import refuse_one_host_of_several
from shoal.launcher.options import LaunchOptions
from shoal.launcher.workers.memory_file import memory_file
from shoal.launcher.workers.preamble import AHEAD, Preamble, read_preamble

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
    # The pickles stay in files that only this user can read or write.
    with ExitStack() as files:
        call = files.enter_context(memory_file())
        results = defaultdict[int, Path](lambda: files.enter_context(memory_file()))

        def empty_result(rank: int) -> list[str]:
            results[rank].write_bytes(b"")  # An earlier generation may have left one.
            return [str(results[rank])]

        options = LaunchOptions(
            [str(Path(__file__).parent / "workers/function_worker.py"), str(call)],
            n,
            timeout,
            ps=ps,
            max_restarts=max_restarts,
            arguments_of=empty_result,
            preamble=_preamble_of(fn),
        )
        refuse_one_host_of_several(n)
        with call.open("wb") as file:
            pickle.dump(sys.path, file)
            try:
                cloudpickle.dump((fn, args), file)
            except (pickle.PicklingError, TypeError) as error:
                raise TypeError(
                    f"The function or its arguments cannot be sent to a new process: {error}. "
                    "Create the strategy, open files and the like inside the function."
                ) from None
        try:
            report = run_job(options)
        except Interrupted as interruption:
            raise SystemExit(128 + interruption.how) from None
        if report is not None:
            raise report.as_error()
        size, first = _result(results, 0)  # The function may have resized the job.
        return [first, *(_result(results, rank)[1] for rank in range(1, size))]


def _preamble_of(fn: Any) -> Preamble:
    """That of the function's file; or else the globals that unpickling it will import.

    A function of a script or notebook is sent whole, so workers never run what precedes it.
    """
    fn = getattr(fn, "func", fn)  # It may be a `partial`.
    scope = getattr(fn, "__globals__", {})
    modules = read_preamble([file]).modules if (file := scope.get("__file__")) else []
    if not modules and scope.get("__name__") == "__main__":
        names = set(fn.__code__.co_names).intersection(scope).difference(fn.__code__.co_varnames)
        modules = [name for name in AHEAD if name in names]
    return Preamble([*map(str, sys.path)], modules)


def _result(results: dict[int, Path], rank: int) -> Any:
    """The job's last size, and what the function returned."""
    if not (written := results[rank].read_bytes()):
        raise ReplicaLostError(f"replica {rank} exited before its function returned.")
    return pickle.loads(written)
