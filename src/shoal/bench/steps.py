"""The commands that time a special kind of step: backend, threads, profile and embedding."""

import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from types import FunctionType
from typing import Annotated, Any

import torch
import torch.distributed as dist
import typer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from shoal import (
    MirroredStrategy,
    MultiWorkerMirroredStrategy,
    ParameterServerStrategy,
    allow,
    launch,
)
from shoal.base import timeline
from shoal.bench import jobs
from shoal.bench.contenders import Contender, Setup, leaving_torch_group
from shoal.bench.options import Json, Replicas, Rounds, Seconds, SimpleModels
from shoal.bench.report import Chart, Comparisons, duration, quartiles
from shoal.bench.timing import Samples, compare
from shoal.bench.workloads import SIMPLE, build_for_training, choose, find, train_step

_EMBEDDING_WIDTH = 32


def backend(
    replicas: Replicas = 2,
    rounds: Rounds = 9,
    seconds: Seconds = 0.5,
    model: SimpleModels = None,
    tuned: Annotated[bool, typer.Option(help="Use bucket views and a static graph.")] = False,
) -> Chart:
    """A DDP step on the "shoal" backend, beside the same step on Gloo."""
    measure = partial(measure_backend, tuned=tuned, rounds=rounds, seconds=seconds)
    cases = {name: launch(measure, replicas, (name,))[0] for name in choose(model, SIMPLE)}
    title = f"A {'tuned' if tuned else 'stock'} DDP step on {replicas} replicas"
    return Comparisons(title, "model", cases).show()


@leaving_torch_group()
def measure_backend(workload: str, tuned: bool, rounds: int, seconds: float) -> Samples:
    strategy, steps = MultiWorkerMirroredStrategy(["cpu"]), {}
    dist.init_process_group("shoal")
    for who, group in {"Shoal": dist.group.WORLD, "Gloo": dist.new_group(backend="gloo")}.items():
        model, optimizer, x, y = build_for_training(workload, dist.get_rank())
        model = nn.parallel.DistributedDataParallel(
            model, process_group=group, gradient_as_bucket_view=tuned, static_graph=tuned
        )
        steps[who] = partial(train_step, model, optimizer, x, y, find(workload).clips)
    return compare(strategy, steps, rounds, seconds)


def threads(replicas: Replicas = 2, rounds: Rounds = 9, seconds: Seconds = 0.5) -> Chart:
    """Replicas in one process: wide-mlp beside tuned DDP, and the cost of an empty `run`."""
    steps, empty_runs = launch(_measure_threads, replicas, (Setup("wide-mlp"), rounds, seconds))[0]
    title = f"A training step on {replicas} concurrent threads"
    chart = Comparisons(title, "model", {"wide-mlp": steps}).show()
    for mode, times in empty_runs.items():
        print(f"An empty run, {mode}: {duration(quartiles(times)[1])}")
    return chart


@leaving_torch_group()
def _measure_threads(setup: Setup, rounds: int, seconds: float) -> tuple[Samples, Samples]:
    """The chief runs every replica as a thread, while the other processes sleep."""
    strategy = MultiWorkerMirroredStrategy(["cpu"])
    dist.init_process_group("gloo")
    allow("same_rows")  # Threads share one batch here.
    devices = [f"cpu:{index}" for index in range(strategy.num_replicas)]
    turns, threads = MirroredStrategy(devices), MirroredStrategy(devices, concurrent=True)
    contenders: dict[str, Callable[[], object]] = {
        "threads": partial(threads.run, Contender(threads, setup, "Shoal").step),
        "taking turns": partial(turns.run, lambda: None),
        "concurrent": partial(MirroredStrategy(devices, concurrent=True).run, lambda: None),
    }
    if not strategy.is_chief:
        contenders = dict.fromkeys(contenders, lambda: None)
    steps = {"threads": contenders.pop("threads"), "DDP": Contender(strategy, setup, "DDP").step}
    stepping = compare(strategy, steps, rounds, seconds)
    return stepping, compare(strategy, contenders, rounds, seconds / 5)


def profile(
    replicas: Replicas = 2,
    rounds: Rounds = 401,
    seconds: Seconds = 0.001,
    model: SimpleModels = None,
) -> Chart:
    """A step from a DataLoader under `shoal run --profile`, beside the same step without it."""
    words, cases = jobs.launcher_words("Shoal", replicas), {}
    for name in choose(model, SIMPLE):
        measure = partial(_measure_profiling, name, rounds, seconds)
        cases[name] = jobs.call([words], replicas, measure, SHOAL_PROFILE=".")
    return Comparisons(f"A profiled step on {replicas} replicas", "model", cases).show()


