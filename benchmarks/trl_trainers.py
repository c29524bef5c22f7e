"""python -m benchmarks.trl_trainers [--trainer NAME]...: TRL's trainers, beside their tuned DDP.

The model is a random Llama with 4 layers, in float32 and without activation checkpointing. A text's
length is drawn as in `shoal bench text`, and DPO's prompts and answers are half as long. GRPO's
completions end at random, after 32 tokens on average and 64 at most. Each of DDP's replicas pads
only its own rows, and not to a multiple. On CPUs TRL's head also computes positions without a
label, which Shoal leaves out; on GPUs both do.
"""

import math
import os
import tempfile
import warnings
from functools import partial
from itertools import count
from typing import Annotated

import torch
import torch.distributed as dist
import typer
from typer import Option

from shoal.bench.language import side_by_side
from shoal.bench.report import Comparisons
from shoal.bench.runner import Runner
from shoal.bench.timing import take_turns

KINDS = "SFT", "DPO", "GRPO"
_SEQUENCES_A_REPLICA = 8
_GROUP = 4  # GRPO's completions for each prompt.
_WORDS = 16_000


def main(
    trainer: Annotated[list[str], Option(help=f"One of {', '.join(KINDS)}.")] = [*KINDS],  # noqa: B006
    rounds: Annotated[int, Option(min=1, help="Turns for each, on new rows every time.")] = 5,
    steps: Annotated[int, Option(min=1, help="In a turn.")] = 3,
    width: Annotated[int, Option(min=8, help="A multiple of 8.")] = 256,
):
    """Time a step of each trainer on two replicas."""
    if unknown := {*trainer} - {*KINDS}:
        raise typer.BadParameter(f"Unknown trainer {unknown.pop()!r}. `--help` lists them.")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    cases = {kind: Runner(2, rounds).job(_job, kind, rounds, steps, width) for kind in trainer}
    title = f"A step of TRL's trainers on 2 replicas, {_SEQUENCES_A_REPLICA} sequences each"
    Comparisons(title, "trainer", cases).show(False)


def _job(strategy, kind, rounds, steps, width):
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
    torch.set_flush_denormal(True)
    with tempfile.TemporaryDirectory() as folder:
        _save_llama(folder, width)
        dist.init_process_group("gloo")  # Only now, or Transformers would save on the chief alone.
        return _time(strategy, kind, folder, rounds, steps)


def _time(strategy, kind, folder, rounds, steps):
    import transformers
    import trl

    from shoal.integrations import trl as ours

    a_step = strategy.num_replicas * _SEQUENCES_A_REPLICA // {"DPO": 2, "GRPO": _GROUP}.get(kind, 1)
    rows = _rows(kind, (rounds + 1) * steps * a_step)

    def make(module):
        options = {"reward_funcs": _length} if kind == "GRPO" else {}
        options |= {"args": getattr(trl, f"{kind}Config")(folder, **_settings(kind))}
        trainer = getattr(module, f"{kind}Trainer")(folder, train_dataset=rows, **options)
        vars(trainer.accelerator.ddp_handler).update(
            gradient_as_bucket_view=True, static_graph=True
        )
        return trainer

    pair = side_by_side(strategy, partial(make, ours), partial(make, trl))
    timed = dict(zip(["Shoal", "DDP"], pair, strict=True))
    prepared = {who: each.trainer.train_dataset for who, each in timed.items()}
    starts = {who: count(0, steps * a_step) for who in timed}

    def turn(who):
        start = next(starts[who])
        transformers.set_seed(start + strategy.replica_id * (who == "DDP"))
        return timed[who](prepared[who].select(range(start, start + steps * a_step)))

    take_turns(timed, 1, turn)  # Shoal holds its trials, and DDP makes its buckets again.
    return take_turns(timed, rounds, turn)


def _settings(kind):
    settings = {
        "per_device_train_batch_size": _SEQUENCES_A_REPLICA // (2 if kind == "DPO" else 1),
        **{"num_train_epochs": 1, "learning_rate": 1e-6, "pad_to_multiple_of": None},
        **{"use_cpu": True, "bf16": False, "activation_checkpointing": False},
        **{"ddp_find_unused_parameters": False, "ddp_broadcast_buffers": False},
        **{"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True},
    }
    if kind == "GRPO":
        ending = {"sequence_bias": [[[1], math.log(_WORDS / 32)]]}
        settings |= {"num_generations": _GROUP, "max_completion_length": 64}
        settings |= {"generation_kwargs": ending}
    return settings


def _rows(kind, rows):
    import datasets

    def texts(scale):
        lengths = (10 + (3.8 + 0.8 * torch.randn(rows)).exp()).clamp(max=400) * scale
        numbers = [torch.randint(2, _WORDS, (int(length),)).tolist() for length in lengths]
        return ["".join(f"w{number} " for number in each) for each in numbers]

    datasets.disable_progress_bars()
    torch.manual_seed(0)
    columns = {"SFT": ["text"], "DPO": ["prompt", "chosen", "rejected"], "GRPO": ["prompt"]}[kind]
    return datasets.Dataset.from_dict({k: texts(0.5 if kind == "DPO" else 1) for k in columns})


def _length(completions, **_):
    return [len(each) / 100 for each in completions]


def _save_llama(folder, width):
    import tokenizers
    import transformers

    transformers.logging.disable_progress_bar()
    numbers = {"<pad>": 0, "<eos>": 1} | {f"w{number}": number for number in range(2, _WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>"}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, model_input_names=["input_ids", "attention_mask"], **special
    ).save_pretrained(folder)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4}
    sizes |= {"vocab_size": _WORDS, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(pad_token_id=0, eos_token_id=1, bos_token_id=None, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


if __name__ == "__main__":
    typer.run(main)
