"""The commands. Each checks its options, measures, prints, and returns what `--plot` draws."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from shoal import GradientMonitor, ShoalError, launch
from shoal.bench import (
    backend,
    collectives,
    embedding,
    epoch,
    jobs,
    mpi,
    profiling,
    report,
    restart,
    saving,
    soak,
    training,
)
from shoal.bench.charts import Chart, Comparisons, MemoryCurve, duration
from shoal.bench.network import two_hosts
from shoal.bench.setup import ALGORITHMS, Setup
from shoal.bench.workloads import MLPS, OPTIMIZERS, STANDARD, WORKLOADS, find

Replicas = Annotated[int, typer.Option("-n", "--replicas", min=2, help="Processes to start.")]
Rounds = Annotated[int, typer.Option(min=1, help="Turns that each contender gets.")]
Models = Annotated[
    list[str] | None,
    typer.Option(
        help=f"One of {', '.join(WORKLOADS)}; or module:function, which returns a model, "
        f"inputs and targets. [default: {', '.join(STANDARD)}]"
    ),
]
Seconds = Annotated[float, typer.Option(min=0.001, help="The length of a turn.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]


def _choose_models(names: list[str] | None) -> list[str]:
    for name in names or ():
        find(name)  # Fail before any process starts.
    return names or list(STANDARD)


def bench_standard() -> list[Chart]:
    try:
        has_mpi = bool(mpi.library_version())
    except ShoalError as error:
        print(f"Leaving MPI out. {error}", file=sys.stderr)
        has_mpi = False
    return [*bench_collectives(with_mpi=has_mpi), *bench_train()]


def bench_collectives(
    replicas: Replicas = 2,
    rounds: Rounds = 9,
    seconds: Seconds = 0.1,
    max_bytes: Annotated[int, typer.Option(min=4, help="The largest size to try.")] = 64 << 20,
    with_mpi: Annotated[
        bool, typer.Option("--mpi", help="Add MPI. It needs mpi4py and mpiexec.")
    ] = False,
) -> list[Chart]:
    """All-reduce of float32, beside Gloo and MPI."""
    title = f"All-reduce on {replicas} replicas"
    title += f" ({mpi.library_version()})" if with_mpi else ""
    measure = partial(collectives.measure, max_bytes, rounds, seconds, with_mpi)
    results = mpi.launch(measure, replicas) if with_mpi else launch(measure, replicas)[0]
    return [report.comparisons(Comparisons(title, "size", results))]


def bench_train(
    replicas: Replicas = 2,
    rounds: Annotated[
        int | None,
        typer.Option(
            min=1, help="Turns that each contender gets. [default: 9; 5 with a link or a straggler]"
        ),
    ] = None,
    seconds: Annotated[
        float | None,
        typer.Option(min=0.001, help="The length of a turn. [default: 0.5, or 50 T if longer]"),
    ] = None,
    model: Models = None,
    optimizer: Annotated[str, typer.Option(help=f"One of {', '.join(OPTIMIZERS)}.")] = "adamw",
    algorithm: Annotated[
        str,
        typer.Option(
            help=f"One of {', '.join(ALGORITHMS)}. As in local:16, local and diloco take a period, "
            "and adaptive the step of its change."
        ),
    ] = "sync",
    fuse: Annotated[bool, typer.Option(help="Send tensors together (sync and pair).")] = True,
    transport: Annotated[str | None, typer.Option(help="One of auto, shm, gloo.")] = None,
    hierarchical: Annotated[bool, typer.Option(help="Add up within each host first.")] = True,
    compression: Annotated[str | None, typer.Option(help="bf16, between hosts.")] = None,
    monitor: Annotated[bool, typer.Option(help="Add a contender with a GradientMonitor.")] = False,
    monitor_every: Annotated[
        int | None, typer.Option(min=1, help="Steps to a measurement. It implies --monitor.")
    ] = None,
    straggler: Annotated[
        float,
        typer.Option(min=0, metavar="T", help="Replicas sleep T seconds a step, and the last 4 T."),
    ] = 0,
    link: Annotated[
        str | None,
        typer.Option(
            metavar="RATE",
            help="Split the replicas between two network namespaces, joined at a rate such as "
            "1gbit. It needs root.",
        ),
    ] = None,
    memory: Annotated[
        bool | None,
        typer.Option(
            help="Also measure memory, in a job for each. [default: unless there is a link, a "
            "straggler, a monitor or a server]"
        ),
    ] = None,
    as_json: Json = False,
) -> list[Chart]:
    """A training step, beside tuned DDP and the limit: the same step with no communication."""
    common = Setup(
        optimizer=optimizer,
        algorithm=algorithm,
        fuse=fuse,
        transport=transport,
        hierarchical=hierarchical,
        compression=compression,
        monitor_every=monitor_every or (GradientMonitor().every if monitor else None),
        straggler_seconds=straggler,
        link=link,
    )
    if link and replicas % 2:
        raise ValueError(f"Two hosts cannot share {replicas} replicas evenly. Give an even `-n`.")
    if memory and (link or common.servers):
        raise ValueError("Memory is measured on one host with no server. Leave `--memory` out.")
    if memory is None:
        memory = not (link or straggler or common.monitor_every or common.servers)
    rounds = rounds or (5 if link or straggler else 9)
    seconds = seconds or max(0.5, 50 * straggler)

    results, memories = {}, {}
    for name in _choose_models(model):
        setup = replace(common, workload=name)
        args = (setup, rounds, seconds)
        if link:
            with two_hosts(link) as hosts:
                listed = ",".join(f"{host.address}:{replicas // 2}" for host in hosts)
                run = [*jobs.SHOAL_RUN, "--hosts", listed, "--interface", hosts[0].interface]
                commands = [[*host.prefix, *run] for host in hosts]
                results[name] = jobs.call(commands, replicas, partial(training.measure, *args))
        else:
            results[name] = launch(training.measure, replicas, args, ps=setup.servers)[0]
        if memory:
            memories[name] = {
                who: training.Memory.total(launch(training.memory, replicas, (setup, who)))
                for who in ("Shoal", "DDP")
            }
    return [report.training(common, replicas, results, memories, as_json)]


def bench_epoch(
    replicas: Replicas = 2,
    rounds: Rounds = 7,
    model: Annotated[str, typer.Option(help=f"One of {', '.join(MLPS)}.")] = "small-mlp",
    rows: Annotated[int, typer.Option(min=1, help="Of synthetic data.")] = 60_000,
    workers: Annotated[int, typer.Option(min=0, help="Of each replica's DataLoader.")] = 0,
) -> list[Chart]:
    """A job of one epoch, from launch to exit, beside torchrun with tuned DDP."""
    if model not in MLPS:
        raise ValueError(f"An epoch trains an MLP, not {model!r}. Use one of {', '.join(MLPS)}.")
    results = epoch.measure(MLPS[model], rows, workers, replicas, rounds)
    title = f"An epoch of {model} on {replicas} replicas: {rows:,} rows, {workers} loader workers"
    return [report.comparisons(Comparisons(title, "span", results))]


def bench_soak(
    replicas: Replicas = 2,
    steps: Annotated[int, typer.Option(min=2, help="The first tenth is a warm-up.")] = 100_000,
) -> list[Chart]:
    """Memory over a long run of small-mlp, from a DataLoader."""
    samples = launch(soak.measure, replicas, (steps,))[0]
    chart = MemoryCurve(f"{steps:,} steps of small-mlp on {replicas} replicas", samples)
    return [report.memory_curve(chart)]


def bench_profile(
    replicas: Replicas = 2, rounds: Rounds = 401, seconds: Seconds = 0.001, model: Models = None
) -> list[Chart]:
    """A step from a DataLoader under `shoal run --profile`, beside the same step without it."""
    results = {}
    for name in _choose_models(model):
        measure = partial(profiling.measure, name, rounds, seconds)
        words = jobs.launcher_words("Shoal", replicas)
        results[name] = jobs.call([words], replicas, measure, SHOAL_PROFILE=".")
    title = f"A profiled step on {replicas} replicas"
    return [report.comparisons(Comparisons(title, "model", results))]


def bench_embedding(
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
) -> list[Chart]:
    """A parameter-server step on a sparse embedding, by the table's rows and the rows touched."""
    rows, touched = rows or [10_000, 1_000_000], touched or [100, 10_000]
    if max(touched) > min(rows):
        raise ValueError(
            f"A step cannot touch {max(touched):,} rows of {min(rows):,}. Lower `--touched`."
        )
    results = launch(embedding.measure, replicas, (rows, touched, rounds, seconds), ps=1)[0]
    return [report.embedding(results, as_json)]


