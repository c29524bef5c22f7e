"""The jobs behind `test_lightning.py`. The oracle is Lightning's own strategy for one device."""

import inspect
import io
import logging
import os
import re
import signal
import tomllib
import warnings
from contextlib import chdir, redirect_stdout
from functools import partial
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    WeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import SIGTERMException
from safetensors.torch import save_model

import shoal
from shoal.compat.sharding import is_shard
from shoal.integrations.lightning import ShoalStrategy
from shoal.whole.model import PART_OF_THE_SCRIPT
from tests.integrations import lightning_modules as modules
from tests.integrations.lightning_modules import LanguageModel, loader, pad
from tests.support.harness import ROOT, case, outcomes, unless_failed

CLIPPED = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
TRAININGS = {
    LanguageModel: CLIPPED,
    modules.WithLoRA: CLIPPED,
    modules.Skipping: CLIPPED,
    modules.Manual: {},
}


def alone():
    return "auto"


def sharded():
    return ShoalStrategy(shard=True)


def on(n, fn, *args):
    return unless_failed(outcomes(n, partial(fn, *args)))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


def trainer_for(strategy, **options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    usual = dict.fromkeys(quiet, False) | {"max_epochs": 2, "precision": "64-true"}
    return L.Trainer(strategy=strategy(), **usual | options)


def build(kind=LanguageModel):
    torch.manual_seed(0)
    return kind().double()


def weights_of(model):
    state = model.state_dict()
    return {name: t.full_tensor() if is_shard(t) else t.clone() for name, t in state.items()}


# ---- Training, evaluating and predicting ----


def train(kind, strategy):
    model, trainer = build(kind), trainer_for(strategy, max_epochs=1, **TRAININGS[kind])
    start = weights_of(model)
    trainer.fit(model, loader(shuffle=True), loader(20))
    weights = weights_of(model)
    assert any(not torch.equal(weights[name], start[name]) for name in start)
    assert any(map(is_shard, model.parameters())) == (strategy is sharded)
    if trainer.world_size > 1:
        explanation = shoal.get_strategy().explain(model)
        assert explanation.startswith("100% of the work is divided"), explanation
    results = {"weights": weights, "logged": dict(trainer.callback_metrics)}
    if kind is LanguageModel:  # The last batch has one row.
        results["validate"] = trainer.validate(model, loader(20), verbose=False)
        results["predict"] = trainer.predict(model, loader(20))
    return results


def check_training(folder):
    cases = [(LanguageModel, ShoalStrategy), (modules.Skipping, ShoalStrategy)]
    cases += [(kind, sharded) for kind in (LanguageModel, modules.WithLoRA, modules.Manual)]

    def job(expected):
        for kind, strategy in cases:
            with case(f"{kind.__name__}, {strategy.__name__}"):
                assert_close(train(kind, strategy), expected[kind.__name__])
        assert not dist.is_initialized()

    on(3, job, *on(1, lambda: {kind.__name__: train(kind, alone) for kind in TRAININGS}))


# ---- Checkpoints ----


def train_and_save(strategy, folder, epochs, start=None):
    model, saver = build(), ModelCheckpoint(folder, "best", monitor="loss")
    options = {"callbacks": [saver], "enable_checkpointing": True, "max_epochs": epochs}
    trainer = trainer_for(strategy, **options, **CLIPPED)
    trainer.fit(model, loader(21), loader(41), ckpt_path=start and start / "best.ckpt")
    with torch.no_grad():
        model.bias.zero_()
    return trainer.test(dataloaders=loader(41), ckpt_path="best", verbose=False)


def check_resuming(folder):
    """One epoch each: on Lightning alone, and on Shoal at several sizes, sharded or not."""
    (expected,) = on(1, train_and_save, alone, folder / "unbroken", 4)
    start = None
    for epoch, (n, strategy) in enumerate(
        [(1, alone), (3, sharded), (2, sharded), (2, ShoalStrategy)], 1
    ):
        results = on(n, train_and_save, strategy, folder / str(epoch), epoch, start)
        start = folder / str(epoch)
    assert_close(results, [expected] * 2)
    saved, unbroken = (torch.load(each / "best.ckpt") for each in (start, folder / "unbroken"))
    assert saved["epoch"] == 3
    assert_close(saved["state_dict"], unbroken["state_dict"])
    assert_close(saved["optimizer_states"][0]["state"], unbroken["optimizer_states"][0]["state"])


def average_and_save(strategy, path):
    averaging = WeightAveraging()
    trainer = trainer_for(strategy, max_epochs=1, callbacks=[averaging])
    trainer.fit(build(), loader(21))
    trainer.save_checkpoint(path)
    saved = torch.load(path)
    return saved["state_dict"], saved["current_model_state"]


def check_averaging(folder):
    (expected,) = on(1, average_and_save, alone, folder / "alone.ckpt")
    assert_close(on(2, average_and_save, sharded, folder / "sharded.ckpt"), [expected] * 2)


def train_until_sigterm(strategy, folder, hook, has_group=False):
    """Only the last replica has the signal."""
    if has_group:
        dist.init_process_group("gloo")
    model, handled = build(), []
    signal.signal(signal.SIGTERM, handler := lambda *_: handled.append(True))

    def send(trainer, *_):
        if trainer.global_rank == trainer.world_size - 1:
            signal.raise_signal(signal.SIGTERM)

    callbacks = [LambdaCallback(**{hook: send}), OnExceptionCheckpoint(folder)]
    options = {"callbacks": callbacks, "enable_checkpointing": True, "num_sanity_val_steps": 0}
    trainer = trainer_for(strategy, default_root_dir=folder, **options)
    with pytest.raises(SIGTERMException):
        trainer.fit(model, loader(41), loader(41))
    assert handled == [True]
    assert signal.getsignal(signal.SIGTERM) is handler
    saved = torch.load(folder / "on_exception.ckpt")
    return saved["global_step"], saved["state_dict"]


def check_sigterm(folder):
    for hook, n, strategy, has_group in [
        ("on_train_batch_start", 3, sharded, False),
        ("on_validation_batch_start", 2, ShoalStrategy, True),
    ]:
        (expected,) = on(1, train_until_sigterm, alone, folder / "alone" / hook, hook)
        results = on(n, train_until_sigterm, strategy, folder / hook, hook, has_group)
        assert_close(results, [expected] * n)


# ---- Ranks ----


def with_noise(rows):
    return pad([row[torch.randperm(len(row))] for row in rows])


class Data(L.LightningDataModule):
    was_prepared = False

    def prepare_data(self):
        self.was_prepared = torch.rand(()).item() < 1

    def train_dataloader(self):
        return loader(21, shuffle=True, num_workers=1, collate_fn=with_noise)

    def val_dataloader(self):
        return loader(41)


def train_with_callbacks(strategy, folder):
    L.seed_everything(0, workers=True)
    model, data = build(), Data()
    model.example_input_array = torch.ones(4, 3, dtype=torch.long)
    stopping = EarlyStopping("loss", min_delta=100, patience=1)
    options = {"logger": CSVLogger(folder), "max_epochs": 9, "precision": "64-true"}
    trainer = L.Trainer(strategy=strategy(), callbacks=[stopping], **options)
    with redirect_stdout(io.StringIO()) as output:
        trainer.fit(model, datamodule=data)
    ranks = trainer.global_rank, rank_zero_only.rank, trainer.local_rank, trainer.world_size
    did = trainer.is_global_zero, data.was_prepared, "Epoch" in output.getvalue()
    return ranks, did, (trainer.current_epoch, weights_of(model))


def files_in(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


def check_ranks(folder):
    ((*_, expected),) = on(1, train_with_callbacks, alone, folder / "alone")
    results = on(3, train_with_callbacks, ShoalStrategy, folder / "job")
    assert expected[0] == 2
    for rank, (ranks, did, result) in enumerate(results):
        assert ranks == (rank, rank, rank, 3)
        assert did == (rank == 0,) * 3
        assert_close(result, expected)
    assert files_in(folder / "job") == files_in(folder / "alone")


def check_hosts(folder):
    def job():
        rank = int(os.environ["RANK"])
        shoal.get_strategy()
        with mock.patch("socket.gethostname", return_value="aab"[rank]):
            strategy = ShoalStrategy()
        assert (strategy.node_rank, strategy.local_rank) == [(0, 0), (0, 1), (1, 0)][rank]
        assert strategy.broadcast(Path(str(rank)), 1) == Path("1")
        assert strategy.reduce_boolean_decision(rank == 1, all=False)
        assert not strategy.reduce_boolean_decision(rank != 1)

    on(3, job)


# ---- Lightning's own classes, with a model that the script has distributed ----


def use_stock_trainer(model):
    options = {"logger": CSVLogger("."), "max_epochs": 2, "precision": "64-true"}
    trainer = L.Trainer(callbacks=[ModelCheckpoint(monitor="loss")], **options, **CLIPPED)
    with redirect_stdout(io.StringIO()):
        trainer.fit(model, loader(21, shuffle=True), loader(20))
        return trainer.validate(dataloaders=loader(20), ckpt_path="best")


def use_fabric(model):
    fabric, network = L.Fabric(precision="64-true"), model.network
    network, optimizer = fabric.setup(network, torch.optim.SGD(network.parameters(), 0.1))
    for tokens in fabric.setup_dataloaders(loader(21, shuffle=True)):
        fabric.backward(loss := network(tokens).square().mean())
        optimizer.step()
    fabric.save("last.ckpt", {"network": network})
    return fabric.all_reduce(loss.detach(), reduce_op="sum")


def check_stock(folder):
    def job(use, distributes):
        PART_OF_THE_SCRIPT.clear()  # Such a script has not imported Shoal's strategy.
        rank_zero_only.rank = int(os.environ["RANK"])  # As when it imports Lightning.
        os.chdir(folder / use.__name__ / str(distributes))
        model = build()
        if distributes:
            dist.init_process_group("gloo")  # torchmetrics must not add up its counts over this.
            shoal.distribute(model)
        return use(model), weights_of(model), files_in(Path())

    for use in use_stock_trainer, use_fabric:
        for distributes in False, True:
            (folder / use.__name__ / str(distributes)).mkdir(parents=True)
        ((*expected, expected_files),) = on(1, job, use, False)
        for *results, files in on(2, job, use, True):
            assert_close(results, expected)
            assert files == expected_files


# ---- The interface ----


def refuses_a_model_without_weights():
    for strategy in ShoalStrategy, sharded:
        with pytest.raises(shoal.ShoalError, match=r"meta device.*weights="):
            trainer_for(strategy).fit(build().to("meta"), loader())


def check_interface(folder):
    save_model(build(), folder / "start.safetensors")

    def job():
        for devices in "auto", 1, 2:
            assert trainer_for(ShoalStrategy, devices=devices).world_size == 2
        with pytest.raises(ValueError, match=r"devices=4 .* 2 replicas .* `shoal run -n 4"):
            trainer_for(ShoalStrategy, devices=4)
        with pytest.raises(ValueError, match=r"num_nodes=2, .* on 1 host"):
            trainer_for(ShoalStrategy, devices=2, num_nodes=2)
        refuses_a_model_without_weights()
        model = build()
        with torch.device("meta"):
            model.network = modules.Network().double()
        shoal.distribute(model, shard=True, weights=folder / "start.safetensors")
        assert_close(
            *(
                trainer_for(strategy).test(each, loader(41), verbose=False)
                for strategy, each in ((ShoalStrategy, model), (alone, build()))
            )
        )
        blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/lightning.md").read_text(), re.S)
        with chdir(folder), redirect_stdout(io.StringIO()):
            exec("\n".join(blocks), {"__name__": "__main__"})

    on(2, job)
    on(1, refuses_a_model_without_weights)
    released = tomllib.loads((ROOT / "tests/release/interface.toml").read_text())["integrations"]
    old = inspect.signature(eval(f"lambda {released['lightning.ShoalStrategy'][1:-1]}: None"))
    new = inspect.signature(ShoalStrategy).parameters
    assert all(new[name].default == was.default for name, was in old.parameters.items())


def check(subject):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # Each job makes Shoal's own an error again.
        globals()[f"check_{subject}"](Path.cwd())
