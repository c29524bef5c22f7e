"""A task under Transformers' and Lightning's trainers: with Shoal, and with tuned DDP."""

import logging
import time
import warnings
from functools import partial

import lightning
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from benchmarks.contenders import WARM_CALLS, build, optimizer_of
from shoal.bench.language import trainers
from shoal.bench.timing import take_turns
from shoal.integrations.lightning import ShoalStrategy

_STEPS = 4  # That are timed in a turn.
_WARM_STEPS = 2  # Each `fit` makes a new optimizer, and a new DDP.


def under_transformers(strategy, name, rounds):
    def model():
        return next(iter(build(name).losses))

    task = build(name)
    rows = [task.make_row() for _ in range(_STEPS * task.rows)]
    both = trainers(strategy, model, task.collate, task.rows // strategy.num_replicas)
    turns = dict(zip(("Shoal", "DDP"), both, strict=True))
    take_turns(turns, 1, lambda who: turns[who](rows))  # A warm-up.
    return take_turns(turns, rounds, lambda who: turns[who](rows))


def under_lightning(strategy, name, rounds):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    tuned = {"gradient_as_bucket_view": True, "static_graph": True, "broadcast_buffers": False}
    ways = {"Shoal": ShoalStrategy, "DDP": partial(DDPStrategy, **tuned)}
    modules = {who: _Module(strategy, build(name)) for who in ways}
    task = build(name)
    rows = [task.make_row() for _ in range((_WARM_STEPS + _STEPS) * task.rows)]

    def turn(who):
        devices = strategy.num_replicas if who == "DDP" else 1
        trainer = lightning.Trainer(
            accelerator="cpu", devices=devices, strategy=ways[who](), max_epochs=1, barebones=True
        )
        trainer.fit(modules[who], DataLoader(rows, task.rows // devices, collate_fn=task.collate))
        return modules[who].step_seconds

    for _ in range(0, WARM_CALLS, _WARM_STEPS + _STEPS):
        turn("Shoal")
    return take_turns(ways, rounds, turn)


class _Module(lightning.LightningModule):
    def __init__(self, strategy, task):
        super().__init__()
        self._barrier = strategy.barrier
        ((self.model, self._loss),) = task.losses.items()

    def configure_optimizers(self):
        return optimizer_of(self.model)

    def training_step(self, batch, index):
        if index == _WARM_STEPS:
            self._barrier()
            self._start = time.perf_counter()
        return self._loss(self.model, **batch)

    def on_train_epoch_end(self):
        self._barrier()
        self.step_seconds = (time.perf_counter() - self._start) / _STEPS
