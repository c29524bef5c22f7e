"""Counting the collectives of a steady step, in the trace that `shoal run --profile` writes.

Run as a worker, this module trains each loop, and marks off one step of it by reducing `MARK`.
"""

import json
import sys

import torch

import shoal
from tests.release.cases import LOOPS
from tests.support.harness import ROOT, execute

TRANSPORTS = ("shm", "gloo")
MARK = torch.zeros(1, dtype=torch.int8)  # No step reduces such a tensor.


def count(transport, folder):
    """For each loop, how many collectives the chief makes in a steady step."""
    worker = ("-m", "tests.release.collectives", transport)
    done = execute("shoal", "run", "-n", 2, "--profile", folder, *worker, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    chief = min(event["pid"] for event in events)
    spans = [e for e in events if e["pid"] == chief and e.get("cat") in ("exchange", "waiting")]
    names = [span["name"] for span in _outermost(spans)]
    marks = [index for index, name in enumerate(names) if "all_reduce(int8" in name]
    steps = zip(LOOPS, marks[::2], marks[1::2], strict=True)
    return {loop: stop - start - 1 for loop, start, stop in steps}


def _outermost(spans):
    """A collective's span may hold others, such as its wait for a latecomer."""
    end = -1
    for span in sorted(spans, key=lambda span: (span["ts"], -span["dur"])):
        if span["ts"] >= end:
            end = span["ts"] + span["dur"]
            yield span


if __name__ == "__main__":
    strategy = shoal.auto_strategy(transport=sys.argv[1])
    for _, batches, step in [loop.prepare(strategy) for loop in LOOPS.values()]:
        for batch in batches:
            step(batch)
        second_epoch = iter(batches)
        step(next(second_epoch))
        strategy.all_reduce(MARK)
        step(next(second_epoch))
        strategy.all_reduce(MARK)
        for batch in second_epoch:
            step(batch)
