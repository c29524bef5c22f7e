"""How the pinned values were made: `python -m tests.release.record`, with a release installed.

It writes only what is missing, so a new case can be added, and no recorded one changes.
"""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from tests.release import cases, collectives, resuming, whole_batch

HERE = Path(__file__).parent


def add_missing(path, names, measure):
    """The file has one line for each name."""
    known = json.loads(path.read_text()) if path.exists() else {}
    known |= {name: measure(name) for name in names if name not in known}
    lines = [f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in known.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def result(case):
    return cases.summarise(cases.train(case)[0])


def counts(transport):
    with TemporaryDirectory() as folder:
        return collectives.count(transport, Path(folder))


def stop_and_resume(name):
    resuming.train(name, resuming.FOLDER / name, resuming.STOP)
    with TemporaryDirectory() as scratch:
        return resuming.train(name, shutil.copytree(resuming.FOLDER / name, Path(scratch, name)))


def add_whole_batch_checkpoint(version):
    if (folder := whole_batch.folder_of(version)).exists():
        return
    whole_batch.train(version, folder, stop=whole_batch.STOP)
    (folder / ".lock").unlink(missing_ok=True)
    with TemporaryDirectory() as scratch:
        result = whole_batch.train(version, shutil.copytree(folder, Path(scratch, "run")))
    add_missing(folder / "resumed.json", result, result.get)


if __name__ == "__main__":
    torch.set_num_threads(1)
    add_missing(HERE / "results.json", cases.CASES, result)
    add_missing(resuming.FOLDER / "resumed.json", resuming.ALGORITHMS, stop_and_resume)
    add_missing(HERE / "collectives.json", collectives.TRANSPORTS, counts)
    for version in whole_batch.FORMATS:
        add_whole_batch_checkpoint(version)
