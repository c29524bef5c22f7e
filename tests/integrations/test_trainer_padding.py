"""Shoal's `Trainer` leaves out padding by itself, and gives the stock one's results."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.support.harness import case, run
from tests.support.served import served
from tests.support.texts import WORDS, architecture, padded
from tests.support.whole import Multiplications, seed

ROWS = 12
TEXT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "pad_token_id": 0}
TEXT |= {"num_attention_heads": 2, "vocab_size": WORDS}
DECODER = TEXT | {"num_key_value_heads": 1}
T5 = {"vocab_size": WORDS, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
BART = {"vocab_size": WORDS, "d_model": 16, "pad_token_id": 0} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}

llama = architecture("LlamaForCausalLM", **DECODER)
calm_llama = architecture("LlamaForCausalLM", dropout=0.0, **DECODER)


def with_adapters(build):
    import peft

    return peft.get_peft_model(build(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


def with_counter():
    model = llama()
    model.register_buffer("calls", torch.zeros(()))
    forward = type(model).forward

    def counting(self, input_ids, attention_mask, labels):
        self.calls += 1
        return forward(self, input_ids, attention_mask, labels=labels)

    model.__class__ = type("Counting", (type(model),), {"forward": counting})
    return model


def bart():
    model = architecture("BartForConditionalGeneration", **BART)()
    model.model.encoder.layerdrop = model.model.decoder.layerdrop = 0.0
    return model


class Pooler(nn.Module):
    """It takes the mean over the padding too, if `is_careless(input_ids)`."""

    def __init__(self, is_careless, scale=1.0):
        super().__init__()
        self.encoder = architecture("BertModel", dropout=0.0, **TEXT)()
        self.weight = nn.Parameter(torch.randn(16, 2) * scale)
        self.is_careless = is_careless

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.encoder(input_ids, attention_mask).last_hidden_state
        pooled = hidden.mean(1) if self.is_careless(input_ids) else hidden[:, 0]
        return {"loss": F.cross_entropy(pooled @ self.weight, labels)}


def labelled_padding():
    batch = padded()
    return batch | {"labels": batch["input_ids"]}


def classes():
    return padded() | {"labels": torch.randint(2, (ROWS,))}


def answers():
    places = dict.fromkeys(["start_positions", "end_positions"], torch.zeros(ROWS).long())
    return {key: value for key, value in padded().items() if key != "labels"} | places


def translations():
    target = padded(width=40)
    return padded() | {
        "labels": target["labels"],
        "decoder_attention_mask": target["attention_mask"],
    }


left = partial(padded, side="left")
routed = {"num_local_experts": 4, "output_router_logits": True, "experts_implementation": "eager"}

# A model, its batches, the most of one process's work that a replica may do, and other arguments.
USUAL = {
    "decoder": (llama, padded, 0.25, {}),
    "labels on the padding": (llama, labelled_padding, 0.6, {}),
    "encoder": (architecture("BertForSequenceClassification", **TEXT), classes, 0.25, {}),
    "a softmax over positions": (
        architecture("BertForQuestionAnswering", **TEXT),
        answers,
        0.6,
        {},
    ),
}
FURTHER = {
    "padding on the left": (llama, left, 0.3, {}),
    "learned positions": (
        architecture("GPT2LMHeadModel", vocab_size=WORDS, n_embd=16, n_layer=1, n_head=2),
        *(left, 0.3, {}),
    ),
    "masked words": (architecture("BertForMaskedLM", **TEXT), padded, 0.25, {}),
    "T5": (
        architecture("T5ForConditionalGeneration", decoder_start_token_id=0, **T5),
        *(translations, 0.3, {}),
    ),
    "BART": (bart, translations, 0.3, {}),
    "a router's loss": (architecture("MixtralForCausalLM", **DECODER, **routed), padded, 0.7, {}),
    "a model with state": (with_counter, padded, 0.6, {}),
    "a head that starts at zero": (partial(Pooler, torch.is_tensor, 0.0), classes, 0.6, {}),
    "a loss that differs among batches": (partial(Pooler, lambda x: x.sum() % 2), classes, 1, {}),
    "adapters": (partial(with_adapters, llama), padded, 0.25, {}),
    "checkpointing": (calm_llama, padded, 0.25, {"gradient_checkpointing": True}),
    "adapters and checkpointing": (
        partial(with_adapters, calm_llama),
        *(padded, 0.25, {"gradient_checkpointing": True}),
    ),
    "mixed precision": (llama, padded, 0.25, {"bf16": True}),
    "mixed precision and state": (with_counter, padded, 0.6, {"bf16": True}),
    "smoothed labels": (llama, padded, 0.6, {"label_smoothing_factor": 0.1}),
    "sharded": (llama, padded, 0.45, {"shard": True}),
}


def fit(strategy, kind, build, draw, shard=None, **settings):
    """Returns the results, the multiplications of the last two steps, and `explain`."""
    import transformers

    replicas = strategy.num_replicas
    seed(0)
    model, batches = build().double(), [draw() for _ in range(4)]
    rows = [{key: x[row] for key, x in batch.items()} for batch in batches for row in range(ROWS)]
    arguments = transformers.TrainingArguments(
        "out",
        **dict.fromkeys(
            ["per_device_train_batch_size", "per_device_eval_batch_size"], ROWS // replicas
        ),
        **{"optim": "sgd", "learning_rate": 0.1, "num_train_epochs": 1, "logging_steps": 1},
        **{"save_strategy": "no", "disable_tqdm": True, "use_cpu": True} | settings,
    )
    options = {"shard": shard} if shard and replicas > 1 else {}
    trainer = kind(model, arguments, train_dataset=rows, eval_dataset=rows[:ROWS], **options)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(callback := transformers.TrainerCallback())
    counts = []
    callback.on_step_end = lambda *_, **__: counts.append(work.count)
    with Multiplications() as work:
        trainer.train()
    trainer.evaluate()
    logged = [
        [log.get(key, 0.0) for key in ("loss", "eval_loss")] for log in trainer.state.log_history
    ]
    state = {key: torch.tensor(x.tolist()) for key, x in model.state_dict().items()}
    explained = strategy.explain(model) if replicas > 1 else ""
    return (torch.tensor(logged), state, torch.rand(())), counts[-1] - counts[1], explained


def check(cases):
    import transformers

    from shoal.integrations.transformers import Trainer

    def fit_all(strategy, kind):
        return {name: fit(strategy, kind, *each[:2], **each[3]) for name, each in cases.items()}

    (expected,) = run(1, fit_all, transformers.Trainer)
    for results in run(2, fit_all, Trainer):
        for name, (result, work, explained) in results.items():
            with case(f"{name}: {explained}"):
                assert_close(result, expected[name][0], rtol=1e-5, atol=1e-6)
                assert work / expected[name][1] <= cases[name][2]


@served
def test_it_trains_and_evaluates_as_the_stock_one_with_less_work():
    check(USUAL)


@pytest.mark.extra
@pytest.mark.parametrize("name", FURTHER)
@served
def test_it_does_so_with_other_models_and_settings(name):
    check({name: FURTHER[name]})


class Blend(Pooler):
    """Only rows of the second class read their padding, and by the same operations."""

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.encoder(input_ids, attention_mask).last_hidden_state
        pooled = hidden[:, 0] + hidden.mean(1) * labels[:, None]
        return {"loss": F.cross_entropy(pooled @ self.weight, labels)}


@pytest.mark.extra
@served
def test_an_evaluation_whose_later_batches_read_the_padding_is_right():
    import transformers

    from shoal.integrations.transformers import Trainer

    def evaluate(strategy, kind):
        seed(0)
        batch = padded(2 * ROWS) | {"labels": torch.arange(2 * ROWS) // ROWS}
        rows = [{key: x[row] for key, x in batch.items()} for row in range(2 * ROWS)]
        size = ROWS // strategy.num_replicas
        arguments = transformers.TrainingArguments("out", per_device_eval_batch_size=size)
        return kind(Blend(None).double(), arguments).evaluate(rows)["eval_loss"]

    assert run(2, evaluate, Trainer) == pytest.approx(run(1, evaluate, transformers.Trainer) * 2)
