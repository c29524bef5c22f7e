"""A task, set up in one of the ways that are compared."""

from itertools import count

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from benchmarks.tasks import TASKS
from shoal.bench.contenders import tuned_ddp

WARM_CALLS = 18  # Shoal tries each module at first, and again after 16 calls. Then it seldom does.
_SEE_ALL_ROWS = ("whole", "sharded", "one")


def build(name):
    """The same task and weights on every replica, and in every contender."""
    torch.set_flush_denormal(True)  # A model that has learnt its batch by heart has slow gradients.
    torch.manual_seed(0)
    return TASKS[name]()


def optimizer_of(model):
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


class Contender:
    """`who` is "whole", "sharded", "per-replica", "DDP", "parts" that never meet, or "one"."""

    def __init__(self, strategy, name, who):
        self._strategy, self._who, self._steps = strategy, who, count()
        self._task = task = build(name)
        rows = [task.make_row() for _ in range(task.rows)]
        own = rows[strategy.replica_id :: strategy.num_replicas]
        self._batch = task.collate(rows if who in _SEE_ALL_ROWS else own)
        self.models = [self._wrap(model) for model in task.losses]
        self._optimizers = [optimizer_of(model) for model in self.models]

    def _wrap(self, model):
        if self._who in ("whole", "sharded"):
            return self._strategy.distribute(model, shard=self._who == "sharded")
        if self._who == "per-replica":
            return self._strategy.prepare(model)
        return tuned_ddp(model) if self._who == "DDP" else model

    def train(self, batch=None):
        self._seed()
        for loss, optimizer in zip(self._task.losses.values(), self._optimizers, strict=True):
            optimizer.zero_grad()
            loss(*self.models, **batch or self._batch).backward()
            optimizer.step()

    @torch.no_grad()
    def evaluate(self):
        self._seed()
        for model in self.models:
            if model.training:
                model.eval()
        return [loss(*self.models, **self._batch).item() for loss in self._task.losses.values()]

    def epoch(self, batches):
        """A function that trains on so many batches, whose rows are made as they are loaded."""
        strategy, task = self._strategy, self._task
        data = _Made(task.make_row, batches * task.rows)
        if self._who == "DDP":
            rows, sampler = task.rows // strategy.num_replicas, DistributedSampler(data)
            loader = DataLoader(data, rows, sampler=sampler, collate_fn=task.collate)
        else:
            loader = DataLoader(data, task.rows, shuffle=True, collate_fn=task.collate)
            loader = strategy.distribute(loader) if self._who == "whole" else loader

        def run():
            self._seed()
            for batch in loader:
                self.train(batch)

        return run

    def _seed(self):
        """Contenders share a generator, and some leave it differently on each replica."""
        own = 0 if self._who in _SEE_ALL_ROWS else self._strategy.replica_id
        torch.default_generator.manual_seed(next(self._steps) + (own << 20))


class _Made(Dataset):
    def __init__(self, make_row, length):
        self._make_row, self._length = make_row, length

    def __len__(self):
        return self._length

    def __getitem__(self, index):
        return self._make_row()
