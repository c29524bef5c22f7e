"""The benchmarks of a language model from Transformers: text and generate."""

import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain, cycle
from typing import Annotated, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from typer import Option

from shoal import Strategy
from shoal.bench.report import Comparisons, Results
from shoal.bench.runner import Cases, Runner, benchmark
from shoal.bench.timing import Samples, Solo, take_turns
from shoal.libraries import showing_the_job

Width = Annotated[int, Option(min=8, help="Of a Llama with 4 layers. A multiple of 8.")]

_ROWS_A_REPLICA = 8
_BATCHES_SORTED_TOGETHER = 50  # By `group_by_length`. Each is one replica's.
# A turn takes every fifth batch from one of these on, so that even a few turns over sorted batches
# are a fair sample of their lengths.
_FIRST_BATCHES = (2, 1, 3, 0, 4)
_PROMPTS = 32
_SEARCHES: dict[str, Any] = {"greedy": {}, "sampled": {"do_sample": True}, "beam": {"num_beams": 4}}


@benchmark(replicas=2, rounds=5)
def text(
    runner: Runner,
    sigma: Annotated[list[float], Option(min=0, help="Of the lengths' logarithm.")] = [0.8, 0.5, 0],  # noqa: B006
    width: Width = 256,
) -> Results:
    """Shoal's `Trainer` on padded text, beside the stock one on tuned DDP.

    A row has 10 tokens and a log-normal number more, with a median of 55 and at most 400 in all.
    Each of DDP's replicas pads its own rows. "grouped" is DDP in the order of `group_by_length`.
    """
    cases = runner.job(_time_text, sigma, width, runner.rounds)
    title = f"A step of `Trainer` on {runner.replicas} replicas, {_ROWS_A_REPLICA} rows each"
    return Comparisons(title, "sigma", cases)


def _time_text(strategy: Strategy, sigmas: list[float], width: int, rounds: int) -> Any:
    def compare(sigma: float) -> Samples:
        torch.manual_seed(0)
        lengths = 10 + (3.8 + sigma * torch.randn(_ROWS_A_REPLICA * _BATCHES_SORTED_TOGETHER)).exp()
        rows = [torch.randint(1, _vocabulary(width), (int(n),)) for n in lengths.clamp(max=400)]
        orders = {"Shoal": rows, "DDP": rows, "grouped": sorted(rows, key=len, reverse=True)}
        batches = torch.arange(len(rows)).split(_ROWS_A_REPLICA * strategy.num_replicas)
        turns = {who: cycle(_FIRST_BATCHES) for who in orders}

        def turn(who: str) -> float:
            chosen = chain(*batches[next(turns[who]) :: len(_FIRST_BATCHES)])
            return (ours if who == "Shoal" else stock)([orders[who][index] for index in chosen])

        for trainer in ours, stock:
            trainer(rows[: 2 * len(batches[0])])
        return take_turns(orders, rounds, turn)

    dist.init_process_group("gloo")
    ours, stock = trainers(strategy, partial(_llama, width), _padded, _ROWS_A_REPLICA)
    return {f"{sigma:g}": compare(sigma) for sigma in sigmas}


def _padded(rows: list[Tensor]) -> dict[str, Tensor]:
    tokens = pad_sequence(rows, batch_first=True)
    labels = tokens.masked_fill(tokens == 0, -100)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


def trainers(
    strategy: Strategy, build: Callable[[], nn.Module], collate: Any, rows_a_replica: int
) -> list["TimedTrainer"]:
    """Shoal's `Trainer`, and the stock one as tuned DDP on torch's default group."""
    import transformers

    from shoal.integrations.transformers import Trainer

    def make(kind: Any) -> Any:
        quiet: Any = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(
            tempfile.gettempdir(),  # Nothing is saved.
            per_device_train_batch_size=rows_a_replica,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            remove_unused_columns=False,
            use_cpu=True,
            ddp_find_unused_parameters=False,
            ddp_broadcast_buffers=False,
            **quiet,
        )
        trainer = kind(build(), arguments, collate)
        vars(trainer.accelerator.ddp_handler).update(
            gradient_as_bucket_view=True, static_graph=True
        )
        return trainer

    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
    return side_by_side(strategy, partial(make, Trainer), partial(make, transformers.Trainer))


