"""Shoal's `Trainer` against the stock one, in one process with the same whole batch."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import inspect
import io
import json
import pickle
import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import shoal
from tests.support import harness
from tests.support.served import served

ROWS, BATCH, WORDS = 41, 12, 400  # Enough words for the logits to stay split.
CLOSE = {"rtol": 1e-5, "atol": 1e-6}  # GPT-2 computes its loss in float32.


def on(n, fn, **options):
    return harness.unless_failed(harness.outcomes(n, fn, **options))


def launched(n):
    """A launcher's variables, which make `TrainingArguments` start a process group."""
    shared = {"LOCAL_WORLD_SIZE": str(n), "OMP_NUM_THREADS": "1"}
    return lambda rank: shared | {"LOCAL_RANK": str(rank)}


def gpt2(lora):
    import peft
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": WORDS, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    if lora:
        adapter = peft.LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True)
        model = peft.get_peft_model(model, adapter)
    return model.double()


class Bigrams(nn.Module):
    """For most tests, since a transformer's trials take seconds."""

    _keys_to_ignore_on_save = None

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(40, 5)
        self.blocks = nn.ModuleList(nn.Linear(5, 5) for _ in range(2))
        self.head = nn.Linear(5, 40)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.head(self.blocks[1](self.blocks[0](self.words(input_ids)).tanh()))
        return {"loss": F.cross_entropy(logits[:, :-1].mT, labels[:, 1:]), "logits": logits}


def bigrams(lora=False):
    import peft

    torch.manual_seed(0)
    adapter = peft.LoraConfig(r=2, target_modules=r"blocks\.\d", modules_to_save=["head"])
    return (peft.get_peft_model(Bigrams(), adapter) if lora else Bigrams()).double()


def sentences():
    generator = torch.Generator().manual_seed(1)
    lengths = torch.randint(2, 13, (ROWS,), generator=generator)
    return [{"input_ids": torch.randint(1, 40, (n,), generator=generator)} for n in lengths]


def pad(rows):
    tokens = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels = tokens.masked_fill(tokens == 0, -100)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