def bench_threads(
    replicas: Replicas = 2, rounds: Rounds = 9, seconds: Seconds = 0.5
) -> list[Chart]:
    """Replicas in one process: wide-mlp beside tuned DDP, and the cost of an empty `run`."""
    results = launch(training.measure_threads, replicas, ("wide-mlp", rounds, seconds))[0]
    title = f"A training step on {replicas} concurrent threads"
    chart = report.comparisons(Comparisons(title, "model", {"wide-mlp": results["step"]}))
    for mode in results["run"].seconds:
        print(f"An empty run, {mode}: {duration(results['run'].median(mode))}")
    return [chart]


def bench_backend(
    replicas: Replicas = 2,
    rounds: Rounds = 9,
    seconds: Seconds = 0.5,
    model: Models = None,
    tuned: Annotated[bool, typer.Option(help="Use bucket views and a static graph.")] = False,
) -> list[Chart]:
    """A DDP step on the "shoal" backend, beside the same step on Gloo."""
    results = {
        name: launch(backend.measure, replicas, (name, tuned, rounds, seconds))[0]
        for name in _choose_models(model)
    }
    title = f"A {'tuned' if tuned else 'stock'} DDP step on {replicas} replicas"
    return [report.comparisons(Comparisons(title, "model", results))]


def bench_restart(replicas: Replicas = 2, rounds: Rounds = 7) -> list[Chart]:
    """From killing a worker to the next step, beside torchrun with DDP and torch.save."""
    title = f"From a kill to the next step on {replicas} replicas"
    result = restart.measure(replicas, rounds)
    report.quartiles(title, result)
    return [Comparisons(title, "event", {"a worker is killed": result})]


def bench_save(
    replicas: Annotated[int, typer.Option("-n", "--replicas", min=1, help="Processes.")] = 2,
    rounds: Rounds = 9,
    megabytes: Annotated[int, typer.Option(min=1, help="Of weights and Adam's state.")] = 1000,
    folder: Annotated[
        Path, typer.Option(exists=True, file_okay=False, help="On the disk to write to.")
    ] = Path(),
) -> list[Chart]:
    """How long a checkpoint holds training, beside torch.save."""
    result, copies = launch(saving.measure, replicas, (megabytes * 10**6, rounds, folder))[0]
    chart = Comparisons(f"A save on {replicas} replicas", "state", {f"{megabytes} MB": result})
    report.comparisons(chart)
    print(f"Saving in the background added {copies:.2f} copies of the state to peak memory.")
    return [chart]
