"""Training scripts that are drawn from parts, interrupted, and run again until they finish.

Each must end with the unbroken run's weights, or stop with an error before any wrong step. For the
counts over many, run `python -m tests.support.drawn_scripts 500`.
"""

import os
import random
import re
import runpy
import signal
import sys
import tempfile
import textwrap
import warnings
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch

import shoal
from tests.support.harness import Died, outcomes

ROWS, BATCHES, EPOCHS = 29, 5, 3
CHOICES = {
    "loader": ["plain", "distributed", "named", "per replica"],
    "loop": ["epochs", "epochs", "loader.epoch", "by step", "range"],
    "scheduler": [None, "each step", "after save", "each epoch"],
    "accumulation": [1, 1, 2, 3],
    "second_optimizer": [None, "with the first", "every fourth"],
    "average": [None, "module", "tensors", "module after save"],
    "dropout": [0.0, 0.3],
    "evaluation": [None, "before save", "after save", "each epoch"],
    "is_all_named": [False, True],
    "checkpointers": ["one", "one", "best", "archive", "halves"],
    "every": [1, 2, 5, 7, 1000],
    "background": [False, False, True],
    "replicas": [1, 2, 3],
    "interruption": ["kill", "sigterm", "resize", "exception"],
    "place": ["top", "after backward", "before save", "after save", "in evaluation"],
    "step": range(2, BATCHES * EPOCHS),
}


def draw(seed):
    order = random.Random(seed)
    parts = SimpleNamespace(**{name: order.choice(each) for name, each in CHOICES.items()})
    parts.victim = order.randrange(parts.replicas)
    parts.new_size = order.choice([n for n in (1, 2, 3) if n != parts.replicas])
    if parts.loader == "plain" and parts.loop in ("epochs", "loader.epoch"):
        parts.loop = "by step"
    if parts.loader == "per replica" and parts.interruption == "resize":
        parts.dropout = 0.0  # There each replica draws its own masks.
    if parts.checkpointers == "halves":
        parts.second_optimizer = parts.second_optimizer or "with the first"
    return parts


