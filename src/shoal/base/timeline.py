"""Recording where this process's time goes, for `shoal run --profile`.

Whether to record is settled at import. If not, `timed` returns its function as it is, so a job that
is not profiled pays nothing.
"""

import atexit
import functools
import json
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic_ns
from typing import Any, Literal, TypeVar, cast

from shoal.base import environment

F = TypeVar("F", bound=Callable[..., Any])
Kind = Literal["data", "exchange", "waiting", "saving"]  # The rest is compute.
Span = tuple[Kind, str, int, int]  # With a name, a start and an end.

IS_ON = bool(environment.profile_folder())
MOST_SPANS = 50_000  # Of a thread, in the trace. The totals count all.
_NOTICEABLE_NS = 20_000  # Shorter waits are part of any exchange.


class _Track:
    """One thread's record."""

    def __init__(self) -> None:
        self.name = threading.current_thread().name
        self.spans: list[Span] = []
        self.totals: dict[Kind, int] = dict.fromkeys(("data", "exchange", "waiting", "saving"), 0)
        self.counted = 0  # The sum of the totals: a span leaves out what was counted within it.
        self.end = 0
        _recording.tracks.append(self)


class _Recording(threading.local):
    tracks: list[_Track] = []  # noqa: RUF012 - All threads share it.
    own: _Track | None = None


_recording = _Recording()
_start = 0
_job: dict[str, Any] = {}


def timed(
    kind: Kind, name: str | None = None, waited_ns: Callable[[Any], int] | None = None
) -> Callable[[F], F]:
    """Count a function's calls as `kind`. With no `name`, it is a method that takes a `Call` first.

    `waited_ns(self)` is a running total of time that is waiting instead.
    """

    def decorate(fn: F) -> F:
        @functools.wraps(fn)
        def record(*args: Any, **kwargs: Any) -> Any:
            track = _recording.own
            if track is None:
                track = _recording.own = _Track()
            counted, waited = track.counted, waited_ns(args[0]) if waited_ns else 0
            start = monotonic_ns()
            try:
                return fn(*args, **kwargs) if kwargs else fn(*args)
            finally:
                track.end = end = monotonic_ns()
                own = end - start - (track.counted - counted)
                track.counted += own
                has_room = len(track.spans) < MOST_SPANS
                if has_room:
                    track.spans.append((kind, name or args[1].text, start, end))
                if waited_ns and (waited := waited_ns(args[0]) - waited) > _NOTICEABLE_NS:
                    own -= waited
                    track.totals["waiting"] += waited
                    if has_room:
                        track.spans.append(("waiting", "the others", start, start + waited))
                track.totals[kind] += own

        return cast(F, record) if IS_ON else fn

    return decorate


def open_for(replicas: Sequence[int], size: int, clock_offset_ns: int) -> None:
    """Have the record written at exit. The offset turns this process's clock into the chief's."""
    if IS_ON and not _job:
        _job.update(replicas=list(replicas), size=size, offset=clock_offset_ns, has_begun=False)
        _job["generation"] = os.environ.get("MASTER_PORT")  # Each meets at a new one.
        atexit.register(_write, Path(environment.profile_folder()), os.getpid())
        _restart()


def training_begins() -> None:
    """Forget the start-up, in which replicas wait for each other's imports."""
    if _job and not _job["has_begun"]:
        _job["has_begun"] = True
        _restart()


def _restart() -> None:
    global _start
    _start = monotonic_ns()
    for track in _recording.tracks:
        track.spans, track.totals = [], dict.fromkeys(track.totals, 0)


def _write(folder: Path, pid: int) -> None:
    if os.getpid() != pid:
        return
    end = max([_start, *(track.end for track in _recording.tracks)])
    threads = [{"name": t.name, "totals": t.totals, "spans": t.spans} for t in _recording.tracks]
    record = _job | {"start": _start, "end": end, "threads": threads}
    partial = folder / f".shoal-replica-{_job['replicas'][0]}.part"
    partial.write_text(json.dumps(record))
    partial.replace(folder / f"shoal-replica-{_job['replicas'][0]}.json")
