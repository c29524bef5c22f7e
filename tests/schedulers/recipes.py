"""The manual's recipes as files, and what plain PyTorch makes of the same training."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.utils.data import DataLoader, TensorDataset

from tests.support.harness import ROOT

STEPS = list(range(1, 36))
PATIENCE = 240


def write_recipes(folder):
    """Each fence that names its file in a comment, word for word, with the probe in `train.py`."""
    page = (ROOT / "docs/clusters.md").read_text()
    heading = r"(?:#![^\n]*\n)?# (?:Run with: [^.]* )?(\w+\.\w+)"
    for text, name in re.findall(rf"^```\w+\n({heading}.*?)^```", page, re.M | re.S):
        probe = "import tests.schedulers.probe\n" if name == "train.py" else ""
        (folder / name).write_text(probe + text)


def environment(*libraries):
    """For daemons and jobs. It is built anew, so that nothing in it names a real cluster."""
    paths = [*libraries, ROOT, os.environ["PYTHONPATH"]]
    return {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": ":".join(map(str, paths)),
        "OMP_NUM_THREADS": "1",
        "SHOAL_SECRET": os.environ["SHOAL_SECRET"],
    }


def shell(command, folder, variables, check=True):
    """The output of a command, with its errors."""
    done = subprocess.run(
        command,
        shell=True,
        cwd=folder,
        env=variables | {"PROBE_FOLDER": str(folder)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE,
    )
    assert not check or (done.returncode == 0 and "ShoalWarning" not in done.stdout), done.stdout
    return done.stdout


def wait_until(condition, explain):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.5)


def steps_taken(folder):
    """By replica, as in "2-on-node2"."""
    return {
        path.name.removeprefix("steps-"): list(map(int, path.read_text().split()))
        for path in folder.glob("steps-*")
    }


def assert_trained_as_one_process(run):
    torch.manual_seed(0)
    inputs = torch.randn(101, 8, dtype=torch.float64)
    loader = DataLoader(TensorDataset(inputs, (inputs.sum(1) > 0).long()), 16, shuffle=True)
    model = torch.nn.Linear(8, 2, dtype=torch.float64)
    initial = model.weight.detach().clone()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    for _ in range(5):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    assert not torch.allclose(model.weight, initial, atol=0.1)
    torch.testing.assert_close(final_weights(run), dict(model.state_dict()), rtol=0, atol=1e-12)


def final_weights(run):
    return load_file(run / f"step-{STEPS[-1]:09d}/model.safetensors")