def side_by_side(
    strategy: Strategy, make_ours: Callable[[], Any], make_stock: Callable[[], Any]
) -> list["TimedTrainer"]:
    """Any two trainers, one Shoal's and one on DDP. Each function makes its own arguments."""

    @contextmanager
    def on_ddp() -> Iterator[None]:
        strategy.barrier()  # No replica may wait at a file for one that is in DDP's collectives.
        with strategy.alone(), showing_the_job(strategy._whole("side_by_side")):
            yield

    return [TimedTrainer(strategy, make_ours), TimedTrainer(strategy, make_stock, on_ddp)]


class TimedTrainer:
    """A call trains on some rows, in their order, and gives the seconds that a step took.

    Setting up a `train()` does not count. The trainer is made, and runs, inside `view()`.
    """

    def __init__(
        self, strategy: Strategy, make: Callable[[], Any], view: Any = nullcontext
    ) -> None:
        from transformers import PrinterCallback, TrainerCallback

        def note_time(*_: Any, **__: Any) -> None:
            strategy.barrier()
            self._times.append(time.perf_counter())

        with view():
            self.trainer = trainer = make()
        self._view, self._times = view, list[float]()
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(clock := TrainerCallback())
        vars(clock).update(on_epoch_begin=note_time, on_epoch_end=note_time)
        # Accelerate keeps one state for the process, and the two trainers disagree on it.
        states = trainer.args.distributed_state, trainer.accelerator.state
        self._states = [(vars(state), vars(state).copy()) for state in states]

    def __call__(self, rows: Any = None) -> float:
        if rows is not None:
            self.trainer.train_dataset = rows
        with self._view():
            for shared, own in self._states:
                shared.clear()
                shared.update(own)
            steps: int = self.trainer.train().global_step
        return (self._times[-1] - self._times[-2]) / steps


@benchmark(replicas=2, rounds=5, seconds=0.5)
def generate(
    runner: Runner,
    search: Annotated[list[str], Option(help=f"One of {', '.join(_SEARCHES)}.")] = [*_SEARCHES],  # noqa: B006
    tokens: Annotated[int, Option(min=1, help="In a prompt, and to add to it.")] = 32,
    width: Width = 256,
) -> Results:
    """`generate` on 32 prompts, beside processes that each take a part, and one process."""
    if unknown := {*search} - {*_SEARCHES}:
        raise ValueError(f"Unknown search {unknown.pop()!r}. Use one of {', '.join(_SEARCHES)}.")

    def cases(strategy: Strategy) -> Cases:
        ours, plain = strategy.distribute(_llama(width).eval()), _llama(width).eval()
        prompts = torch.randint(1, _vocabulary(width), (_PROMPTS, tokens))
        own = prompts.tensor_split(strategy.num_replicas)[strategy.replica_id]
        for name in search:
            options = {"max_new_tokens": tokens, "min_new_tokens": tokens, **_SEARCHES[name]}
            calls: Any = {"Shoal": partial(ours.generate, prompts, **options)}
            calls["parts"] = partial(_aside, plain.generate, own, **options)
            yield name, calls | {"one": Solo(_aside, plain.generate, prompts, **options)}

    title = f"Adding {tokens} tokens to {_PROMPTS} prompts on {runner.replicas} replicas"
    return Comparisons(title, "search", runner.race(cases))


def _aside(fn: Callable[..., object], *args: Any, **kwargs: Any) -> None:
    """Call `fn`, and leave the random generator as it was: replicas must keep theirs alike."""
    with torch.random.fork_rng(devices=[]):
        fn(*args, **kwargs)


def _vocabulary(width: int) -> int:
    return width * 125 // 2  # 16,000 at the default width.


def _llama(width: int) -> Any:
    import transformers

    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    sizes: Any = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4}
    sizes |= {"vocab_size": _vocabulary(width), "num_hidden_layers": 4, "pad_token_id": 0}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