def source(p):
    """Each line is there if its condition holds."""
    is_split, has_two, halves = (
        p.loader == "per replica",
        p.second_optimizer,
        p.checkpointers == "halves",
    )
    spread = "strategy.distribute_dataset" if is_split else "strategy.distribute"
    named = ["body=body", "optimizer=optimizer", *["head=head"] * (not halves)]
    named += ["data=loader"] * (p.loader == "named")
    if p.is_all_named:
        named += ["scheduler=scheduler"] * bool(p.scheduler)
        named += ["second=second"] * bool(has_two and not halves)
        named += ["average=average"] * ("module" in (p.average or ""))
    settings = f"every={p.every}, background={p.background}, " + ", ".join(named)
    others = {
        "best": "keep=1, model=model",
        "archive": settings,
        "halves": f"every={p.every}, head=head, second=second",
    }.get(p.checkpointers)
    epochs = {
        "epochs": f"loader.epochs({EPOCHS})",
        "loader.epoch": f"range(loader.epoch, {EPOCHS})",
        "by step": f"range(step // {BATCHES}, {EPOCHS})",
        "range": f"range({EPOCHS})",
    }[p.loop]
    step_first = "optimizer.step(); optimizer.zero_grad()"
    step_second = "second.step(); second.zero_grad()"
    evaluate = "if step % 4 == 0:\n    evaluate()"
    lines = [
        (0, "import copy, torch"),
        (0, "from torch import nn, optim"),
        (0, "from torch.utils.data import DataLoader, TensorDataset"),
        (0, "torch.manual_seed(0); torch.set_default_dtype(torch.float64)"),
        (0, f"data = TensorDataset(torch.randn({ROWS}, 4), torch.randn({ROWS}, 2))"),
        (0, "loader, validation = DataLoader(data, 6, shuffle=True), DataLoader(data, 16)"),
        (0, f"loader = {spread}(loader)", p.loader != "plain"),
        (0, f"body = nn.Sequential(nn.Linear(4, 8), nn.Dropout({p.dropout}), nn.Tanh())"),
        (0, "model = nn.Sequential(body, head := nn.Linear(8, 2))"),
        (0, "average = copy.deepcopy(model)", "module" in (p.average or "")),
        (0, "average = [p.detach().clone() for p in model.parameters()]", p.average == "tensors"),
        (0, f"optimizer = optim.Adam({'body' if has_two else 'model'}.parameters(), 0.02)"),
        (0, "second = optim.SGD(head.parameters(), 0.05, momentum=0.9)", has_two),
        (0, "strategy.prepare(model)" if is_split else "strategy.distribute(model)"),
        (0, "scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.9**n)", p.scheduler),
        (0, "def averages():"),
        (1, "return average", p.average == "tensors"),
        (1, "return [*average.parameters()]" if p.average else "return []"),
        (0, "def update_average():"),
        (1, "for old, new in zip(averages(), model.parameters()): old.data.lerp_(new.data, 0.2)"),
        (0, "@torch.no_grad()\ndef evaluate():"),
        (1, "model.eval()"),
        (1, "for x, y in validation: model(x); reach('in evaluation', step)"),
        (1, "model.train(); note_evaluation(step)"),
        (0, f"last = Checkpointer(strategy, folder / 'last', {settings})"),
        (0, f"other = Checkpointer(strategy, folder / 'other', {others})", others),
        (0, "other.restore()", halves),
        (0, "step = last.restore()"),
        (0, f"for epoch in {epochs}:"),
        (1, "for x, y in loader:"),
        (2, "step += 1; reach('top', step)"),
        (2, "(model(x) - y).square().mean().backward(); reach('after backward', step)"),
        (2, f"if step % {p.accumulation} == 0:"),
        (3, step_first),
        (3, step_second, has_two == "with the first"),
        (3, "scheduler.step()", p.scheduler == "each step"),
        (3, "update_average()", p.average in ("module", "tensors")),
        (2, f"if step % 4 == 0: {step_second}", has_two == "every fourth"),
        (2, "note_weights(step, model.parameters())"),
        (2, evaluate, p.evaluation == "before save"),
        (2, "reach('before save', step)"),
        (2, "if step % 3 == 0: other.save(step)", p.checkpointers == "best"),
        (2, "other.save(step)", p.checkpointers in ("archive", "halves")),
        (2, "last.save(step)"),
        (2, "reach('after save', step)", p.place == "after save"),
        (2, "scheduler.step()", p.scheduler == "after save"),
        (2, "update_average()", p.average == "module after save"),
        (2, evaluate, p.evaluation == "after save"),
        (1, "scheduler.step()", p.scheduler == "each epoch"),
        (1, "evaluate()", p.evaluation == "each epoch"),
        (0, "note_weights('end', [*model.parameters(), *averages()])"),
    ]  # fmt: skip
    kept = [textwrap.indent(text, "    " * depth) for depth, text, *holds in lines if all(holds)]
    return "\n".join(kept) + "\n"


class Interrupted(Exception):
    pass


class Unsaved:
    def __init__(self, *args, **objects):
        self.restore, self.save = int, lambda step, force=False: None


class Counted:
    """A plain loader, with the count of epochs that Shoal's have."""

    epoch, epochs = 0, range

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


class PlainTorch:
    is_chief = True

    def distribute(self, thing):
        return Counted(thing) if isinstance(thing, torch.utils.data.DataLoader) else thing


