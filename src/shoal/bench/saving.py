"""The benchmarks of checkpoints: save, checkpoints and ready."""

import gc
import itertools
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import psutil
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset
from typer import Option

from shoal import Checkpointer, Strategy
from shoal.bench.report import Comparisons, Results, spread, table
from shoal.bench.runner import Runner, benchmark
from shoal.bench.timing import Samples, peak_bytes, take_turns
from shoal.bench.workloads import find, trainee

_TENSOR_BYTES = 1 << 22


@benchmark(fewest_replicas=1, replicas=2, rounds=9)
def save(
    runner: Runner,
    megabytes: Annotated[int, Option(min=1, help="Of weights and Adam's state.")] = 1000,
    folder: Annotated[Path, Option(exists=True, file_okay=False, help="To write in.")] = Path(),
) -> Results:
    """How long a checkpoint holds training, beside torch.save."""
    with TemporaryDirectory(prefix="shoal-bench-", dir=folder) as root:
        samples, copies = runner.job(_time_holds, megabytes * 10**6, runner.rounds, Path(root))
    note = f"Saving in the background added {copies:.2f} copies of the state to peak memory."
    title = f"A save on {runner.replicas} replicas"
    return Comparisons(title, "state", {f"{megabytes} MB": samples}, notes=[note])


