"""The pinned training runs: each loop, on each layout of replicas.

Exact bits depend on the CPU and on torch's build. To compare two versions of Shoal bit for bit, run
`python -m tests.release.cases FILE` under each, on one machine, and `diff` the files.
"""

import sys
from contextlib import nullcontext
from functools import partial
from hashlib import sha256
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn, optim

import shoal
from tests.release.training import DOUBLE, Dropout, fingerprint, loader, network
from tests.support.harness import run

WIDTH = 200


def plain_step(strategy, model, optimizer, x, y):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()


def clipped_step(strategy, model, optimizer, x, y):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()


def accumulated_step(strategy, model, optimizer, x, y):
    optimizer.zero_grad()
    for context, inputs in (strategy.no_sync(), x), (nullcontext(), x / 2):
        with context:
            F.cross_entropy(model(inputs), y).backward()
    optimizer.step()


def weighed_step(strategy, model, optimizer, x, y):
    class_weights = torch.tensor([1, 2, 5], **DOUBLE)
    optimizer.zero_grad()
    strategy.weigh(class_weights[y].sum())
    F.cross_entropy(model(x), y, class_weights).backward()
    optimizer.step()


class Loop:
    """A model, an optimizer and a step. The batches have 16, 16 and 2 rows."""

    def __init__(self, step=plain_step, optimizer=None, middle=nn.Identity, shuffle=False, rows=34):
        self._step = step
        self._optimizer = optimizer or partial(optim.SGD, lr=0.05, momentum=0.9)
        self._middle = middle
        self._loader = partial(loader, rows, 16, shuffle)

    def prepare(self, strategy):
        """The model, the batches, and a function that takes one step."""
        model = network(WIDTH, self._middle())
        model, optimizer = strategy.prepare(model, self._optimizer(model.parameters()))
        step = partial(self._step, strategy, model, optimizer)
        return model, strategy.distribute_dataset(self._loader()), partial(strategy.run, step)

    def train(self, strategy):
        """The state of each of this process's replicas after two epochs."""
        model, batches, step = self.prepare(strategy)
        for _ in range(2):
            for batch in batches:
                step(batch)
        return [copy.state_dict() for copy in strategy.local_results(model)]


LOOPS = {
    "plain": Loop(),
    # A large `eps` keeps Adam from magnifying the rounding of tiny gradients.
    "clipping": Loop(clipped_step, partial(optim.AdamW, lr=0.01, eps=1e-4, fused=True)),
    "batch-norm": Loop(middle=partial(nn.BatchNorm1d, WIDTH, **DOUBLE), rows=37),
    "no-sync": Loop(accumulated_step),
    "weigh": Loop(weighed_step),
    "dropout": Loop(middle=Dropout, shuffle=True),
}


def on_threads(n, fn):
    return [fn(shoal.MirroredStrategy([f"cpu:{index}" for index in range(n)]))]


LAYOUTS = {
    "2-shm": partial(run, 2, transport="shm"),
    "3-shm": partial(run, 3, transport="shm"),
    "2-gloo": partial(run, 2, transport="gloo"),
    "3-gloo": partial(run, 3, transport="gloo"),
    "3-on-two-hosts": partial(run, 3, env=lambda rank: {"SHOAL_HOST": "aab"[rank]}),
    "2-threads": partial(on_threads, 2),
    "3-threads": partial(on_threads, 3),
}

CASES = [f"{loop}/{layout}" for loop in LOOPS for layout in LAYOUTS]


def train(case):
    """Each replica's final `state_dict`."""
    loop, layout = case.split("/")
    return [state for process in LAYOUTS[layout](LOOPS[loop].train) for state in process]


def summarise(state):
    return {key: fingerprint(tensor) for key, tensor in state.items()}


def _digest(state):
    return sha256(b"".join(tensor.numpy().tobytes() for tensor in state.values())).hexdigest()[:16]


if __name__ == "__main__":
    torch.set_num_threads(1)
    lines = [" ".join([case, *map(_digest, train(case))]) for case in CASES]
    Path(sys.argv[1]).write_text("\n".join(lines) + "\n")
    print(f"Wrote {len(lines)} cases from {Path(shoal.__file__).parent}.")
