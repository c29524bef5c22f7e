"""Short runs of TRL's trainers on a tiny Llama, with the same whole batch on any replicas."""

import random
import warnings
from typing import NamedTuple

import torch

from shoal.base.errors import ShoalWarning
from tests.support.whole import Multiplications, seed

BATCH = 6
WORDS = [f"w{number}" for number in range(94)]
_CLOCKS = ("runtime", "per_second", "step_time", "total_flos")


class Outcome(NamedTuple):
    logs: list
    weights: dict
    moved: float  # How far the weights are from where they began.
    work: int  # The multiplications of the second step.


def save_models(width=16, **settings):
    """Make the folders "policy", "teacher" and "judge". Jobs inherit what this imports."""
    import datasets
    import tokenizers
    import transformers

    import shoal.integrations.trl  # noqa: F401

    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    numbers = {word: number for number, word in enumerate(["<pad>", "<eos>", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        **{"pad_token": "<pad>", "eos_token": "<eos>"},
        model_input_names=["input_ids", "attention_mask"],
    )
    config = transformers.LlamaConfig(
        **{"vocab_size": len(numbers), "hidden_size": width, "intermediate_size": 24},
        **{"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2},
        **{"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None, "num_labels": 1} | settings,
    )
    seed(0)
    for folder in "policy", "teacher", "judge":
        kind = "LlamaForSequenceClassification" if folder == "judge" else "LlamaForCausalLM"
        getattr(transformers, kind)(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)


def texts(count, key, longest=20):
    draw = random.Random(key)
    return [" ".join(draw.choices(WORDS, k=draw.randint(2, longest))) + " " for _ in range(count)]


def odd_words(completions, **_):
    return [sum(word[-1] in "13579" for word in each.split()) for each in completions]


def _data(kind, rows, longest):
    prompts = {"prompt": texts(rows, 0, longest)}
    pairs = {"chosen": texts(rows, 1, longest), "rejected": texts(rows, 2, longest)}
    labels = {"completion": texts(rows, 1, longest), "label": [n % 3 > 0 for n in range(rows)]}
    own = {"SFT": {"text": texts(rows, 0, longest)}, "DPO": prompts | pairs, "Reward": pairs}
    return (own | {"KTO": prompts | labels}).get(kind, prompts | {"bonus": [*range(rows)]})


def build(strategy, kind, arguments=None, *, lora=False, longest=20, **settings):
    """TRL's own trainer on one replica, and Shoal's on more. The last batch is short."""
    import datasets
    import peft
    import transformers
    import trl

    from shoal.integrations import trl as ours

    replicas, arguments = strategy.num_replicas, dict(arguments or {})
    rows = datasets.Dataset.from_dict(_data(kind, 2 * BATCH + 2, longest))
    usual = {"optim": "sgd", "learning_rate": 0.1, "num_train_epochs": 1, "logging_steps": 1}
    usual |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
    usual |= {"model_init_kwargs": {"dtype": torch.float64}, "activation_checkpointing": False}
    usual |= {f"per_device_{use}_batch_size": BATCH // replicas for use in ("train", "eval")}
    if kind in ("GRPO", "RLOO", "Distillation"):
        usual |= {"max_steps": 3, "max_completion_length": 5}
        usual |= {"generation_kwargs": {"sequence_bias": [[[1], 3.0]]}}  # Some end early.
    if kind in ("GRPO", "RLOO"):
        usual |= {"num_generations": 2, "beta": 0.1}
        arguments.setdefault("reward_funcs", odd_words)
    if kind == "Distillation":
        usual |= {"teacher_model_init_kwargs": {"dtype": "float64"}}
        arguments |= {"teacher_model": "teacher"}
    if lora:
        task = "SEQ_CLS" if kind == "Reward" else "CAUSAL_LM"
        arguments["peft_config"] = peft.LoraConfig(r=2, lora_dropout=0.1, task_type=task)
    own = {name: settings.pop(name) for name in ("shard", "skip_padding") if name in settings}
    arguments |= own if replicas > 1 else {}
    trainer = getattr(ours if replicas > 1 else trl, f"{kind}Trainer")(
        "judge" if kind == "Reward" else "policy",
        args=getattr(trl, f"{kind}Config")("out", **usual | settings),
        **{
            "train_dataset": rows,
            "eval_dataset": rows.select(range(4 if "bonus" in rows[0] else 7)),
        },
        **arguments,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def fit(strategy, *args, **options):
    import transformers

    def weights():
        return {key: torch.tensor(x.tolist()) for key, x in trainer.model.state_dict().items()}

    warnings.simplefilter("error", ShoalWarning)
    trainer, counts = build(strategy, *args, **options), []
    first = weights()
    trainer.add_callback(callback := transformers.TrainerCallback())
    callback.on_step_end = lambda *_, **__: counts.append(work.count)
    with Multiplications() as work:
        trainer.train()
    trainer.evaluate()
    logs = [
        {key: value for key, value in log.items() if not key.endswith(_CLOCKS)}
        for log in trainer.state.log_history
    ]
    last = weights()
    moved = max((last[key] - first[key]).abs().max().item() for key in last)
    return Outcome(logs, last, moved, counts[1] - counts[0])