def _run(parts, folder, size, is_interrupted=False, is_oracle=False):
    """What became of each replica. The chief leaves its weights, step by step, in `folder`."""

    def job():
        is_plain = is_oracle and parts.loader != "per replica"
        strategy = PlainTorch() if is_plain else shoal.auto_strategy()

        def note_weights(step, weights):
            if strategy.is_chief:
                flat = torch.cat([each.detach().flatten() for each in weights]).tolist()
                os.write(log, f"{(step, flat)}\n".encode())

        def note_evaluation(step):
            note_weights(f"evaluated {step}", [torch.zeros(1)])

        def reach(place, step):
            nonlocal is_interrupted
            is_there = place == parts.place or (place == "top" and step > parts.step + 4)
            if is_interrupted and is_there and step >= parts.step:
                is_interrupted = False
                if parts.interruption == "resize":
                    strategy.resize(parts.new_size)
                elif strategy.replica_id == parts.victim:
                    if parts.interruption == "exception":
                        raise Interrupted
                    how = signal.SIGKILL if parts.interruption == "kill" else signal.SIGTERM
                    os.kill(os.getpid(), how)

        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        given = {"strategy": strategy, "folder": folder, "reach": reach}
        given |= {"note_weights": note_weights, "note_evaluation": note_evaluation}
        given |= {"Checkpointer": Unsaved if is_oracle else shoal.Checkpointer}
        try:
            runpy.run_path(str(folder.parent / "train.py"), given, "__main__")
        except SystemExit as leaving:
            return leaving.code
        except Interrupted:
            os._exit(1)
        return 0

    folder.mkdir(exist_ok=True)
    (mailbox := folder / "mailbox").write_bytes(b"")
    return outcomes(size, job, env=lambda rank: {"SHOAL_MAILBOX": str(mailbox)})


def _logged(folder):
    lines = (folder / "log").read_text().splitlines()
    return [(step, torch.tensor(flat, dtype=torch.float64)) for step, flat in map(eval, lines)]


class Outcome(NamedTuple):
    verdict: str  # "exact", "refused" or "wrong"
    detail: str = ""


def judge(parts, root):
    (root / "train.py").write_text(source(parts))
    size = parts.replicas if parts.loader == "per replica" else 1
    assert _run(parts, root / "unbroken", size, is_oracle=True) == [0] * size
    expected = dict(_logged(root / "unbroken"))

    results = _run(parts, root / "broken", parts.replicas, is_interrupted=True)
    tolerated = (int, Died, shoal.ReplicaLostError)
    if odd := [each for each in results if not isinstance(each, tolerated)]:
        return Outcome("wrong", f"the first run raised {odd[0]!r} {odd[0].__notes__[-1]}")
    if results != [0] * parts.replicas:
        size = parts.new_size if parts.interruption == "resize" else parts.replicas
        results = _run(parts, root / "broken", size)
    logged = _logged(root / "broken")
    for step, weights in logged:
        if step not in expected or not torch.allclose(weights, expected[step], 1e-9, 1e-9):
            return Outcome("wrong", f"at step {step}")
    if refusals := [each for each in results if isinstance(each, shoal.CheckpointError)]:
        return Outcome("refused", str(refusals[0]))
    if odd := [each for each in results if each != 0]:
        return Outcome(
            "wrong", f"the second run gave {odd[0]!r} {getattr(odd[0], '__notes__', '')}"
        )
    missed = expected.keys() - dict(logged).keys()
    return Outcome("wrong", f"it skipped {missed}") if missed else Outcome("exact")


def main(count, first=0):
    tally = Counter()
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as root:
            verdict, detail = judge(parts := draw(seed), Path(root))
        tally[
            verdict,
            re.sub(r"[0-9]+", "N", detail.replace(root, ""))[:110] if verdict == "refused" else "",
        ] += 1
        if verdict == "wrong":
            print(seed, detail, vars(parts), flush=True)
    for (verdict, reason), number in sorted(tally.items()):
        print(number, verdict, reason)


if __name__ == "__main__":
    from tests.support import drawn_scripts

    drawn_scripts.main(*map(int, sys.argv[1:]))