def _time_holds(strategy: Strategy, nbytes: int, rounds: int, root: Path) -> tuple[Samples, float]:
    """How long each way of saving holds training; and the copies that a background save needs.

    Each writes a new file and drops an old one, outside the time where it can. Only Shoal flushes.
    """
    count = max(1, round(nbytes / 3 / _TENSOR_BYTES))  # Adam keeps two more of each.
    model = nn.ParameterList([torch.randn(_TENSOR_BYTES // 4) for _ in range(count)])
    model, optimizer = strategy.prepare(model, torch.optim.Adam(model.parameters(), fused=True))
    torch.stack([parameter.sum() for parameter in model]).sum().backward()
    optimizer.step()
    steps, options = itertools.count(1), dict[str, Any](keep=1, m=model, o=optimizer)
    behind = Checkpointer(strategy, root / "behind", background=True, **options)
    blocking = Checkpointer(strategy, root / "blocking", **options)

    def hold(who: str) -> float:
        strategy.barrier()
        start = time.perf_counter()
        if who != "torch.save":
            (behind if who == "background" else blocking).save(next(steps))
        elif strategy.is_chief:
            torch.save([model.state_dict(), optimizer.state_dict()], root / "torch.pt")
        strategy.barrier()
        seconds = time.perf_counter() - start
        behind.wait()
        (root / "torch.pt").unlink(missing_ok=True)
        return seconds

    hold("blocking")  # This maps the optimizer's state, which counts as memory.
    before = psutil.Process().memory_info().rss
    samples = take_turns(("background", "torch.save", "blocking"), rounds, hold)
    return samples, strategy.reduce("sum", peak_bytes() - before) / (3 * count * _TENSOR_BYTES)


@benchmark(fewest_replicas=1, replicas=1, rounds=9)
def checkpoints(
    runner: Runner,
    layers: Annotated[int, Option(min=1, help="Each has 8 tensors, with Adam's.")] = 200,
    kept: Annotated[int, Option(min=1, help="Steps in the full folder.")] = 1000,
    shard: Annotated[bool, Option(help="Shard the model.")] = False,
) -> Results:
    """The CPU time of a save and a restore, with ten times the layers and with many steps kept."""

    def filled(strategy: Strategy, folder: Path, layers: int, keep: int) -> Checkpointer:
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
        optimizer = torch.optim.Adam(strategy.distribute(model, shard=shard).parameters())
        model(torch.ones(8, 4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        checkpointer = Checkpointer(strategy, folder, keep=keep, m=model, o=optimizer)
        checkpointer.save(keep)
        for step in range(1, keep) if strategy.is_chief else ():  # Far quicker than saving each.
            saved, copy = folder / f"step-{keep:09d}", folder / f"step-{step:09d}"
            shutil.copytree(saved, copy, copy_function=os.link)
        return checkpointer

    def measure(strategy: Strategy, root: Path) -> dict[str, Samples]:
        def cpu_seconds(call: Callable[..., object], *args: int) -> float:
            gc.collect()  # Or one case would pay for another's garbage.
            strategy.barrier()
            start = time.process_time()
            call(*args)
            return time.process_time() - start

        cases = {
            f"{layers} layers": filled(strategy, root / "usual", layers, 1),
            f"{10 * layers} layers": filled(strategy, root / "deep", 10 * layers, 1),
            f"{kept} steps kept": filled(strategy, root / "full", layers, kept),
        }
        rounds, steps = runner.rounds, itertools.count(kept + 1)
        return {
            "save": take_turns(cases, rounds, lambda c: cpu_seconds(cases[c].save, next(steps))),
            "restore": take_turns(cases, rounds, lambda c: cpu_seconds(cases[c].restore)),
        }

    with TemporaryDirectory(prefix="shoal-bench-") as root:
        cases = runner.job(measure, Path(root))
    return Comparisons(f"The chief's CPU time on {runner.replicas} replicas", "call", cases)


@benchmark(replicas=2)
def ready(
    runner: Runner,
    steps: Annotated[int, Option(min=2, help="To time, in each loop.")] = 400,
    model: Annotated[str, Option(help="As for `train`.")] = "wide-mlp",
) -> Results:
    """What being ready for a death adds to a `save` that is not due, as a part of a step."""
    find(model)
    rows, loops = {}, runner.job(lambda strategy: dict(_time_saves(strategy, model, steps)))
    for loop, samples in loops.items():
        saves, bare_saves, totals = map(torch.tensor, samples.values())
        parts = {"whole save, %": saves, "being ready, %": saves - bare_saves}
        rows[loop] = {name: spread((100 * part / totals).tolist()) for name, part in parts.items()}
    caption = "Medians over steps, with quartiles. A bare save only agrees on whether to stop."
    title = f"Being ready to save {model} on {runner.replicas} replicas"
    return Comparisons(title, "loop", loops, notes=[table("Of a step", "loop", rows, caption)])


def _time_saves(strategy: Strategy, workload: str, steps: int) -> Iterator[tuple[str, Samples]]:
    """Each save is timed where it stands, just after a step has emptied the caches.

    Every other one is bare: it takes no snapshot. The time is the CPU's, which a busy machine
    disturbs less than the clock's.
    """
    for loop in ("per-replica", "whole-batch"):
        own = trainee(workload, strategy.replica_id)
        x, y = strategy.gather(own.batch)
        torch.manual_seed(0)
        # Each row has its targets, which in a language model are one a token.
        rows = ConcatDataset[Any]([TensorDataset(x, y.view(len(x), -1))] * (steps // 2 * 2))
        batches: Any = DataLoader(rows, len(x), shuffle=True)
        if loop == "whole-batch":
            own.model, batches = strategy.distribute(own.model), strategy.distribute(batches)
        else:
            own, batches = own.prepare(strategy), strategy.distribute_dataset(batches)
        schedule, times = torch.optim.lr_scheduler.LinearLR(own.optimizer), []
        objects: Any = {"model": own.model, "optimizer": own.optimizer, "schedule": schedule}
        with TemporaryDirectory(prefix="shoal-bench-") as folder:
            checkpointer = Checkpointer(strategy, folder, every=steps + 1, **objects, data=batches)
            checkpointer.save(0)
            rescue = checkpointer._saver.rescue  # The first save made it.
            for step, (x, y) in enumerate(batches, 1):
                checkpointer._saver.rescue = rescue if step % 2 else None
                began = time.process_time()
                own(x, y.flatten())
                schedule.step()
                stepped = time.process_time()
                checkpointer.save(step)
                times.append([time.process_time() - stepped, stepped - began])
        saves, totals = strategy.all_reduce(torch.tensor(times), "mean").T.tolist()
        yield loop, {"save": saves[::2], "bare save": saves[1::2], "step": totals[::2]}
