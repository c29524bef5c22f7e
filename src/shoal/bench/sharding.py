"""`shoal bench shard`."""

import warnings
from pathlib import Path
from typing import Annotated

import psutil
import torch
from torch import nn
from typer import Option

from shoal import Strategy
from shoal.bench.contenders import LOOPS, join_gloo, tuned_ddp
from shoal.bench.models import LlamaBlock, llama
from shoal.bench.report import Comparisons, Results, table
from shoal.bench.runner import Cases, Runner, benchmark
from shoal.bench.timing import peak_bytes, proportional_bytes
from shoal.bench.workloads import OPTIMIZERS, Trainee, tokens

_STEPS = 6  # Over which memory is watched. It is level from the third.


@benchmark(replicas=4, rounds=7, seconds=1.0)
def shard(
    runner: Runner,
    width: Annotated[int, Option(min=16, help="512 gives 50 million parameters.")] = 512,
    rows: Annotated[int, Option(min=1, help="Of 64 tokens, for each replica.")] = 1,
) -> Results:
    """A sharded Llama's speed and memory under AdamW, beside stock FSDP2 on Gloo."""
    if width % 16:
        raise ValueError(f"`--width` must be a multiple of 16, not {width}.")
    with torch.device("meta"):
        parameters = sum(parameter.numel() for parameter in _model(width).parameters())

    def cases(strategy: Strategy) -> Cases:
        join_gloo(strategy)
        contenders = {who: _contender(strategy, who, width, rows) for who in (*LOOPS, "FSDP2")}
        yield f"{parameters / 1e6:.1f} million", contenders

    steps, n = runner.race(cases), runner.replicas
    added = {who: runner.job(_weigh, who, width, rows) for who in (*LOOPS, "FSDP2", "DDP")}
    added["one process"] = Runner(replicas=1).job(_weigh, "one", width, rows * n)
    cells = {who: {k: f"{v / parameters:.1f}" for k, v in added[who].items()} for who in added}
    caption = "Summed over replicas, with shared memory counted once."
    memory = table("Bytes that training adds for each parameter", "contender", cells, caption)
    return Comparisons(
        f"A sharded step on {n} replicas", "parameters", steps, LOOPS, notes=[memory]
    )


def _model(width: int) -> nn.Module:
    return llama(width, hidden=width * 49 // 16, heads=8, blocks=12)


def _contender(strategy: Strategy, who: str, width: int, rows: int) -> Trainee:
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    model = _model(width)
    torch.manual_seed(strategy.replica_id)
    batch = tokens(rows)
    if who == "Shoal":
        model = strategy.prepare(model, shard=True)
    elif who == "whole":
        batch, model = strategy.gather(batch), strategy.distribute(model, shard=True)
    elif who == "DDP":
        model = tuned_ddp(model)
    elif who == "FSDP2":
        from torch.distributed.device_mesh import init_device_mesh  # These take a second to import.
        from torch.distributed.fsdp import fully_shard

        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        mesh = init_device_mesh("cpu", (strategy.num_replicas,))
        for block in [*(each for each in model.children() if isinstance(each, LlamaBlock)), model]:
            fully_shard(block, mesh=mesh)
    return Trainee(model, OPTIMIZERS["adamw"](model.parameters()), batch)


def _weigh(strategy: Strategy, who: str, width: int, rows: int) -> dict[str, int]:
    """After a step, weights, gradients and optimizer state all exist. Within one, activations too.

    The peak is the sum of the replicas' own, less what that counts again of pages that they share.
    """

    def total_bytes() -> int:
        return int(strategy.reduce("sum", proportional_bytes(strategy)))

    join_gloo(strategy)
    _contender(strategy, who, 16, rows)()  # Imports have nothing to do with the model's size.
    before = total_bytes()
    step, held = _contender(strategy, who, width, rows), 0
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak, which building has raised.
    for _ in range(_STEPS):
        step()
        held = max(held, total_bytes() - before)
    above_now = strategy.reduce("sum", peak_bytes() - psutil.Process().memory_info().rss)
    return {"after a step": held, "at the peak": max(total_bytes() - before + above_now, held)}
