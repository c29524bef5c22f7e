"""`shoal bench train`."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import psutil
import torch
from rich.table import Table

from shoal import Strategy
from shoal.bench import jobs, timing, workloads
from shoal.bench.contenders import LOOPS, Contender, Setup
from shoal.bench.network import two_hosts
from shoal.bench.report import Comparisons, Results, quartiles, ratios, spread, table
from shoal.bench.runner import Runner, benchmark

Result = dict[str, Any]  # The figures of one model, as `--json` prints them.


@benchmark()
def train(setup: Setup) -> Results:
    """A training step, beside tuned DDP, the limit and one process.

    The limit is the same step with no communication. One process has all the rows and cores.
    """
    if setup.on_gpus and not torch.cuda.is_available():
        raise ValueError("`--device cuda` needs a GPU, and torch sees none. Leave it out.")
    rounds = setup.rounds or (5 if setup.link or setup.straggler else 9)
    runner = Runner(setup.replicas, rounds, setup.seconds or max(0.5, 50 * setup.straggler))
    results, steps = {}, {}
    for name in workloads.choose(setup.model, workloads.STANDARD):
        results[name] = _run(runner, setup, name)
        figures = results[name]["contenders"]
        steps[name] = {who: each["step_seconds_by_round"] for who, each in figures.items()}
    loops = {who: words for who, words in LOOPS.items() if who in figures}
    report = Comparisons(_title(setup), "model", steps, loops)
    report.notes = [
        note for name in results for note in _details(setup, name, results[name], steps)
    ]
    settings = asdict(setup) | asdict(runner) | {"ddp_backend": setup.ddp_backend}
    del settings["as_json"]
    report.figures = settings | {"models": results}
    return report


def _run(runner: Runner, setup: Setup, workload: str) -> Result:
    timed = partial(measure, runner, setup, workload)
    if setup.link:
        with two_hosts(None if setup.link == "none" else setup.link) as hosts:
            listed = ",".join(f"{host.address}:{setup.replicas // 2}" for host in hosts)
            run = [*jobs.SHOAL_RUN, "--hosts", listed, "--interface", hosts[0].interface]
            return runner.launch(timed, [[*host.prefix, *run] for host in hosts])
    result = runner.launch(timed, ps=setup.servers)
    if setup.memory or (setup.memory is None and setup.can_be_weighed and setup.is_plain):
        figures, added = result["contenders"], "added_memory_bytes"
        for who in filter(figures.__contains__, ("DDP", *LOOPS)):
            figures[who] |= runner.launch(partial(measure_memory, setup, workload, who))
            # A tiny model can fit in memory that was free already.
            if who != "DDP" and figures["DDP"][added] > 0:
                figures[who]["added_memory_over_ddp"] = figures[who][added] / figures["DDP"][added]
    return result


def measure(runner: Runner, setup: Setup, workload: str) -> Result:
    strategy = setup.make_strategy()
    contenders = {"Shoal": (first := Contender(strategy, setup, workload, "Shoal"))}
    others = {"whole": setup.rule == "sync" and setup.is_plain, "monitored": setup.monitor_every}
    for who in filter(others.get, others):  # On a strategy of its own, at no cost to the first.
        contenders[who] = Contender(setup.make_strategy(), setup, workload, who)
    setup.join_torch_group(strategy)
    contenders |= {who: Contender(strategy, setup, workload, who) for who in ("DDP", "limit")}

    calls, turns = dict[str, Any](contenders), (runner.rounds, runner.seconds)
    if setup.straggler:
        never_wait = ("limit", "Shoal") if setup.rule in ("pair", "ps", "none") else ("limit",)
        steps = timing.compare_in_windows(strategy, calls, never_wait, *turns)
    else:
        if not (setup.on_gpus or setup.hosts > 1):  # One process can have what the replicas have.
            calls["one"] = timing.Solo(Contender(strategy, setup, workload, "one"))
        steps = timing.compare(strategy, calls, *turns)
    steps |= {who: [t / each.period for t in steps[who]] for who, each in contenders.items()}

    rows, figures = strategy.reduce("sum", len(first.trainee.batch[0])), {}
    for who, times in steps.items():
        figures[who] = {
            "step_seconds": (median := quartiles(times)[1]),
            "step_seconds_by_round": times,
            "samples_per_second": rows / median,
        }
        for loop in filter(steps.__contains__, LOOPS):
            figures[who][f"{loop.lower()}_speed_quartiles"] = quartiles(ratios(steps, who, loop))
        if setup.link:
            figures[who]["sent_bytes_per_step"] = _sent_bytes(strategy, contenders[who])
    if "whole" in contenders:
        figures["whole"]["explanation"] = strategy.explain(contenders["whole"].trainee.model)
    optimizer = setup.optimizer or workloads.find(workload).optimizer
    about = {"global_batch_size": rows, "model_bytes": first.model_bytes, "optimizer": optimizer}
    return about | {"contenders": figures}


def measure_memory(setup: Setup, workload: str, who: str) -> dict[str, int]:
    """The replicas' highest proportional set size, and how much of it came with the model."""
    strategy = setup.make_strategy()
    if who == "DDP":
        setup.join_torch_group(strategy)
    # The first optimizer imports torch's compiler, whose size has nothing to do with the model's.
    workloads.OPTIMIZERS[setup.optimizer or workloads.find(workload).optimizer]([torch.zeros(1)])
    before = timing.proportional_bytes(strategy)
    contender, highest = Contender(strategy, setup, workload, who), 0
    for _ in range(max(10, contender.period)):
        contender.trainee()
        highest = max(highest, timing.proportional_bytes(strategy))
    total, added = strategy.all_reduce(torch.tensor([highest, highest - before])).tolist()
    peak = strategy.all_reduce(torch.tensor(timing.peak_bytes()), "max")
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


