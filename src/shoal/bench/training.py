"""`shoal bench train`."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from resource import RUSAGE_SELF, getrusage
from typing import Annotated, Any

import psutil
import torch
import typer

from shoal import GradientMonitor, Strategy, launch
from shoal.bench import jobs, workloads
from shoal.bench.contenders import (
    ALGORITHMS,
    Contender,
    Setup,
    join_torch_group,
    leaving_torch_group,
    one_process,
)
from shoal.bench.network import two_hosts
from shoal.bench.options import Json, Models, Replicas
from shoal.bench.report import (
    Chart,
    Comparisons,
    describe_speed,
    print_table,
    quartiles,
    speed_over,
)
from shoal.bench.timing import Contenders, compare, compare_in_windows
from shoal.bench.workloads import OPTIMIZERS, STANDARD

Result = dict[str, Any]  # The figures of one model, as `--json` prints them.

_LOOPS = {"Shoal": "the per-replica loop", "whole": "the whole-batch loop"}


def train(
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
    optimizer: Annotated[
        str | None,
        typer.Option(
            help=f"One of {', '.join(OPTIMIZERS)}. [default: adamw; momentum for resnet, and adam "
            "for tabular]"
        ),
    ] = None,
    device: Annotated[
        str, typer.Option(help="cpu or cuda. With a GPU for each replica, DDP runs on NCCL.")
    ] = "cpu",
    local_batch_norm: Annotated[
        bool,
        typer.Option(
            "--local-batch-norm",
            help="Each replica's BatchNorm sees its own rows, as DDP's always does on CPUs. "
            "Without it, DDP has SyncBatchNorm on GPUs.",
        ),
    ] = False,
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
            "1gbit, or none for no limit. It needs root.",
        ),
    ] = None,
    hosts: Annotated[
        int | None,
        typer.Option(min=1, help="Treat the replicas as on this many hosts, joined by loopback."),
    ] = None,
    memory: Annotated[
        bool | None,
        typer.Option(
            help="Also measure memory, in a job for each. [default: unless there are several "
            "hosts, GPUs, a straggler, a monitor or a server]"
        ),
    ] = None,
    as_json: Json = False,
) -> Chart:
    """A training step, beside tuned DDP, the limit and one process.

    The limit is the same step with no communication. One process has all the rows and cores.
    """
    common = Setup(
        optimizer=optimizer or Setup.optimizer,
        algorithm=algorithm,
        fuse=fuse,
        transport=transport,
        hierarchical=hierarchical,
        compression=compression,
        monitor_every=monitor_every or (GradientMonitor().every if monitor else None),
        straggler_seconds=straggler,
        link=link,
        hosts=hosts or (2 if link else 1),
        device=device,
        global_batch_norm=not local_batch_norm,
    )
    if replicas % common.hosts:
        raise ValueError(
            f"{common.hosts} hosts cannot share {replicas} replicas evenly. Give `-n` a multiple "
            f"of {common.hosts}."
        )
    if common.on_gpus and not torch.cuda.is_available():
        raise ValueError("`--device cuda` needs a GPU, and torch sees none. Leave it out.")
    has_plain_memory = not (common.hosts > 1 or common.servers or common.on_gpus)
    if memory and not has_plain_memory:
        raise ValueError(
            "Memory is measured on one host's CPUs with no server. Leave `--memory` out."
        )
    if memory is None:
        memory = has_plain_memory and not (straggler or common.monitor_every)
    rounds = rounds or (5 if link or straggler else 9)
    seconds = seconds or max(0.5, 50 * straggler)

    results = {}
    for name in workloads.choose(model, STANDARD):
        setup = replace(
            common, workload=name, optimizer=optimizer or workloads.find(name).optimizer
        )
        results[name] = _run_job(setup, replicas, partial(measure, setup, rounds, seconds))
        if memory:
            _add_memory(results[name]["contenders"], setup, replicas)

    steps = {name: _figure(result, "step_seconds_by_round") for name, result in results.items()}
    loops = _LOOPS if common.has_whole_batch_loop else {"Shoal": _LOOPS["Shoal"]}
    chart = Comparisons(_title(common, replicas), "model", steps, loops)
    if as_json:
        settings = {name: value for name, value in asdict(common).items() if name != "workload"}
        settings["ddp_backend"] = common.ddp_backend(replicas)
        print(json.dumps({"replicas": replicas, **settings, "models": results}, indent=2))
    else:
        _print_details(chart.show(), common, results)
    return chart


def _title(setup: Setup, replicas: int) -> str:
    parts = [f"A training step on {replicas} replicas"]
    if setup.algorithm != "sync":
        parts.append(setup.algorithm)
    if not setup.global_batch_norm:
        parts.append("local BatchNorm")
    if setup.hosts > 1:
        limit = "with no limit on the link" if setup.link in (None, "none") else f"at {setup.link}"
        parts.append(f"on {setup.hosts} hosts {limit}")
    if setup.on_gpus:
        is_nccl = setup.ddp_backend(replicas) == "nccl"
        parts.append("a GPU each, DDP on NCCL" if is_nccl else "sharing GPUs, DDP on Gloo")
    return ", ".join(parts)


def _run_job(setup: Setup, replicas: int, fn: Callable[[], Result]) -> Result:
    if not setup.link:
        return launch(fn, replicas, ps=setup.servers)[0]
    with two_hosts(None if setup.link == "none" else setup.link) as hosts:
        listed = ",".join(f"{host.address}:{replicas // 2}" for host in hosts)
        run = [*jobs.SHOAL_RUN, "--hosts", listed, "--interface", hosts[0].interface]
        return jobs.call([[*host.prefix, *run] for host in hosts], replicas, fn)


def _add_memory(figures: dict[str, dict[str, Any]], setup: Setup, replicas: int) -> None:
    ddp = launch(measure_memory, replicas, (setup, "DDP"))[0]
    figures["DDP"] |= ddp
    for who in filter(figures.__contains__, _LOOPS):
        figures[who] |= launch(measure_memory, replicas, (setup, who))[0]
        if ddp["added_memory_bytes"] > 0:  # A tiny model can fit in memory that was free already.
            ratio = figures[who]["added_memory_bytes"] / ddp["added_memory_bytes"]
            figures[who]["added_memory_over_ddp"] = ratio


@leaving_torch_group()
def measure(setup: Setup, rounds: int, seconds: float) -> Result:
    strategy = setup.make_strategy()
    contenders = {"Shoal": Contender(strategy, setup, "Shoal")}
    # These have a strategy of their own, so that the first pays for none of it.
    if setup.has_whole_batch_loop:
        contenders["whole"] = Contender(setup.make_strategy(), setup, "whole")
    if setup.monitor_every:
        contenders["monitored"] = Contender(setup.make_strategy(), setup, "monitored")
    join_torch_group(strategy, setup)
    contenders |= {who: Contender(strategy, setup, who) for who in ("DDP", "limit")}

    if setup.straggler_seconds:
        independent = [who for who, each in contenders.items() if each.is_independent]
        periods = compare_in_windows(strategy, contenders, independent, rounds, seconds)
    else:
        alone: Contenders = {"one": one_process(strategy, setup)} if setup.has_one_process else {}
        periods = compare(strategy, {**contenders, **alone}, rounds, seconds)
    lengths = {who: contender.period for who, contender in contenders.items()}
    steps = {who: [t / lengths.get(who, 1) for t in times] for who, times in periods.items()}
    global_batch_size = strategy.reduce("sum", contenders["Shoal"].rows)
    figures = {
        who: {
            "step_seconds": (median := quartiles(steps[who])[1]),
            "step_seconds_by_round": steps[who],
            "samples_per_second": global_batch_size / median,
            "shoal_speed_quartiles": speed_over(steps, who),
            "whole_speed_quartiles": speed_over(steps, who, "whole") if "whole" in steps else None,
            "sent_bytes_per_step": _sent_bytes(strategy, contenders[who]) if setup.link else None,
            "memory_bytes": None,  # Unless `_add_memory` fills these in.
            "added_memory_bytes": None,
            "added_memory_over_ddp": None,
            "replica_peak_bytes": None,
        }
        for who in steps
    }
    sizes = {"global_batch_size": global_batch_size, "model_bytes": contenders["Shoal"].model_bytes}
    if "whole" in contenders:
        figures["whole"]["explanation"] = strategy.explain(contenders["whole"].model)
    return sizes | {"optimizer": setup.optimizer, "contenders": figures}


@leaving_torch_group()
def measure_memory(setup: Setup, who: str) -> dict[str, int]:
    """The replicas' highest proportional set size, which counts a shared page once among them."""
    strategy = setup.make_strategy()
    if who == "DDP":
        join_torch_group(strategy, setup)

    def sample() -> int:
        strategy.barrier()
        nbytes = psutil.Process().memory_full_info().pss
        strategy.barrier()
        return int(nbytes)

    # The first optimizer imports torch's compiler, whose size has nothing to do with the model's.
    OPTIMIZERS[setup.optimizer]([torch.zeros(1)])
    before = sample()
    contender, highest = Contender(strategy, setup, who), 0
    for _ in range(max(10, contender.period)):
        contender.step()
        highest = max(highest, sample())
    total, added = strategy.all_reduce(torch.tensor([highest, highest - before])).tolist()
    peak = strategy.all_reduce(torch.tensor(getrusage(RUSAGE_SELF).ru_maxrss << 10), "max")
    return {"memory_bytes": total, "added_memory_bytes": added, "replica_peak_bytes": int(peak)}


