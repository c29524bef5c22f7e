"""Each algorithm equals a plain single-process simulation of its rule."""

import collections
import copy
import math
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import shoal
from tests.support.harness import assert_all_raised, attempt, run
from tests.support.models import Scalar, counting, loader, network, own, scalar, step, values
from tests.support.strategies import cpus

N = 3


def make(model):
    return optim.SGD(model.parameters(), 0.05, momentum=0.9)


def batches():
    return loader(rows=44, batch_size=7)  # The last has 2 rows, so one share is empty.


def means(models):
    return [
        torch.stack(each).mean(0) for each in zip(*(m.parameters() for m in models), strict=True)
    ]


def assign(models, fn):
    for model in models:
        for index, parameter in enumerate(model.parameters()):
            parameter.copy_(fn(index, parameter))


def simulate(algorithm):
    models = [network(norm=False, width=8) for _ in range(N)]
    optimizers = [make(model) for model in models]
    outer_model = copy.deepcopy(models[0])
    outer = optim.SGD(outer_model.parameters(), 0.7, momentum=0.9, nesterov=True)
    for t, (x, y) in enumerate(batches()):
        is_synchronous = t >= getattr(algorithm, "change_step", math.inf)
        if t == getattr(algorithm, "change_step", None):
            for model, optimizer in zip(models[1:], optimizers[1:], strict=True):
                model.load_state_dict(models[0].state_dict())
                optimizer.load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
        for r, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
            inputs, targets = (
                (x, y) if is_synchronous else (x.tensor_split(N)[r], y.tensor_split(N)[r])
            )
            optimizer.zero_grad()
            if len(inputs):
                F.cross_entropy(model(inputs), targets).backward()
        with torch.no_grad():
            if hasattr(algorithm, "alpha") and not is_synchronous:
                assign(models, lambda i, w, mean=means(models): 0.9 * w + 0.1 * mean[i])  # noqa: B008
            for optimizer in optimizers:
                optimizer.step()
            if (t + 1) % getattr(algorithm, "sync_every", math.inf) == 0:
                target = means(models)
                if isinstance(algorithm, shoal.DiLoCo):
                    for start, mean in zip(outer_model.parameters(), target, strict=True):
                        start.grad = start - mean
                    outer.step()
                    target = list(outer_model.parameters())
                assign(models, lambda i, w, target=target: target[i])
    return [list(model.parameters()) for model in models], means(models)


def train(strategy, algorithm):
    model = network(norm=False, width=8)
    model, optimizer = strategy.prepare(model, make(model), algorithm=algorithm)
    for batch in strategy.distribute_dataset(batches()):
        strategy.run(lambda x, y: step(optimizer, F.cross_entropy(model(x), y)), batch)
    drifted = [copy.deepcopy(list(each.parameters())) for each in strategy.local_results(model)]
    strategy.synchronize(model)
    return drifted, list(model.parameters())


@pytest.mark.parametrize("transport", ["shm", "gloo", "threads"])
@pytest.mark.parametrize(
    "algorithm",
    [
        shoal.SynchronousAveraging(),
        shoal.AdaptiveSGD(3),
        shoal.AdaptiveSGD(0),
        shoal.LocalSGD(2),
        shoal.DiLoCo(2),
    ],
    ids=repr,
)
@pytest.mark.extra_for(transport="gloo")
def test_an_algorithm_follows_its_rule(algorithm, transport):
    if transport == "threads":
        results = [train(shoal.MirroredStrategy(cpus(N)), algorithm)]
    else:
        results = run(N, train, algorithm, transport=transport)
    each, mean = simulate(algorithm)
    close = {"rtol": 1e-9, "atol": 1e-9}
    torch.testing.assert_close([w for drifted, _ in results for w in drifted], each, **close)
    torch.testing.assert_close([w for _, w in results], [mean] * len(results), **close)


def test_synchronize_averages_buffers():
    def work(strategy):
        norm = nn.BatchNorm1d(1).double()
        strategy.prepare(norm, optim.SGD(norm.parameters()), algorithm=shoal.PairAveraging())
        for _ in range(1 + 2 * strategy.replica_id):
            norm(own(strategy, [0, 0], [10, 10])[:, None])
        strategy.synchronize(norm)
        return norm.running_mean.item(), norm.num_batches_tracked.item()

    assert run(2, work) == [(pytest.approx(2.71 / 2), 2)] * 2


@pytest.mark.parametrize("algorithm", [shoal.LocalSGD(1), shoal.SynchronousAveraging()], ids=repr)
def test_skipping_a_batch_alone_is_an_error(algorithm):
    def work(strategy):
        model, optimizer = scalar(strategy, algorithm=algorithm)
        for x in counting(strategy, 6, 2):
            if x.item() != 4:
                step(optimizer, model(x).mean())

    assert_all_raised(attempt(2, work), shoal.MismatchError, "batch 1", "batch 2")


@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.parametrize("fuse", [True, False])
def test_pair_averaging(transport, fuse):
    def work(strategy):
        model = nn.ParameterList(own(strategy, [1], [3]) for _ in range(2))
        optimizer = optim.SGD(model.parameters(), 0.01)
        strategy.prepare(model, optimizer, algorithm=shoal.PairAveraging(fuse=fuse))
        assert [w.item() for w in model] == [1, 1]
        for turn, gradient in ((1, -200), (0, 0.5)):  # Replica 1 first publishes 3.
            if strategy.replica_id == turn:
                step(optimizer, sum(model) * gradient)
            strategy.barrier()
        return [w.item() for w in model]

    assert run(2, work, transport=transport) == [pytest.approx([1.995] * 2), pytest.approx([3] * 2)]


