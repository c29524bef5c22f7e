"""The benchmarks of a special kind of step: backend, threads, profile, embedding and trials."""

import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from types import FunctionType
from typing import Annotated, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader
from typer import Option

from shoal import MirroredStrategy, Strategy, allow
from shoal.base import timeline
from shoal.bench import jobs
from shoal.bench.contenders import Contender, Setup
from shoal.bench.report import Comparisons, Results, duration, quartiles, spread
from shoal.bench.runner import Cases, Runner, benchmark, on_cpus
from shoal.bench.timing import Samples, compare
from shoal.bench.workloads import SIMPLE, Models, choose, trainee

_EMBEDDING_WIDTH = 32


@benchmark(replicas=2, rounds=9, seconds=0.5)
def backend(
    runner: Runner,
    model: Models = None,
    tuned: Annotated[bool, Option(help="Use bucket views and a static graph.")] = False,
) -> Results:
    """A DDP step on the "shoal" backend, beside the same step on Gloo."""
    measure = partial(measure_backend, tuned=tuned, rounds=runner.rounds, seconds=runner.seconds)
    cases = {name: runner.launch(partial(measure, name)) for name in choose(model, SIMPLE)}
    title = f"A {'tuned' if tuned else 'stock'} DDP step on {runner.replicas} replicas"
    return Comparisons(title, "model", cases)


def measure_backend(workload: str, tuned: bool, rounds: int, seconds: float) -> Samples:
    strategy, steps = on_cpus(), {}
    dist.init_process_group("shoal")
    for who, group in {"Shoal": dist.group.WORLD, "Gloo": dist.new_group(backend="gloo")}.items():
        steps[who] = trainee(workload, dist.get_rank())
        steps[who].model = nn.parallel.DistributedDataParallel(
            steps[who].model, process_group=group, gradient_as_bucket_view=tuned, static_graph=tuned
        )
    return compare(strategy, steps, rounds, seconds)


@benchmark(replicas=2, rounds=9, seconds=0.5)
def threads(runner: Runner) -> Results:
    """Replicas in one process: wide-mlp beside tuned DDP, and the cost of an empty `run`."""
    steps, empty_runs = runner.job(_time_threads, "wide-mlp", runner.rounds, runner.seconds)
    notes = [f"An empty run, {how}: {spread(times, duration)}" for how, times in empty_runs.items()]
    title = f"A training step on {runner.replicas} concurrent threads"
    return Comparisons(title, "model", {"wide-mlp": steps}, notes=notes)


def _time_threads(strategy: Strategy, workload: str, rounds: int, seconds: float) -> list[Samples]:
    """The chief runs every replica as a thread, while the other processes sleep."""

    def on_chief(threads: Strategy, fn: Callable[[], object] = lambda: None) -> Any:
        return partial(threads.run, fn) if strategy.is_chief else lambda: None

    dist.init_process_group("gloo")
    allow("same_rows")  # Threads share one batch here.
    devices = [f"cpu:{index}" for index in range(strategy.num_replicas)]
    turns, busy, idle = (MirroredStrategy(devices, concurrent=c) for c in (False, True, True))
    steps = {"threads": on_chief(busy, Contender(busy, Setup(), workload, "Shoal"))}
    steps["DDP"] = Contender(strategy, Setup(), workload, "DDP")
    empty = {"taking turns": on_chief(turns), "concurrent": on_chief(idle)}
    return [
        compare(strategy, steps, rounds, seconds),
        compare(strategy, empty, rounds, seconds / 5),
    ]


@benchmark(replicas=2, rounds=401, seconds=0.001)
def profile(runner: Runner, model: Models = None) -> Results:
    """A step from a DataLoader under `shoal run --profile`, beside the same step without it."""

    def measure(workload: str) -> Samples:
        """Two jobs would differ by more than recording costs, so one job turns it on and off."""
        strategy, steps = on_cpus(), 10 if workload == "small-mlp" else 1
        allow("same_rows")  # Every share is one batch, so that loading costs nothing.
        step = trainee(workload, seed=0).prepare(strategy)
        shares: Any = [step.batch] * (steps * runner.replicas)
        loader = DataLoader(shares, runner.replicas, collate_fn=lambda own: own[0])
        batches, timed = strategy.distribute_dataset(loader), _timed_functions()
        timeline.MOST_SPANS = sys.maxsize  # A full trace takes no more spans, and is cheaper.

        def epoch(records: bool) -> None:
            for owner, name, fn in timed:
                setattr(owner, name, fn if records else fn.__wrapped__)
            for batch in batches:
                step(*batch)

        contenders = {"profiled": partial(epoch, True), "plain": partial(epoch, False)}
        epochs = compare(strategy, contenders, runner.rounds, runner.seconds)
        return {who: [t / steps for t in times] for who, times in epochs.items()}

    words = ["env", "SHOAL_PROFILE=.", *jobs.launcher_words("Shoal", runner.replicas)]
    cases = {name: runner.launch(partial(measure, name), [words]) for name in choose(model, SIMPLE)}
    return Comparisons(f"A profiled step on {runner.replicas} replicas", "model", cases)


