"""The user's own sampler is read as it is at each pass. The oracle is the plain loader."""

import itertools
import pickle
import warnings

import pytest
import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import shoal
from tests.support.harness import assert_all_raised, attempt, run
from tests.support.models import Plain

ROWS = range(11)


def epoch_of(strategy, batches):
    gather = getattr(strategy, "gather", lambda batch: batch)
    return len(batches), [gather(batch).tolist() for batch in batches]


def by_epoch(kind=DistributedSampler):
    return kind(ROWS, 1, 0)


class SelfAdvancing(DistributedSampler):
    def __iter__(self):
        self.epoch += 3
        yield from super().__iter__()


class Curriculum(data.SequentialSampler):
    """It keeps its epoch where nobody could look for it."""

    def __init__(self, rows):
        self.order = list(rows)

    def set_epoch(self, epoch):
        self.order[:] = range(epoch + 3)

    def __iter__(self):
        return iter(self.order)

    def __len__(self):
        return len(self.order)


def with_epochs(make, epochs, is_nested=False):
    def case(strategy):
        sampler = make()
        options = {"batch_sampler": BatchSampler(sampler, 4, False)}
        loader = DataLoader(ROWS, **options) if is_nested else DataLoader(ROWS, 4, sampler=sampler)
        batches = strategy.distribute_dataset(loader)
        for epoch in epochs:
            if epoch is not None:
                sampler.set_epoch(epoch)
            yield epoch_of(strategy, batches)
        assert pickle.dumps(vars(sampler))

    return case


def with_change(change, make_sampler=lambda: None):
    def case(strategy):
        loader = DataLoader(data.Subset(list(ROWS), [*range(7)]), 4, sampler=make_sampler())
        batches = strategy.distribute_dataset(loader)
        yield epoch_of(strategy, batches)
        change(batches)
        yield epoch_of(strategy, batches)

    return case


STEEP = 1e12 ** torch.arange(7.0, dtype=torch.float64)
CASES = {
    "later epochs": with_epochs(by_epoch, [5, 6]),
    "one epoch throughout": with_epochs(by_epoch, [0, 0, 0]),
    "an epoch that lags": with_epochs(by_epoch, [0, None, 1, 2], is_nested=True),
    "a sampler that counts": with_epochs(lambda: by_epoch(SelfAdvancing), [None] * 3),
    "a length by epoch": with_epochs(lambda: Curriculum(ROWS), [4, 2]),
    "weights": with_change(
        lambda b: vars(b.sampler).update(weights=STEEP.flip(0), num_samples=6),
        lambda: data.WeightedRandomSampler(STEEP, 4, replacement=False),
    ),
    "indices": with_change(
        lambda b: setattr(b.sampler, "indices", [2] * 5), lambda: data.SubsetRandomSampler([1] * 3)
    ),
    "batch size": with_change(lambda b: setattr(b.batch_sampler, "batch_size", 3)),
    "another sampler": with_change(lambda b: setattr(b.batch_sampler, "sampler", [3, 1, 2])),
    "growth": with_change(lambda b: b.dataset.indices.extend([9, 8])),
    "collation": with_change(lambda b: setattr(b, "collate_fn", lambda r: -torch.tensor(r))),
}


@pytest.mark.parametrize("replicas", [3, 1])
def test_each_pass_is_the_plain_loaders(replicas):
    def everything(strategy):
        return {name: list(case(strategy)) for name, case in CASES.items()}

    assert run(replicas, everything) == [everything(Plain())] * replicas


def test_epochs_are_announced_to_a_sampler_that_has_served_before():
    def orders(strategy):
        loader = DataLoader(ROWS, 11, sampler=by_epoch())
        twice = [strategy.distribute_dataset(loader) for _ in range(2)]
        return [epoch_of(strategy, batches) for batches in twice for _ in range(4)]

    assert run(2, orders)[0] == list(with_epochs_of_one_batch(range(4))) * 2


def with_epochs_of_one_batch(epochs):
    sampler = DistributedSampler(ROWS, 1, 0)
    for epoch in epochs:
        sampler.set_epoch(epoch)
        yield 1, [list(sampler)]


def test_short_passes_with_the_users_epochs_are_no_replay():
    sampler = DistributedSampler(ROWS, 1, 0)
    batches = shoal.auto_strategy().distribute_dataset(DataLoader(ROWS, 4, sampler=sampler))
    with warnings.catch_warnings(action="error"):
        for epoch in range(4):
            sampler.set_epoch(epoch)
            next(iter(batches))


def test_a_generator_that_is_seeded_again_decides_the_order_and_resumes():
    seeds = [None, 7, 8, 7, None]

    def steps(strategy, state=None):
        generator = torch.Generator().manual_seed(7)
        batches = strategy.distribute_dataset(DataLoader(ROWS, 4, True, generator=generator))
        if state:
            batches.load_state_dict(state)
        for seed in seeds[batches.epoch :]:
            if seed:
                generator.manual_seed(seed + 100 * strategy.replica_id)  # The chief's counts.
            for batch in batches:
                yield strategy.gather(batch).tolist(), batches.state_dict()

    def job(strategy):
        unbroken = list(steps(strategy))
        for stop, (_, state) in enumerate(unbroken, 1):
            assert list(steps(strategy, state)) == unbroken[stop:]
        rows = list(itertools.chain(*(batch for batch, _ in unbroken)))
        return [tuple(rows[start : start + 11]) for start in range(0, 55, 11)]

    orders = run(2, job)[0]
    assert orders[1] == orders[3]
    assert len(set(orders)) == 4
    assert all(sorted(order) == list(ROWS) for order in orders)


def test_a_dataset_that_grows_differently_is_an_error():
    def job(strategy):
        batches = strategy.distribute_dataset(DataLoader(rows := [1, 2], 4))
        rows += [3] * (1 + strategy.replica_id)
        list(batches)

    assert_all_raised(attempt(2, job), shoal.MismatchError, "3 on replica 0 and 4 on replica 1")