def trainer_on(n, folder, model=None, lora=False, extra=None, **settings):
    """Shoal's trainer for `n` replicas, or with 0 the stock one. The whole batch is the same."""
    import transformers

    from shoal.integrations.transformers import Trainer

    rows = BATCH // max(n, 1)
    defaults = {
        "per_device_train_batch_size": rows,
        "per_device_eval_batch_size": rows,
        "gradient_accumulation_steps": 3,  # An epoch's last step has one batch, of five rows.
        "max_grad_norm": 0.01,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-6,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    args = transformers.TrainingArguments(folder, **defaults | settings)
    data = {"data_collator": pad, "train_dataset": sentences(), "eval_dataset": sentences()}
    extra = extra or {}
    model = None if "model_init" in extra else model or bigrams(lora)
    return (Trainer if n else transformers.Trainer)(model, args, **data | extra)


def fit(n, folder, *args, resume=None, **options):
    """Train, evaluate and save. Returns what every replica must agree on."""
    trainer = trainer_on(n, folder, *args, **options)
    trainer.train(resume)
    trainer.evaluate()
    predictions = torch.from_numpy(trainer.predict(sentences()).predictions)
    trainer.save_model()
    kept = ("loss", "grad_norm", "eval_loss", "eval_mean", "step", "total_flos")
    history = [{k: float(log[k]) for k in kept if k in log} for log in trainer.state.log_history]
    return history, predictions


def weights_in(folder):
    (path,) = Path(folder).glob("*.safetensors")
    return load_file(path)


def assert_as_stock(results, expected, folder="ours"):
    for result in results:
        assert_close(result, expected, **CLOSE)
    assert_close(weights_in(folder), weights_in("stock"), **CLOSE)


def sharded(shard, **extra):
    return {"extra": extra | ({"shard": True} if shard else {})}


@served
def test_three_replicas_train_and_evaluate_as_one_process_does():
    metrics = {"compute_metrics": lambda result: {"mean": result.predictions.mean()}}

    def work(n, lora, shard=False):
        folder = f"{'ours' if n else 'stock'}-{lora}"
        result = fit(n, folder, gpt2(lora), **sharded(shard, **metrics))
        shoal.get_strategy().barrier()
        return result, weights_in(folder)

    def job(expected):
        for lora, shard in (False, True), (True, False):  # Resuming has the other two.
            with harness.case(f"lora={lora}, shard={shard}"):
                assert_close(work(3, lora, shard), expected[lora], **CLOSE)

    (expected,) = on(1, lambda: [work(0, lora) for lora in (False, True)])
    for (history, _), _ in expected:
        assert history[0]["grad_norm"] > 0.01  # So it was clipped.
        assert history[-1]["eval_loss"] < history[0]["loss"] - 0.003
    on(3, lambda: job(expected))


@served
def test_a_process_group_that_the_arguments_started_changes_nothing():
    def work():
        result = fit(3, "ours", use_cpu=True)
        assert dist.group.WORLD is not None
        return result

    assert_as_stock(on(3, work, env=launched(3)), *on(1, lambda: fit(0, "stock")))


@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "LoRA"])
@served
@pytest.mark.extra_for(lora=False)
def test_a_checkpoint_resumes_at_another_size_sharded_or_not(lora):
    options = {"lora": lora, "save_strategy": "steps", "save_steps": 1}
    (expected,) = on(1, lambda: fit(0, "stock", **options))
    on(3, lambda: fit(3, "0", **options, **sharded(True)))
    names = [{path.name for path in Path(f, "checkpoint-1").iterdir()} for f in ("0", "stock")]
    assert names[0] == names[1]
    for step, (n, shard) in enumerate([(2, True), (3, False), (0, False)], 1):
        resume = f"{step - 1}/checkpoint-{step}"
        work = functools.partial(fit, n, f"{step}", resume=resume, **options, **sharded(shard))
        assert_as_stock(on(max(n, 1), work), expected, f"{step}")


@served
def test_a_sharded_model_takes_adafactor_and_saves_itself():
    def work(n, shard=False):
        result = fit(n, f"{n}", model := gpt2(False), optim="adafactor", **sharded(shard))
        model.save_pretrained(f"saved-{n}")
        shoal.get_strategy().barrier()
        return result, weights_in(f"saved-{n}")

    (expected,) = on(1, lambda: work(0))
    assert_close(on(2, lambda: work(2, True)), [expected] * 2, **CLOSE)


@served
def test_early_stopping_ends_all_replicas_with_the_best_model():
    import transformers

    def work(n, folder, shard=False):
        stopping = transformers.EarlyStoppingCallback(1)
        options = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
        options |= {"load_best_model_at_end": True, "save_total_limit": 1}
        options |= {"greater_is_better": True}  # So the first model is the best.
        return fit(n, folder, **options, **sharded(shard, callbacks=[stopping]))

    (expected,) = on(1, lambda: work(0, "stock"))
    assert expected[0][-1]["step"] == 2
    for shard in False, True:
        assert_as_stock(on(2, functools.partial(work, 2, f"{shard}", shard)), expected, f"{shard}")
        assert [path.name for path in Path(f"{shard}").glob("checkpoint-*")] == ["checkpoint-1"]


class Noisy(list):
    def __getitem__(self, index):
        tokens = super().__getitem__(index)["input_ids"]
        return {"input_ids": tokens - torch.randint(2, tokens.shape)}


@served
def test_model_init_and_random_loader_workers_keep_their_meaning():
    def work(n, folder):
        extra = {"model_init": lambda: bigrams(), "train_dataset": Noisy(sentences())}
        return fit(n, folder, extra=extra, dataloader_num_workers=1)

    assert_as_stock(on(2, lambda: work(2, "ours")), *on(1, lambda: work(0, "stock")))


