"""The runs that wrote the checkpoints in `tests/checkpoints/version-*-whole-batch`.

Each has three epochs of three steps, and was stopped after step 4, within the second epoch. A
checkpoint stores each of a loader's generators under the path that leads to it, so the names of
the attributes and variables that hold them here must not change.
"""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import optim
from torch.utils.data import DataLoader, Dataset, default_collate

import shoal
from tests.release.training import fingerprint, loader, network
from tests.support.harness import ROOT, run

FORMATS = (1, 2)  # Sharded jobs write the second.
STOP = 4

SHIFTS = np.random.default_rng()


def folder_of(version):
    return ROOT / f"tests/checkpoints/version-{version}-whole-batch"


class Rows(Dataset):
    def __init__(self, seed):
        self.rows = loader(20, 7).dataset
        self.noise = np.random.default_rng([seed, 0])
        self.others = [{"scales": np.random.default_rng([seed, 1])}]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]

    def jitter(self, x):
        return x * self.others[0]["scales"].uniform(0.5, 1.5) + self.noise.random()


class Shift:
    def __call__(self, x):
        return x + SHIFTS.random()


def collate(samples, transforms):
    x, y = default_collate(samples)
    for transform in transforms:
        x = transform(x)
    return x, y


def noisy_loader(seed):
    """It has generators in attributes, in containers, in a closure and in a global variable."""
    SHIFTS.bit_generator.state = np.random.PCG64([seed, 2]).state
    rows, tilts = Rows(seed), np.random.default_rng([seed, 3])
    transforms = [rows.jitter, Shift(), lambda x: x - tilts.random()]
    return DataLoader(
        rows,
        7,
        shuffle=True,
        collate_fn=partial(collate, transforms=transforms),
        generator=torch.Generator().manual_seed(seed),
    )


def train(version, folder, *, replicas=2, seed=0, stop=None):
    """Go on from the folder's checkpoint, if any. The chief's weights at the start and the end."""
    return run(replicas, _loop, version == 2, folder, seed, stop)[0]


def _loop(strategy, shard, folder, seed, stop):
    model = shoal.distribute(network(4), shard=shard)
    batches = shoal.distribute(noisy_loader(seed))
    optimizer, scheduler = _optimizers(model)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "batches": batches}
    checkpointer = shoal.Checkpointer(strategy, folder, every=STOP, **objects)
    step = checkpointer.restore()
    result = {"resumed at": step, "start": _fingerprints(strategy.full_state_dict(model))}
    for _ in range(batches.epoch, 3):
        for x, y in batches:
            _step(model, optimizer, scheduler, x, y)
            step += 1
            checkpointer.save(step)
            if step == stop:
                return None
    return result | {"end": _fingerprints(strategy.full_state_dict(model))}


def one_process():
    """What `train` returns after a stop, by plain PyTorch."""
    model, batches, weights = network(4), noisy_loader(0), []
    optimizer, scheduler = _optimizers(model)
    for _ in range(3):
        for x, y in batches:
            _step(model, optimizer, scheduler, x, y)
            weights.append(_fingerprints(model.state_dict()))
    return {"resumed at": STOP, "start": weights[STOP - 1], "end": weights[-1]}


def _optimizers(model):
    optimizer = optim.AdamW(model.parameters(), 0.05)
    return optimizer, optim.lr_scheduler.StepLR(optimizer, 3, 0.5)


def _step(model, optimizer, scheduler, x, y):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    scheduler.step()


def _fingerprints(weights):
    return {key: fingerprint(tensor) for key, tensor in weights.items()}
