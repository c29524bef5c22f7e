"""`shoal bench shard`."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import psutil
import torch
import typer
from torch import nn

from shoal import MultiWorkerMirroredStrategy, Strategy, launch
from shoal.bench.contenders import Setup, join_gloo, leaving_torch_group, tuned_ddp
from shoal.bench.models import LlamaBlock, llama
from shoal.bench.options import Replicas, Rounds, Seconds
from shoal.bench.report import Chart, Comparisons, print_table
from shoal.bench.timing import Samples, compare
from shoal.bench.workloads import OPTIMIZERS, train_step

_OURS = {"Shoal": "the per-replica loop", "whole": "the whole-batch loop"}
_PLAIN = "one process"
_VOCABULARY, _TOKENS_A_ROW, _BLOCKS = 8192, 64, 12
_STEPS = 6  # Over which memory is watched. It is level from the third.


def shard(
    replicas: Replicas = 4,
    rounds: Rounds = 7,
    seconds: Seconds = 1.0,
    width: Annotated[int, typer.Option(min=16, help="512 gives 50 million parameters.")] = 512,
    rows: Annotated[int, typer.Option(min=1, help="Of 64 tokens, for each replica.")] = 1,
) -> Chart:
    """A sharded Llama's speed and memory under AdamW, beside stock FSDP2 on Gloo."""
    if width % 16:
        raise ValueError(f"`--width` must be a multiple of 16, not {width}.")
    with torch.device("meta"):
        parameters = sum(parameter.numel() for parameter in _model(width).parameters())
    label = f"{parameters / 1e6:.1f} million"
    samples = launch(_time, replicas, (width, rows, rounds, seconds))[0]
    title = f"A sharded step on {replicas} replicas"
    chart = Comparisons(title, "parameters", {label: samples}, _OURS).show()
    memory = {}
    for who in (*_OURS, "FSDP2", "DDP", _PLAIN):
        size, its_rows = (1, rows * replicas) if who == _PLAIN else (replicas, rows)
        added = launch(_measure_memory, size, (who, width, its_rows))[0]
        memory[who] = {when: f"{nbytes / parameters:.1f}" for when, nbytes in added.items()}
    caption = "Summed over replicas, with shared memory counted once."
    print_table("Bytes that training adds for each parameter", "contender", memory, caption)
    return chart


def _model(width: int) -> nn.Module:
    return llama(_VOCABULARY, width, hidden=width * 49 // 16, heads=8, blocks=_BLOCKS)


def _contender(strategy: Strategy, who: str, width: int, rows: int) -> Callable[[], object]:
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    model = _model(width)
    torch.manual_seed(strategy.replica_id)
    x = torch.randint(_VOCABULARY, (rows, _TOKENS_A_ROW))
    y = torch.randint(_VOCABULARY, (x.numel(),))
    if who == "Shoal":
        model = strategy.prepare(model, shard=True)
    elif who == "whole":
        x, y = strategy.gather((x, y))
        model = strategy.distribute(model, shard=True)
    elif who == "FSDP2":
        _fully_shard(model, strategy.num_replicas)
    elif who == "DDP":
        model = tuned_ddp(model, Setup())
    return partial(train_step, model, OPTIMIZERS["adamw"](model.parameters()), x, y)


def _fully_shard(model: nn.Module, replicas: int) -> None:
    from torch.distributed.device_mesh import init_device_mesh  # These take a second to import.
    from torch.distributed.fsdp import fully_shard

    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    mesh = init_device_mesh("cpu", (replicas,))
    for block in [*(each for each in model.children() if isinstance(each, LlamaBlock)), model]:
        fully_shard(block, mesh=mesh)


@leaving_torch_group()
def _time(width: int, rows: int, rounds: int, seconds: float) -> Samples:
    strategy = MultiWorkerMirroredStrategy(["cpu"])
    join_gloo(strategy)
    contenders = {who: _contender(strategy, who, width, rows) for who in (*_OURS, "FSDP2")}
    return compare(strategy, contenders, rounds, seconds)


@leaving_torch_group()
def _measure_memory(who: str, width: int, rows: int) -> dict[str, int]:
    """After a step, weights, gradients and optimizer state all exist. Within one, activations too.

    The peak is the sum of the replicas' own, less what that counts again of pages that they share.
    """
    strategy, process = MultiWorkerMirroredStrategy(["cpu"]), psutil.Process()
    join_gloo(strategy)

    def proportional_bytes() -> int:
        strategy.barrier()
        return int(strategy.reduce("sum", process.memory_full_info().pss))

    _contender(strategy, who, 16, rows)()  # Imports have nothing to do with the model's size.
    before = proportional_bytes()
    step, held = _contender(strategy, who, width, rows), 0
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak, which building has raised.
    for _ in range(_STEPS):
        step()
        held = max(held, proportional_bytes() - before)
    peak_kib = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    above_now = strategy.reduce("sum", 1024 * int(peak_kib) - process.memory_info().rss)
    peak = proportional_bytes() - before + above_now
    return {"after a step": held, "at the peak": max(peak, held)}
