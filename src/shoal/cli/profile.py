"""`shoal run --profile`: turning the workers' records into a table and one trace."""

import json
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shoal.base.errors import name_replicas
from shoal.launcher.terminal.output import say

_RECORDS = "shoal-replica-*.json"
_BUSY = ("data", "compute", "saving")
_COLUMNS = ("data", "compute", "exchange", "waiting", "saving")
_STRAGGLING = 0.1  # Busier than the others by this part of the whole time.


class _Process:
    def __init__(self, record: dict[str, Any]) -> None:
        self.record = record
        self.name = name_replicas(record["replicas"])
        # The main one and autograd's. Shoal's own run beside them.
        self.training_threads = [t for t in record["threads"] if not t["name"].startswith("shoal-")]
        totals = [thread["totals"] for thread in self.training_threads]
        self.seconds = {kind: sum(each.get(kind, 0) for each in totals) / 1e9 for kind in _COLUMNS}
        whole = (record["end"] - record["start"]) / 1e9
        self.seconds["compute"] = max(0.0, whole - sum(self.seconds.values()))


@contextmanager
def profiling(folder: Path | None) -> Iterator[None]:
    """Around a job, however it ends."""
    if folder is None:
        yield
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.glob(_RECORDS):
            path.unlink(missing_ok=True)
        (folder / "profile.txt").write_text("")
    except OSError as error:
        raise ValueError(f"--profile needs a folder that it can write to: {error}.") from None
    try:
        yield
    finally:
        say(sum_up(folder))


def sum_up(folder: Path) -> str:
    """Write trace.json and profile.txt from the records in the folder, and return the latter."""
    paths = sorted(folder.glob(_RECORDS), key=lambda path: path.stat().st_mtime)
    records = [json.loads(path.read_text()) for path in paths]
    if not records:
        return "there is no profile: no worker made a strategy and then exited by itself."
    size, generation = records[-1]["size"], records[-1]["generation"]
    current = [record for record in records if record["generation"] == generation]
    current.sort(key=lambda record: record["replicas"])
    processes = [_Process(record) for record in current]
    (folder / "trace.json").write_text(json.dumps({"traceEvents": [*_events(processes)]}))

    lines = ["where the time went, in seconds:", *_table(processes), _verdict(processes)]
    if absent := set(range(size)).difference(*(record["replicas"] for record in current)):
        lines.append(f"There is no record of {name_replicas(absent)}: killed, or on another disk.")
    lines.append(f"Open {folder / 'trace.json'} in Perfetto.")
    (folder / "profile.txt").write_text("\n".join(lines) + "\n")
    return "\n".join(lines)


def _table(processes: list[_Process]) -> Iterator[str]:
    has_saved = any(process.seconds["saving"] for process in processes)
    kinds = _COLUMNS if has_saved else _COLUMNS[:-1]
    width = max(len(process.name) for process in processes)
    yield " " * width + "".join(f"{kind:>16}" for kind in kinds)
    for process in processes:
        seconds = process.seconds
        whole = sum(seconds.values()) or 1
        cells = (f"{seconds[kind]:.2f} ({seconds[kind] / whole:.0%})" for kind in kinds)
        yield process.name.ljust(width) + "".join(f"{cell:>16}" for cell in cells)


def _verdict(processes: list[_Process]) -> str:
    slowest = max(processes, key=lambda process: sum(process.seconds[kind] for kind in _BUSY))
    own, others = slowest.seconds, [each.seconds for each in processes if each is not slowest]
    extra = {k: own[k] - statistics.median(each[k] for each in others or [own]) for k in _BUSY}
    if sum(extra.values()) <= _STRAGGLING * sum(own.values()):
        return "No replica straggles."
    cause = max(extra, key=extra.__getitem__)
    return (
        f"The straggler is {slowest.name}: it was busy {sum(extra.values()):.2f} s longer than the "
        f"others, mostly in {cause}."
    )


def _events(processes: list[_Process]) -> Iterator[dict[str, Any]]:
    """In Chrome's trace format, with microseconds since the first process began."""
    origin = min(each.record["start"] + each.record["offset"] for each in processes)
    for process in processes:
        pid, shift = process.record["replicas"][0] + 1, process.record["offset"] - origin
        yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": process.name}}
        training = [span for thread in process.training_threads for span in thread["spans"]]
        tracks = {"training": [*training, *_gaps(training, process.record["start"])]}
        for number, thread in enumerate(process.record["threads"]):
            if thread["name"].startswith("shoal-"):
                tracks[f"{thread['name']} {number}"] = thread["spans"]
        for tid, (title, spans) in enumerate(tracks.items(), 1):
            place = {"pid": pid, "tid": pid * 1000 + tid}
            yield place | {"ph": "M", "name": "thread_name", "args": {"name": title}}
            for kind, name, start, end in sorted(spans, key=lambda span: (span[2], -span[3])):
                times = {"ts": (start + shift) / 1000, "dur": (end - start) / 1000}
                label = f"{kind}: {name}" if name else kind
                yield place | times | {"ph": "X", "cat": kind, "name": label}


def _gaps(spans: list[Any], start: int) -> Iterator[tuple[str, str, int, int]]:
    for _, _, begins, ends in sorted(spans, key=lambda span: span[2]):
        if begins > start:
            yield "compute", "", start, begins
        start = max(start, ends)
