"""python -m benchmarks.results [FILE] prints what was measured, as a table in Markdown.

The file has a line of JSON for each time that a task was run in a way. The last one counts.
"""

import json
import sys
from pathlib import Path
from statistics import median

DEFAULT_FILE = Path("build/wide.jsonl")
_PEERS = ("DDP", "FSDP2", "parts", "one")


def append(file, way, task, **found):
    result = {"way": way, "task": task, **found}
    with file.open("a") as lines:
        print(json.dumps(result), file=lines)
    cells = [f"{heading}: {cell}" for heading, cell in _cells(result).items()]
    print(task, *cells or [f"{way}: {result['error']}"], sep="; ", flush=True)


def read(file):
    """The results, by way and task."""
    results = map(json.loads, file.read_text().splitlines())
    return {(result["way"], result["task"]): result for result in results}


def table(results):
    """A row for each task, from the smallest. A cell has Shoal's speed over each of its peers."""
    sizes = {task: each["parameters"] for (_, task), each in results.items() if "seconds" in each}
    ways = {heading: way for (way, _), each in results.items() for heading in _cells(each)}
    failed = [key for key, result in results.items() if "error" in result]
    rows = [["Model", "Parameters", *ways], ["-"] * (2 + len(ways))]
    for task in sorted(sizes, key=sizes.get):
        cells = (_cells(results.get((way, task), {})).get(it, "") for it, way in ways.items())
        rows.append([task, f"{sizes[task] / 1e6:.1f} M", *cells])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join(lines + [f"\n{task} failed under {way}." for way, task in failed])


def _cells(result):
    """By heading, for each of Shoal's contenders. A ratio is the median of those of the rounds."""
    seconds = result.get("seconds", {})
    peers, ours = [who for who in seconds if who in _PEERS], [w for w in seconds if w not in _PEERS]

    def speed(who, peer):
        return median(theirs / own for own, theirs in zip(seconds[who], seconds[peer], strict=True))

    cells = {}
    for who in ours:
        name = f"{result['way']}, {who}" if len(ours) > 1 else result["way"]
        heading = f"{name}, over {' / '.join(peers)}"
        cells[heading] = " / ".join(f"{speed(who, peer):.2f}" for peer in peers)
    return cells


if __name__ == "__main__":
    print(table(read(Path(sys.argv[1]) if sys.argv[1:] else DEFAULT_FILE)))
