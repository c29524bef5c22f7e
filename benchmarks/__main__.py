"""python -m benchmarks [--way WAY]... [--task TASK]...: `make bench-wide` runs them all.

DDP has bucket views and a static graph, and all have fused AdamW. DDP computes something else
where rows meet: on CPUs its BatchNorm sees only a replica's rows, and so do its Dice and
contrastive losses. In evaluation, "parts" are processes that each take their own rows, and never
add up their results.
"""

import sys
from typing import Annotated

import torch.distributed as dist
from typer import Option

from benchmarks.contenders import WARM_CALLS, Contender
from benchmarks.tasks import TASKS
from shoal.bench import timing
from shoal.bench.report import Comparisons, Results
from shoal.bench.runner import Runner, app, benchmark, on_cpus

# The tasks that each way takes by default.
WAYS = {
    "loops": list(TASKS),
    "evaluation": list(TASKS),
    "loader": ["unet", "contrastive", "bert"],
    "sharding": ["unet", "vit", "gpt2"],
    "transformers": ["vit", "bert", "gpt2", "whisper"],
    "lightning": ["lstm", "unet", "vae"],
}
_CONTENDERS = {
    "loops": ("whole", "per-replica", "DDP", "one"),
    "evaluation": ("whole", "parts", "one"),
    "loader": ("whole", "DDP", "one"),
    "sharding": ("sharded", "DDP", "one"),
}
_LOADED_BATCHES = 3


@benchmark(replicas=2, rounds=5, seconds=0.15)
def wide(
    runner: Runner,
    way: Annotated[list[str], Option(help=f"One of {', '.join(WAYS)}.")] = [*WAYS],  # noqa: B006
    task: Annotated[list[str] | None, Option(help=f"One of {', '.join(TASKS)}.")] = None,
) -> Results:
    """Many models, through each way to call Shoal."""
    if unknown := {*way} - {*WAYS} or {*(task or ())} - {*TASKS}:
        raise ValueError(f"Unknown way or task {unknown.pop()!r}. `--help` lists them.")
    tables = []
    for name in way:
        cases = runner.job(_measure, runner, name, task or WAYS[name])
        loops = {"whole": "the whole-batch loop", "per-replica": "the per-replica loop"}
        tables += Comparisons(name, "task", cases, loops if name == "loops" else {}).tables()
    return Results("", notes=tables)


def _measure(strategy, runner, way, tasks):
    dist.init_process_group("gloo")
    if way not in _CONTENDERS:
        from benchmarks import trainers  # Their libraries take seconds to import.

        under = trainers.under_lightning if way == "lightning" else trainers.under_transformers
        return {task: under(strategy, task, runner.rounds) for task in tasks}

    def call(task, who):
        contender = Contender(apart if who == "per-replica" else strategy, task, who)
        if way == "loader":
            run = contender.epoch(_LOADED_BATCHES)
        else:
            run = contender.evaluate if way == "evaluation" else contender.train
        if who in ("whole", "sharded"):
            for _ in range(0, WARM_CALLS, _LOADED_BATCHES if way == "loader" else 1):
                run()
        return timing.Solo(run) if who == "one" else run

    apart = on_cpus()  # So that neither loop pays for the other.
    cases = ((task, {who: call(task, who) for who in _CONTENDERS[way]}) for task in tasks)
    return runner.compare(strategy, cases)


if __name__ == "__main__":
    app(["wide", *sys.argv[1:]], prog_name="python -m benchmarks")