@served
def test_only_the_chief_logs_and_writes():
    def work():
        folder = f"replica-{shoal.get_strategy().replica_id}"
        with contextlib.redirect_stdout(io.StringIO()) as output:
            trainer = trainer_on(2, folder, save_strategy="epoch", num_train_epochs=1)
            trainer.train()
            trainer.save_state()
            trainer.accelerator.print("done")
        for twin in copy.deepcopy(trainer.args), pickle.loads(pickle.dumps(trainer.args)):
            assert type(twin).__module__.startswith("transformers")
        if trainer.accelerator.is_main_process:
            trainer.save_model()  # No other replica is needed.
        assert dataclasses.replace(trainer.args, seed=1).seed == 1
        return output.getvalue()

    chief, other = on(2, work)
    assert "grad_norm" in chief
    assert other == ""
    # All ask for this file, which is written once if they name the same folder.
    assert {path.name for path in Path("replica-1").rglob("*.*")} <= {"rng_state.pth"}
    assert json.loads(Path("replica-0/trainer_state.json").read_text())["global_step"] == 2
    assert b"shoal" not in Path("replica-0/training_args.bin").read_bytes()


@served
def test_what_cannot_work_is_told():
    def work():
        strategy = shoal.get_strategy()
        prepared = strategy.prepare(bigrams())
        with pytest.raises(ValueError, match="plain model"):
            trainer_on(2, "run", prepared)
        with pytest.raises(shoal.ShoalError, match=r"shoal\.integrations\.transformers"):
            trainer_on(0, "run", prepared).evaluate()

        for name in "auto_find_batch_size", "enable_jit_checkpoint":
            with pytest.raises(ValueError, match=name):
                trainer_on(2, "run", **{name: True})
        with pytest.warns(shoal.ShoalWarning, match="already distributed without `shard`"):
            trainer_on(2, "run", strategy.distribute(bigrams()), **sharded(True))
        for shard in False, True:
            with pytest.raises(shoal.ShoalError, match=r"meta device.*weights="):
                trainer_on(2, "run", bigrams().to("meta"), **sharded(shard))

        trainer = trainer_on(2, "run", max_steps=1, save_strategy="epoch")
        with pytest.raises(ValueError, match="own trials"):
            trainer.hyperparameter_search()
        trainer.train()
        with pytest.raises(shoal.CheckpointError, match="Only some replicas"):
            trainer.train("run/checkpoint-1" if strategy.is_chief else "elsewhere")
        with pytest.raises(shoal.CheckpointError, match="batches of 12 rows, and this run has 6"):
            trainer_on(4, "run", max_steps=1).train(True)

    on(2, work)


@served
def test_the_manuals_example_runs():
    page = (harness.ROOT / "docs/transformers.md").read_text()
    on(2, lambda: exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {}), env=launched(2))
    assert weights_in("run/final")


@served
def test_the_released_signature_still_holds():
    from shoal.integrations.transformers import Trainer

    released = tomllib.loads((harness.ROOT / "tests/release/interface.toml").read_text())
    pinned = eval(f"lambda {released['integrations']['transformers.Trainer'][1:-1]}: None")
    actual = inspect.signature(Trainer).parameters
    for name, was in inspect.signature(pinned).parameters.items():
        assert (actual[name].kind, actual[name].default) == (was.kind, was.default)


def test_a_missing_extra_is_named():
    def work():
        sys.modules["accelerate"] = None
        importlib.import_module("shoal.integrations.transformers")

    results = harness.outcomes(1, work)
    harness.assert_all_raised(results, ImportError, "`accelerate` is not installed")


@served
def test_torchmetrics_counts_each_row_once_though_a_process_group_is_open():
    def count(prediction):
        from torchmetrics import SumMetric

        (rows := SumMetric()).update(len(prediction.label_ids))
        return {"rows": rows.compute().item()}

    def work():
        metrics = trainer_on(2, "ours", extra={"compute_metrics": count}).evaluate()
        return dist.group.WORLD is not None, metrics["eval_rows"]

    assert on(2, work, env=launched(2)) == [(True, ROWS)] * 2
