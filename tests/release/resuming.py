"""The runs that wrote the checkpoints in `tests/checkpoints/version-1-algorithms`.

Each has three epochs of three steps, and was stopped after step 4: within an epoch, and within a
round of three steps.
"""

from functools import partial

import torch.nn.functional as F
from torch import optim

import shoal
from tests.release.training import Dropout, fingerprint, loader, network
from tests.support.harness import ROOT, run

FOLDER = ROOT / "tests/checkpoints/version-1-algorithms"
STOP = 4

ALGORITHMS = {
    "synchronous-sgd": shoal.SynchronousSGD,
    "gradient-monitor": lambda: shoal.SynchronousSGD(monitor=shoal.GradientMonitor(every=3)),
    "local-sgd": partial(shoal.LocalSGD, 3),
    "diloco": partial(shoal.DiLoCo, 3),
    "synchronous-averaging": partial(shoal.SynchronousAveraging, 0.3),
    "adaptive-sgd-before-its-change": partial(shoal.AdaptiveSGD, 6),
    "adaptive-sgd-after-its-change": partial(shoal.AdaptiveSGD, 2),
    "pair-averaging": shoal.PairAveraging,
    "parameter-server": lambda: None,
}


def train(name, folder, stop=None):
    """Go on from the folder's checkpoint, if any, and return what each replica ends with."""
    loop = partial(_loop, name=name, folder=folder, stop=stop)
    if name == "parameter-server":
        return shoal.launch(lambda: loop(shoal.ParameterServerStrategy(synchronous=True)), 2, ps=1)
    return run(3 if name == "pair-averaging" else 2, loop)  # With three, gossip has a choice.


def _loop(strategy, name, folder, stop):
    algorithm, model = ALGORITHMS[name](), network(4, Dropout())
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model, optimizer = strategy.prepare(model, optimizer, algorithm=algorithm)
    batches = strategy.distribute_dataset(loader(20, 7, shuffle=True))
    checkpointer = shoal.Checkpointer(
        strategy, folder, every=STOP, model=model, optimizer=optimizer, batches=batches
    )
    step = checkpointer.restore()
    end = {"resumed at": step}
    while batches.epoch < 3:
        for x, y in batches:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            if name == "pair-averaging":
                _take_turns(strategy, optimizer.step)
            else:
                optimizer.step()
            step += 1
            checkpointer.save(step)
            if step == stop:
                return None
    if monitor := getattr(algorithm, "monitor", None):
        end |= {"variance": monitor.variance, "noise scale": monitor.noise_scale}
    return end | {key: fingerprint(tensor) for key, tensor in model.state_dict().items()}


def _take_turns(strategy, act):
    """What gossip reads depends on timing, unless one replica acts at a time."""
    for turn in range(strategy.num_replicas):
        strategy.barrier()
        if turn == strategy.replica_id:
            act()
    strategy.barrier()
