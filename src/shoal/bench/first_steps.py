"""`shoal bench trials`."""

import time
from collections.abc import Callable
from typing import Annotated, Any

import torch
import typer

from shoal import MultiWorkerMirroredStrategy, launch
from shoal.bench.options import Replicas, Rounds, Seconds
from shoal.bench.report import Chart, Comparisons, duration, quartiles
from shoal.bench.timing import Samples, compare

_TOKENS = 64  # In a row.


def trials(
    replicas: Replicas = 2,
    rounds: Rounds = 15,
    seconds: Seconds = 0.5,
    starts: Annotated[int, typer.Option(min=1, help="Fresh jobs, each for one first step.")] = 5,
    layers: Annotated[int, typer.Option(min=1)] = 6,
    width: Annotated[int, typer.Option(min=12, help="Of GPT-2. The Llama has a third.")] = 768,
) -> Chart:
    """What trials, a cache and opened layers cost, on models from Transformers."""
    added = [max(launch(_first_step, replicas, (layers, width))) for _ in range(starts)]
    low, middle, high = map(duration, quartiles(added))
    typer.echo(f"Trials add {middle} ({low}-{high}) to the first step of a GPT-2.")
    samples = launch(_llamas, replicas, (2 * layers, width // 3, rounds, seconds))[0]
    title = f"A step of Transformers' Llama on {replicas} replicas"
    subjects = {"cache": "`use_cache=True`", "opened": "every layer and its attention opened"}
    return Comparisons(title, "layers", {str(2 * layers): samples}, subjects).show()


def _stepping(strategy: MultiWorkerMirroredStrategy, model: Any) -> Callable[[], None]:
    torch.set_flush_denormal(True)
    optimizer = torch.optim.AdamW(strategy.distribute(model).parameters(), 1e-5, fused=True)
    tokens = torch.randint(model.config.vocab_size, (4 * strategy.num_replicas, _TOKENS))

    def step() -> None:
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()

    return step


def _first_step(layers: int, width: int) -> float:
    """How much longer the first forward takes than the second. By default this is distilgpt2."""
    import transformers

    transformers.logging.set_verbosity_error()
    strategy, times = MultiWorkerMirroredStrategy(["cpu"]), []
    config = transformers.GPT2Config(n_layer=layers, n_embd=width)
    model: Any = transformers.GPT2LMHeadModel(config)
    model.register_forward_pre_hook(lambda *_: times.append(time.perf_counter()))
    model.register_forward_hook(lambda *_: times.append(time.perf_counter()))
    step = _stepping(strategy, model)
    for _ in range(2):
        step()
    return max((times[1] - times[0]) - (times[3] - times[2]), 0)


def _llamas(layers: int, width: int, rounds: int, seconds: float) -> Samples:
    import transformers

    strategy, steps = MultiWorkerMirroredStrategy(["cpu"]), {}
    sizes: Any = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4}
    for name in "cache", "opened", "no cache":
        config = transformers.LlamaConfig(
            vocab_size=8192, num_hidden_layers=layers, use_cache=name == "cache", **sizes
        )
        model: Any = transformers.LlamaForCausalLM(config)
        for layer in model.model.layers if name == "opened" else ():
            layer.self_attn.o_proj.register_forward_hook(lambda *_: None)
        steps[name] = _stepping(strategy, model)
    return compare(strategy, steps, rounds, seconds)