def _measure_profiling(workload: str, rounds: int, seconds: float) -> Samples:
    """Two jobs would differ by more than recording costs, so one job turns it on and off."""
    strategy, steps = MultiWorkerMirroredStrategy(["cpu"]), 10 if workload == "small-mlp" else 1
    model, optimizer, inputs, targets = build_for_training(workload, seed=0)
    model, optimizer = strategy.prepare(model, optimizer)
    shares: Any = [(inputs, targets)] * (steps * strategy.num_replicas)
    loader = DataLoader(shares, strategy.num_replicas, collate_fn=lambda own: own[0])
    batches, timed = strategy.distribute_dataset(loader), _timed_functions()
    clips = find(workload).clips
    timeline.MOST_SPANS = sys.maxsize  # A full trace takes no more spans, and would be cheaper.

    def epoch(records: bool) -> None:
        for owner, name, fn in timed:
            setattr(owner, name, fn if records else fn.__wrapped__)
        for x, y in batches:
            train_step(model, optimizer, x, y, clips)

    contenders = {"profiled": partial(epoch, True), "plain": partial(epoch, False)}
    calls = compare(strategy, contenders, rounds, seconds)
    return {name: [t / steps for t in times] for name, times in calls.items()}


def _timed_functions() -> list[tuple[object, str, Any]]:
    """Every wrapper that `timeline.timed` made, with the module or class and name that hold it."""
    modules = [module for name, module in sys.modules.items() if name.startswith("shoal.")]
    classes = {
        each for module in modules for each in vars(module).values() if isinstance(each, type)
    }
    return [
        (owner, name, fn)
        for owner in (*modules, *classes)
        for name, fn in vars(owner).items()
        if isinstance(fn, FunctionType) and fn.__code__.co_filename == timeline.__file__
        if hasattr(fn, "__wrapped__")
    ]


def embedding(
    replicas: Annotated[int, typer.Option("-n", "--replicas", min=1, help="Workers to start.")] = 1,
    rounds: Rounds = 9,
    seconds: Seconds = 0.2,
    rows: Annotated[
        list[int] | None, typer.Option(min=1, help="In a table. [default: 10000, 1000000]")
    ] = None,
    touched: Annotated[
        list[int] | None, typer.Option(min=1, help="Rows that a step uses. [default: 100, 10000]")
    ] = None,
    as_json: Json = False,
) -> Chart:
    """A parameter-server step on a sparse embedding, by the table's rows and the rows touched."""
    rows, touched = rows or [10_000, 1_000_000], touched or [100, 10_000]
    if max(touched) > min(rows):
        raise ValueError(
            f"A step cannot touch {max(touched):,} rows of {min(rows):,}. Lower `--touched`."
        )
    results = launch(_measure_embedding, replicas, (rows, touched, rounds, seconds), ps=1)[0]
    title = f"A server step on an embedding {_EMBEDDING_WIDTH} wide"
    chart = Comparisons(title, "rows touched", {f"{n:,}": each for n, each in results.items()})
    if not as_json:
        return chart.show()
    steps = [
        {"rows": size, "touched": count, "step_seconds": quartiles(samples[f"{size:,} rows"])[1]}
        for count, samples in results.items()
        for size in rows
    ]
    print(json.dumps({"width": _EMBEDDING_WIDTH, "steps": steps}, indent=2))
    return chart


def _measure_embedding(
    sizes: list[int], touched: list[int], rounds: int, seconds: float
) -> dict[int, Samples]:
    """For each number of rows touched, the tables in turns."""
    strategy, tables, results = ParameterServerStrategy(["cpu"]), {}, {}
    torch.manual_seed(strategy.replica_id)
    for rows in sizes:
        table = nn.Embedding(rows, _EMBEDDING_WIDTH, sparse=True)
        tables[rows] = strategy.prepare(table, torch.optim.SGD(table.parameters(), lr=0.01))

    def step(table: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterator[Tensor]) -> None:
        optimizer.zero_grad()
        table(next(batches)).square().mean().backward()
        optimizer.step()

    for count in touched:
        steps = {}
        for rows, prepared in tables.items():
            # Distinct rows from all over the table, so that a big one cannot stay in the cache.
            batches = cycle(torch.randperm(rows)[: rows - rows % count].split(count))
            steps[f"{rows:,} rows"] = partial(step, *prepared, batches)
        results[count] = compare(strategy, steps, rounds, seconds)
    return results
