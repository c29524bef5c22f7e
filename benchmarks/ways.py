"""The ways that users call Shoal: whom each is compared with, and on which tasks by default."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from benchmarks import results
from benchmarks.contenders import Contender
from benchmarks.transformers_tasks import TASKS
from shoal.bench import timing
from shoal.bench.contenders import Setup
from shoal.bench.runner import on_cpus

_MOST_ROUNDS_IF_LARGE = 3
_second_strategy = cache(on_cpus)


@dataclass(frozen=True)
class Way:
    race: Callable[..., timing.Samples]  # Of a strategy, a task and a runner.
    tasks: str  # Their names, with spaces between.
    hosts: int = 1


def _calls(work, *names):
    """A race between these contenders, at the `work` that a method of `Contender` gives."""

    def race(strategy, task, runner):
        calls = {}
        for who in names:
            # The per-replica loop has a strategy of its own, so that neither pays for the other.
            own = _second_strategy() if who == "per-replica" else strategy
            call = work(Contender(own, task, who))
            is_tried = who in ("whole", "sharded") and work is not Contender.generation
            for _ in range(task.warm_steps if is_tried else 0):
                call()
            calls[who] = timing.Solo(call) if who == "one" else call
        return timing.compare(strategy, calls, runner.rounds, runner.seconds)

    return race


def _under(library, *args):
    from benchmarks import trainers  # Their libraries take seconds to import.

    return getattr(trainers, f"under_{library}")(*args)


_ALL = (
    "lstm forecast unet unet_instance gan towers contrastive diffusion vae graph ctc "
    "vit bert gpt2 whisper t5 mixtral resnet_26m t5_60m"
)
WAYS = {
    "loops": Way(_calls(Contender.training, "whole", "per-replica", "DDP", "one"), _ALL),
    "evaluation": Way(
        _calls(Contender.evaluation, "whole", "parts", "one"), f"{_ALL} bert_110m gpt2_124m"
    ),
    "loader": Way(
        _calls(Contender.loading, "whole", "DDP", "one"),
        "lstm unet gan towers contrastive graph ctc bert resnet_26m t5_60m",
    ),
    "sharding": Way(
        _calls(Contender.training, "sharded", "DDP", "FSDP2"),
        "lstm unet diffusion graph vit gpt2 whisper mixtral t5_60m bert_110m",
    ),
    "hosts": Way(
        _calls(Contender.training, "whole", "per-replica", "DDP"),
        "lstm unet gan towers diffusion graph ctc bert resnet_26m t5_60m",
        hosts=2,
    ),
    "transformers": Way(
        partial(_under, "transformers"),
        "unet ctc vit bert gpt2 whisper qwen3 mixtral t5_60m bert_110m",
    ),
    "lightning": Way(
        partial(_under, "lightning"),
        "lstm unet towers diffusion vae graph ctc bert resnet_26m t5_60m",
    ),
    "generate": Way(
        _calls(Contender.generation, "whole", "parts", "one"),
        "gpt2 llama qwen3 gemma2 mixtral opt neox mamba t5 bart whisper t5_60m gpt2_124m",
    ),
}


def measure(runner, way, names, file):
    """Time these tasks, and append each one's result to `file`. Every replica calls this."""
    torch.set_flush_denormal(True)  # A model that has learnt its batch by heart has slow gradients.
    setup = Setup(runner.replicas, hosts=WAYS[way].hosts)
    strategy = setup.make_strategy()
    setup.join_torch_group(strategy)
    for name in names:
        start = time.perf_counter()
        torch.manual_seed(0)
        task = TASKS[name]()
        rounds = min(runner.rounds, _MOST_ROUNDS_IF_LARGE) if task.is_large else runner.rounds
        seconds = WAYS[way].race(strategy, task, replace(runner, rounds=rounds))
        gc.collect()  # The next models need the memory.
        if strategy.is_chief:
            took = round(time.perf_counter() - start, 1)
            results.append(file, way, name, parameters=task.parameters, seconds=seconds, took=took)
        strategy.barrier()  # If the next task fails, this one's result must be there.