def test_gossip_keeps_weights_that_were_loaded_after_prepare():
    def work(strategy):
        model, optimizer = scalar(strategy, algorithm=shoal.PairAveraging())
        for turn in range(2):
            if turn == strategy.replica_id:
                model.load_state_dict({"w": values(5)[0]})
                step(optimizer, model(0))
            strategy.barrier()
        return model.w.item()

    assert run(2, work) == [5, 5]


def test_peers_are_picked_uniformly():
    strategy, asked = shoal.MirroredStrategy(cpus(4)), collections.Counter()
    model, optimizer = scalar(strategy, algorithm=shoal.PairAveraging())
    borrow = strategy.store.borrow
    strategy.store.borrow = lambda peer, *rest, **options: (
        asked.update([(strategy.replica_id, peer)]),
        borrow(peer, *rest, **options),
    )[1]
    for _ in range(300):
        strategy.run(lambda: step(optimizer, model(1)))
    assert set(asked) == {(a, b) for a in range(4) for b in range(4) if a != b}
    assert all(70 < count < 130 for count in asked.values())


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_nothing_holds_gossiping_replicas_in_step(transport):
    def work(strategy):
        model = network(width=8)
        model, optimizer = strategy.prepare(model, make(model), algorithm=shoal.PairAveraging())
        shared = strategy.distribute_dataset(list(loader(rows=32)))
        data = list(loader(rows=16 * (3 - strategy.replica_id)))
        mine = strategy.distribute_datasets_from_function(lambda _: data)
        if not strategy.is_chief:  # It starts only when the chief has finished.
            strategy.store.request(0, "finished", wait=30)
        steps = 0
        for x, y in (batch for each in (shared, mine) for batch in each):
            assert strategy.weigh(len(x)) == len(x)
            step(optimizer, loss := F.cross_entropy(model(x), y))
            assert strategy.mean(loss) == loss
            steps += 1
        strategy.store.save("finished", values(time.time()))
        strategy.barrier()
        return steps

    assert run(2, work, transport=transport) == [5, 4]


@pytest.mark.parametrize(
    ("build", "phrase"),
    [
        (lambda: shoal.LocalSGD(0), "1 or more"),
        (lambda: shoal.DiLoCo(1.5), "whole number"),
        (lambda: shoal.AdaptiveSGD(-1), "0 or more"),
        (lambda: shoal.SynchronousAveraging(2), "at most 1"),
        (lambda: shoal.GradientMonitor(decay=1), "decay"),
        (
            lambda: shoal.auto_strategy().prepare(Scalar(), algorithm=shoal.LocalSGD(2)),
            "needs the optimizer",
        ),
        (
            lambda: scalar(shoal.CentralStorageStrategy(cpus(2)), algorithm=shoal.LocalSGD(2)),
            "MirroredStrategy",
        ),
    ],
)
def test_bad_settings(build, phrase):
    with pytest.raises(ValueError, match=phrase):
        build()


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_monitor_follows_its_formulae(reduction):
    def work(strategy):
        monitor = shoal.GradientMonitor()
        model, optimizer = scalar(
            strategy, algorithm=shoal.SynchronousSGD(monitor=monitor, reduction=reduction)
        )
        for x in strategy.distribute_datasets_from_function(
            lambda _: [own(strategy, [1, 2, 3], [10], [])]
        ):
            step(optimizer, getattr(model(x), reduction)())
        return monitor.variance, monitor.noise_scale

    mean_square = 0.75 * 2**2 + 0.25 * 10**2
    signal, noise = (4 * 4**2 - 2 * mean_square) / (4 - 2), (mean_square - 4**2) / (1 / 2 - 1 / 4)
    assert run(3, work) == [pytest.approx((mean_square - 4**2, noise / signal))] * 3


def test_the_monitor_undoes_a_scaler():
    def work(strategy):
        monitor, scaler = shoal.GradientMonitor(), torch.amp.GradScaler("cpu", growth_interval=1)
        model, optimizer = scalar(strategy, algorithm=shoal.SynchronousSGD(monitor=monitor))
        variances = []
        for rows in ([1], [3]), ([1], [7]), ([2], [6]):
            optimizer.zero_grad()
            scaler.scale(model(own(strategy, *rows)).mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            variances.append(monitor.variance)
        return variances

    assert run(2, work) == [pytest.approx([1, 9, 4])] * 2


def test_the_monitor_recovers_a_known_noise_scale():
    strategy, monitor = shoal.MirroredStrategy(cpus(4)), shoal.GradientMonitor(every=2)
    model = nn.Linear(2000, 1, bias=False)
    model, optimizer = strategy.prepare(
        model, optim.SGD(model.parameters()), algorithm=shoal.SynchronousSGD(monitor=monitor)
    )
    assert monitor.noise_scale is None
    torch.manual_seed(0)
    for _ in range(40):  # A row's gradient is 1 + 5 * noise in each element: a scale of 25 rows.
        strategy.run(lambda: step(optimizer, model(1 + 5 * torch.randn(8, 2000)).mean()))
    assert monitor.noise_scale == pytest.approx(25, rel=0.05)
