"""Small models and data whose right results are known."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from tests.support.harness import case, run


class Scalar(nn.Module):
    """One weight, 0 at first. A sample's loss is `w * x`, so its gradient is `x`."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        return self.w * x


def scalar(strategy, **options):
    model = Scalar()
    return strategy.prepare(model, torch.optim.SGD(model.parameters(), lr=1), **options)


def values(*numbers):
    return torch.tensor(numbers, dtype=torch.float64)


def own(strategy, *by_replica):
    """This replica's entry, with lists of numbers as tensors."""
    mine = by_replica[strategy.replica_id]
    return values(*mine) if isinstance(mine, list) else mine


def counting(strategy, last, batch_size):
    """Batches of x = 1, 2, ... last."""
    return strategy.distribute_dataset(DataLoader(values(*range(1, last + 1)), batch_size))


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def network(norm=True, width=200):
    """Wide enough that replicas divide its middle layer's update among them."""
    torch.manual_seed(0)
    middle = [nn.Linear(width, width, bias=False), nn.BatchNorm1d(width) if norm else nn.Identity()]
    return nn.Sequential(
        nn.Linear(6, width), nn.Tanh(), *middle, nn.Tanh(), nn.Linear(width, 3)
    ).double()


class Checkpointed(nn.Sequential):
    """Backward runs each layer but the first again."""

    reentrant = False

    def forward(self, x):
        x = self[0](x)
        for layer in [*self][1:]:
            x = checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


class Reentrant(Checkpointed):
    reentrant = True


def loader(rows=35, batch_size=16):
    """By default the batches have 16, 16 and 3 rows."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(rows, 6, dtype=torch.float64, generator=generator)
    return DataLoader(TensorDataset(x, torch.randint(3, (rows,), generator=generator)), batch_size)


def fit(model, optimizer, batches, epochs=2):
    for _ in range(epochs):
        for x, y in batches:
            step(optimizer, F.cross_entropy(model(x), y))
    return everything(model, optimizer)


def everything(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]}


class Plain:
    """The oracle: a strategy's interface, over nothing but one process of plain PyTorch."""

    num_replicas, replica_id, is_chief, device = 1, 0, True, torch.device("cpu")

    def __init__(self):
        self._prepared = []

    def assert_weights_moved(self, by=1e-4):
        """Equal weights prove nothing if no step has changed them."""
        assert self._prepared
        for pairs in self._prepared:
            alike = [(now, then) for now, then in pairs if now.shape == then.shape]
            assert max((now - then).abs().max() for now, then in alike) > by

    def prepare(self, model, *optimizers, algorithm=None):
        built = [p for p in model.parameters() if not nn.parameter.is_lazy(p)]
        self._prepared.append([(p, p.detach().clone()) for p in built])
        return (model, *optimizers) if optimizers else model

    def distribute_dataset(self, loader):
        return loader

    def weigh(self, count):
        return count.item() if isinstance(count, torch.Tensor) else count

    def mean(self, value):
        return value.detach()

    def reduce(self, op, value):
        return value

    def run(self, fn, args=()):
        return fn(*args)

    def local_results(self, value):
        return (value,)

    def no_sync(self):
        return torch.enable_grad()


def assert_same_as_one_process(results, expected, tolerance=1e-9):
    torch.testing.assert_close(results[0], expected, rtol=tolerance, atol=tolerance)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


def check_loops(n, loops, tolerance=1e-9, **options):
    """Each of `loops` ends on `n` replicas where it does in one process, whose results are
    returned. One job runs them all, since starting it takes longer than most of them do."""

    def job(strategy):
        results = {}
        for name, loop in loops.items():
            with case(name):
                results[name] = loop(strategy)
        return results

    results, expected = run(n, job, **options), {}
    for name, loop in loops.items():
        with case(name):
            expected[name] = loop(oracle := Plain())
            oracle.assert_weights_moved(by=min(100 * tolerance, 0.01))
            assert_same_as_one_process([own[name] for own in results], expected[name], tolerance)
    return expected