def _sent_bytes(strategy: Strategy, contender: Contender) -> float:
    """What the busiest host sends a step, headers and acknowledgements included."""

    def read_counter() -> int:
        strategy.barrier()  # Everything has arrived,
        counters = psutil.net_io_counters(pernic=True)
        strategy.barrier()  # and nobody sends more until all have looked.
        return sum(each.bytes_sent for name, each in counters.items() if name != "lo")

    before, periods = read_counter(), 2
    for _ in range(periods):
        contender()
    most = strategy.all_reduce(torch.tensor(read_counter() - before), "max")
    return most.item() / (periods * contender.period)


def _figure(result: Result, key: str) -> dict[str, Any]:
    """One figure, for each contender that has it."""
    return {who: each[key] for who, each in result["contenders"].items() if each[key] is not None}


def _print_details(chart: Comparisons, setup: Setup, results: dict[str, Result]) -> None:
    """The figures that only some options give."""
    rates, sent, memory, ratios, peaks = {}, {}, {}, {}, {}
    for model, result in results.items():
        size, added = result["model_bytes"], _figure(result, "added_memory_bytes")
        speeds = _figure(result, "samples_per_second")
        traffic = _figure(result, "sent_bytes_per_step")
        rates[model] = {who: f"{rate:,.0f}" for who, rate in speeds.items()}
        sent[model] = {who: f"{nbytes / size:.3f}" for who, nbytes in traffic.items()}
        used = {"one model": size} | _figure(result, "memory_bytes")
        used |= {f"added by {who}": nbytes for who, nbytes in added.items()}
        memory[model] = {column: f"{nbytes / 2**20:,.1f}" for column, nbytes in used.items()}
        over_ddp = _figure(result, "added_memory_over_ddp")
        ratios[model] = {
            words: f"{over_ddp[who]:.2f}" if who in over_ddp else "-"
            for who, words in chart.subjects.items()
        }
        peaks[model] = {
            who: f"{nbytes / 2**20:,.1f}"
            for who, nbytes in _figure(result, "replica_peak_bytes").items()
        }
        if setup.has_whole_batch_loop:
            ratio = describe_speed(chart.cases[model], "Shoal", of="whole")
            print(f"On {model}, the whole-batch loop has {ratio} of the per-replica loop's speed.")
        if setup.monitor_every:
            cost = speed_over(chart.cases[model], "monitored")[1] - 1
            print(f"A monitor with every={setup.monitor_every} adds {cost:.1%} to {model}'s step.")
    if setup.straggler_seconds:
        print_table("Samples a second, of all replicas", "model", rates)
    if setup.link:
        print_table("Sent by a host a step, over the model's bytes", "model", sent)
    if added:
        print_table("Memory of all replicas (PSS), MiB", "model", memory)
        print("Added is over the processes' size before the model was built.")
        print_table("Added memory (PSS) over DDP's", "model", ratios)
        print_table("A replica's peak resident memory, MiB", "model", peaks)
