"""A task under Transformers' and Lightning's trainers: with Shoal, tuned DDP, and one process.

A trainer owns its loop, so a turn is a short run. It takes rows, and gives the seconds of a step.
"""

import logging
import math
import time
import warnings
from copy import deepcopy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import lightning
import torch
import transformers
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.contenders import optimizer_of, rows_of
from shoal.bench.language import TimedTrainer, trainers
from shoal.bench.timing import on_all_cores, take_turns
from shoal.compat.trainer import use_one_device
from shoal.integrations.lightning import ShoalStrategy
from shoal.libraries import showing_the_job

_SETTLING_STEPS = 3  # DDP makes its buckets again in the third.
# What the one process has in place of a strategy.
_ALONE = SimpleNamespace(barrier=lambda: None)


def under_transformers(strategy, task, runner):
    def model():
        ((model, loss),) = deepcopy(task).losses.items()
        has_loss = isinstance(model, transformers.PreTrainedModel)
        return model if has_loss else _WithLoss(model, loss)

    ours, stock = trainers(strategy, model, task.collate, task.rows // strategy.num_replicas)

    def alone():
        arguments = replace(stock.trainer.args, per_device_train_batch_size=task.rows)
        use_one_device(arguments, torch.device("cpu"))  # They took the launcher's job for DDP's.
        return transformers.Trainer(model(), arguments, task.collate)

    one = TimedTrainer(_ALONE, alone, partial(showing_the_job, strategy._whole("one")))
    turns = {"Shoal": ours, "DDP": stock, "one": one}
    for who in "DDP", "one":
        _take(strategy, turns, rows_of(task, _SETTLING_STEPS * task.rows), who)
    return _race(strategy, task, runner, turns)


def under_lightning(strategy, task, runner):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")

    def fit(module, make_strategy, devices, rows):
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=devices,
            strategy=make_strategy(),
            max_epochs=1,
            barebones=True,
        )
        # Each `fit` makes a new optimizer, and a new DDP.
        rows = rows[: task.rows] * _SETTLING_STEPS + rows
        trainer.fit(module, DataLoader(rows, task.rows // devices, collate_fn=task.collate))
        return module.step_seconds

    tuned = {"gradient_as_bucket_view": True, "static_graph": True, "broadcast_buffers": False}
    ddp = partial(DDPStrategy, **tuned)
    turns = {
        "Shoal": partial(fit, _Module(strategy, task), ShoalStrategy, 1),
        "DDP": partial(fit, _Module(strategy, task), ddp, strategy.num_replicas),
        "one": partial(fit, _Module(_ALONE, task), lambda: "auto", 1),
    }
    return _race(strategy, task, runner, turns)


def _race(strategy, task, runner, turns):
    seconds = _take(strategy, turns, rows_of(task, task.warm_steps * task.rows), "Shoal")
    steps = max(2 if task.is_large else 4, math.ceil(runner.seconds / seconds))
    rows = rows_of(task, steps * task.rows)
    return take_turns(turns, runner.rounds, partial(_take, strategy, turns, rows))


def _take(strategy, turns, rows, who):
    torch.manual_seed(0)  # DDP and the one process leave it differently on each replica.
    turn = partial(turns[who], rows)
    return strategy.broadcast(on_all_cores(strategy, turn) if who == "one" else turn())


class _WithLoss(nn.Module):
    """Transformers' trainer takes any model that gives its loss."""

    def __init__(self, model, loss):
        super().__init__()
        self.model, self._loss = model, loss
        self.accepts_loss_kwargs = False

    def forward(self, **batch):
        return {"loss": self._loss(self.model, **batch)}


class _Module(lightning.LightningModule):
    def __init__(self, strategy, task):
        super().__init__()
        self._barrier = strategy.barrier
        ((self.model, self._loss),) = deepcopy(task).losses.items()

    def configure_optimizers(self):
        return optimizer_of(self.model)

    def training_step(self, batch, index):
        if index == _SETTLING_STEPS:
            self._barrier()
            self._start = time.perf_counter()
        return self._loss(self.model, **batch)

    def on_train_epoch_end(self):
        self._barrier()
        steps = self.trainer.global_step - _SETTLING_STEPS
        self.step_seconds = (time.perf_counter() - self._start) / steps