def _title(setup: Setup) -> str:
    limit = "with no limit on the link" if setup.link in (None, "none") else f"at {setup.link}"
    parts = {
        f"A training step on {setup.replicas} replicas": True,
        setup.algorithm: setup.rule != "sync",
        "local BatchNorm": setup.local_batch_norm,
        f"on {setup.hosts} hosts {limit}": setup.hosts > 1,
        "a GPU each, DDP on NCCL": setup.ddp_backend == "nccl",
        "sharing GPUs, DDP on Gloo": setup.on_gpus and setup.ddp_backend == "gloo",
    }
    return ", ".join(filter(parts.get, parts))


def _details(setup: Setup, name: str, result: Result, steps: Any) -> Iterator[str | Table]:
    """The figures that only some options give."""
    size, samples = result["model_bytes"], steps[name]
    columns = {  # The heading of each figure, its unit and its decimals.
        "samples_per_second": ("samples a second", 1, 0),
        "sent_bytes_per_step": ("sent by a host a step, in models", size, 3),
        "memory_bytes": ("all replicas' PSS, MiB", 2**20, 1),
        "added_memory_bytes": ("added by training", 2**20, 1),
        "added_memory_over_ddp": ("added, over DDP's", 1, 2),
        "replica_peak_bytes": ("a replica's peak RSS", 2**20, 1),
    }
    rows = {
        who: {
            words: f"{own[k] / unit:,.{n}f}" for k, (words, unit, n) in columns.items() if k in own
        }
        for who, own in result["contenders"].items()
    }
    yield table(f"{name}, a model of {size / 2**20:,.1f} MiB", "contender", rows)
    if "whole" in samples:
        ratio = spread(ratios(samples, "Shoal", "whole"))
        yield f"On {name}, the whole-batch loop has {ratio} of the per-replica loop's speed."
    if "monitored" in samples:
        cost = quartiles(ratios(samples, "monitored", "Shoal"))[1] - 1
        yield f"A monitor with every={setup.monitor_every} adds {cost:.1%} to {name}'s step."
