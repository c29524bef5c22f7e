"""A task, set up in one of the ways that are compared."""

import warnings
from copy import deepcopy
from itertools import chain, count, repeat

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from shoal.bench.contenders import tuned_ddp

_SEE_ALL_ROWS = ("whole", "sharded", "one")
_BATCHES_AN_EPOCH = 100
_PROMPTS, _NEW_TOKENS = 32, 16


def optimizer_of(model):
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def rows_of(task, count):
    """The same rows on every replica, and for every contender."""
    torch.manual_seed(0)
    return [task.make_row() for _ in range(count)]


class Contender:
    """Each public method gives a function to time, on a copy of the task's models.

    `who` is "whole", "sharded", "per-replica", "DDP", "FSDP2", "parts" that never meet, or "one".
    """

    def __init__(self, strategy, task, who):
        self._strategy, self._task, self._who, self._calls = strategy, deepcopy(task), who, count()
        self.models = [self._wrap(model) for model in self._task.losses]

    def training(self):
        return self._training_on(repeat(self._task.collate(self._own_rows(self._task.rows))))

    def loading(self):
        """Training, on rows that are made as they are loaded."""
        strategy, task = self._strategy, self._task
        if self._who == "DDP":
            sampler = DistributedSampler(data := _Made(task), shuffle=False)
            rows = task.rows // strategy.num_replicas
            loader = DataLoader(data, rows, sampler=sampler, collate_fn=task.collate)
        else:
            loader = DataLoader(_Made(task), task.rows, collate_fn=task.collate)
            loader = strategy.distribute(loader) if self._who == "whole" else loader
        return self._training_on(chain.from_iterable(repeat(loader)))

    def evaluation(self):
        batch = self._task.collate(self._own_rows(self._task.rows))
        models = [model.eval() for model in self.models]

        @torch.no_grad()
        def evaluate():
            self._seed()
            return [loss(*models, **batch).item() for loss in self._task.losses.values()]

        return evaluate

    def generation(self):
        prompts, model = self._task.prompt(self._own_rows(_PROMPTS)), self.models[0].eval()
        length = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
        return lambda: model.generate(**prompts, **length)

    def _wrap(self, model):
        if self._who in ("whole", "sharded"):
            return self._strategy.distribute(model, shard=self._who == "sharded")
        wrappers = {"per-replica": self._strategy.prepare, "DDP": tuned_ddp, "FSDP2": _fsdp2}
        return wrappers[self._who](model) if self._who in wrappers else model

    def _own_rows(self, count):
        rows, strategy = rows_of(self._task, count), self._strategy
        is_whole = self._who in _SEE_ALL_ROWS
        return rows if is_whole else rows[strategy.replica_id :: strategy.num_replicas]

    def _training_on(self, batches):
        optimizers = [optimizer_of(model) for model in self.models]

        def train():
            self._seed()
            batch = next(batches)
            for loss, optimizer in zip(self._task.losses.values(), optimizers, strict=True):
                optimizer.zero_grad()
                loss(*self.models, **batch).backward()
                optimizer.step()

        return train

    def _seed(self):
        """Contenders share a generator, and some leave it differently on each replica."""
        own = 0 if self._who in _SEE_ALL_ROWS else self._strategy.replica_id
        torch.default_generator.manual_seed(next(self._calls) + (own << 20))


def _fsdp2(model):
    """Each entry of an outermost `ModuleList` is a unit, and what is left is one more."""
    from torch.distributed.device_mesh import init_device_mesh  # These take a second to import.
    from torch.distributed.fsdp import fully_shard

    def blocks(module):
        is_list = isinstance(module, nn.ModuleList)
        return module if is_list else chain.from_iterable(map(blocks, module.children()))

    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for unit in (*blocks(model), model):
        fully_shard(unit, mesh=mesh)
    return model


class _Made(Dataset):
    """A row costs what making one does. Yet each batch has the same rows, so steps are alike."""

    def __init__(self, task):
        self._make_row, self._rows = task.make_row, rows_of(task, task.rows)

    def __len__(self):
        return _BATCHES_AN_EPOCH * len(self._rows)

    def __getitem__(self, index):
        self._make_row()
        return self._rows[index % len(self._rows)]