def _timed_functions() -> list[tuple[object, str, Any]]:
    """Every wrapper that `timeline.timed` made, with the module or class and name that hold it."""
    modules = [module for name, module in sys.modules.items() if name.startswith("shoal.")]
    classes = {c for module in modules for c in vars(module).values() if isinstance(c, type)}
    return [
        (owner, name, fn)
        for owner in (*modules, *classes)
        for name, fn in vars(owner).items()
        if isinstance(fn, FunctionType) and fn.__code__.co_filename == timeline.__file__
        if hasattr(fn, "__wrapped__")
    ]


@benchmark(fewest_replicas=1, replicas=1, rounds=9, seconds=0.2, as_json=False)
def embedding(
    runner: Runner,
    rows: Annotated[list[int], Option(min=1, help="In a table.")] = [10_000, 1_000_000],  # noqa: B006
    touched: Annotated[list[int], Option(min=1, help="Rows that a step uses.")] = [100, 10_000],  # noqa: B006
) -> Results:
    """A parameter-server step on a sparse embedding, by the table's rows and the rows touched."""
    if (most := max(touched)) > min(rows):
        raise ValueError(f"A step cannot touch {most:,} rows of {min(rows):,}. Lower `--touched`.")

    def step(table: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterator[Tensor]) -> None:
        optimizer.zero_grad()
        table(next(batches)).square().mean().backward()
        optimizer.step()

    def cases(strategy: Strategy) -> Cases:
        torch.manual_seed(strategy.replica_id)
        tables = (nn.Embedding(size, _EMBEDDING_WIDTH, sparse=True) for size in rows)
        pairs = [strategy.prepare(t, torch.optim.SGD(t.parameters(), lr=0.01)) for t in tables]
        for count in touched:
            steps = {}
            for size, pair in zip(rows, pairs, strict=True):
                # Distinct rows from all over the table, so that a big one cannot stay in the cache.
                batches = cycle(torch.randperm(size)[: size - size % count].split(count))
                steps[f"{size:,} rows"] = partial(step, *pair, batches)
            yield f"{count:,}", steps

    def measure() -> dict[str, Samples]:
        return runner.compare(strategy := Setup(algorithm="ps").make_strategy(), cases(strategy))

    timed = runner.launch(measure, ps=1)
    steps = [
        {
            "rows": size,
            "touched": n,
            "step_seconds": quartiles(timed[f"{n:,}"][f"{size:,} rows"])[1],
        }
        for n in touched
        for size in rows
    ]
    title, figures = "A server step", {"width": _EMBEDDING_WIDTH, "steps": steps}
    title += f" on an embedding {_EMBEDDING_WIDTH} wide"
    return Comparisons(title, "rows touched", timed, figures=figures)


@benchmark(replicas=2, rounds=15, seconds=0.5)
def trials(
    runner: Runner,
    starts: Annotated[int, Option(min=1, help="Fresh jobs, each for one first step.")] = 5,
    layers: Annotated[int, Option(min=1)] = 6,
    width: Annotated[int, Option(min=12, help="Of GPT-2. The Llama has a third.")] = 768,
) -> Results:
    """What trials, a cache and opened layers cost, on models from Transformers."""
    added = [runner.job(_time_first_step, layers, width) for _ in range(starts)]
    note = f"Trials add {spread(added, duration)} to the first step of a GPT-2."
    cases = runner.race(partial(_llamas, layers=2 * layers, width=width // 3))
    title = f"A step of Transformers' Llama on {runner.replicas} replicas"
    subjects = {"cache": "`use_cache=True`", "opened": "every layer and its attention opened"}
    return Comparisons(title, "layers", cases, subjects, notes=[note])


def _stepping(strategy: Strategy, model: Any) -> Callable[[], None]:
    torch.set_flush_denormal(True)
    optimizer = torch.optim.AdamW(strategy.distribute(model).parameters(), 1e-5, fused=True)
    tokens = torch.randint(model.config.vocab_size, (4 * strategy.num_replicas, 64))

    def step() -> None:
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()

    return step


def _time_first_step(strategy: Strategy, layers: int, width: int) -> float:
    """How much longer the first forward takes than the second. By default this is distilgpt2."""
    import transformers

    transformers.logging.set_verbosity_error()
    config, times = transformers.GPT2Config(n_layer=layers, n_embd=width), []
    model: Any = transformers.GPT2LMHeadModel(config)
    model.register_forward_pre_hook(lambda *_: times.append(time.perf_counter()))
    model.register_forward_hook(lambda *_: times.append(time.perf_counter()))
    step = _stepping(strategy, model)
    for _ in range(2):
        step()
    added = max((times[1] - times[0]) - (times[3] - times[2]), 0)
    return strategy.all_reduce(torch.tensor(added, dtype=torch.float64), "max").item()


def _llamas(strategy: Strategy, layers: int, width: int) -> Cases:
    import transformers

    sizes: Any = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4}
    steps, sizes = {}, sizes | {"vocab_size": 8192, "num_hidden_layers": layers}
    for name in "cache", "opened", "no cache":
        config = transformers.LlamaConfig(use_cache=name == "cache", **sizes)
        model: Any = transformers.LlamaForCausalLM(config)
        for layer in model.model.layers if name == "opened" else ():
            layer.self_attn.o_proj.register_forward_hook(lambda *_: None)
        steps[name] = _stepping(strategy, model)
    yield str(layers), steps
