"""`strategy.close()` undoes a strategy."""

import gc
import os
import time
import weakref

import psutil
import pytest
import torch
from torch import nn, optim

import shoal
from shoal.replicas.context import latest_worker
from tests.support.harness import outcomes, unless_failed
from tests.support.models import Plain, assert_same_as_one_process, everything, network
from tests.support.servers import on_cluster
from tests.support.strategies import STRATEGIES, cpus, trainer


def in_processes(name, fn):
    """Even one process is a fresh one, which holds nothing from other tests."""
    processes, build = STRATEGIES[name]
    return unless_failed(outcomes(processes or 1, lambda: fn(build)))


def held():
    process = psutil.Process()
    return process.num_threads(), process.num_fds()


def settled(most):
    """What the process holds once that is `most` or less: servers close sockets a moment later."""
    for _ in range(200):
        if all(map(int.__le__, now := held(), most)):
            break
        time.sleep(0.05)
    return now


def hooks(*things):
    return [
        name
        for thing in things
        for name, value in vars(thing).items()
        if ("hooks" in name and value) or name == "forward"
    ]


def use(strategy, model, optimizer):
    trainer(strategy, *strategy.prepare(model, optimizer))()
    strategy.store.save("x", torch.ones(3))
    assert strategy.store.request(strategy.num_replicas - 1, "x", wait=30).sum() == 3


@pytest.mark.parametrize("name", STRATEGIES)
def test_threads_and_descriptors_are_freed_while_the_strategy_is_still_held(name):
    def repeat(build):
        gc.disable()
        closed, counts = [], []
        for _ in range(4):
            model = network()
            with build() as strategy:
                use(strategy, model, optim.SGD(model.parameters(), 0.1))
            closed.append(strategy)
            if len(closed) == 1:  # The first also starts what a process keeps.
                time.sleep(0.2)
                first = held()
            counts.append(settled(first))
        assert all(all(map(int.__le__, count, first)) for count in counts), counts

    in_processes(name, repeat)


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_model_is_plain_afterwards_and_trains_on_under_a_new_strategy(name):
    def train(build):
        model = network()
        optimizer = optim.AdamW(model.parameters(), 0.01)
        for _ in range(2):
            strategy = build()
            trainer(strategy, *strategy.prepare(model, optimizer))()
            getattr(strategy, "close", lambda: None)()
            assert not hooks(optimizer, *model.modules())
        trainer(Plain(), model, optimizer)()
        return everything(model, optimizer)

    assert_same_as_one_process(in_processes(name, train), train(Plain))


@pytest.mark.parametrize("synchronous", [False, True])
def test_a_worker_lets_go_of_its_parameter_servers(synchronous):
    def worker(strategy):
        model, steps = nn.Linear(1, 1), shoal.Variable(0, aggregation="sum")
        _, optimizer = strategy.prepare(model, optim.SGD(model.parameters(), 1.0))
        before = psutil.Process().num_fds()
        strategy.close()
        with pytest.raises(RuntimeError, match="strategy is closed"):
            steps.read_value()
        bias = model.bias.item()
        model(torch.zeros(1)).backward()
        optimizer.step()
        assert model.bias.item() == pytest.approx(bias - 1)
        return hooks(model, optimizer), settled([10**6, before - 1])[1] < before

    assert on_cluster(2, worker, synchronous=synchronous) == [([], True)] * 2


USES = [
    lambda s: s.prepare(nn.Linear(1, 1)),
    lambda s: s.distribute_dataset([torch.ones(2)]),
    lambda s: s.run(print),
    lambda s: s.scope().__enter__(),
    lambda s: s.no_sync().__enter__(),
    lambda s: s.__enter__(),
    lambda s: s.weigh(shoal.PerReplica([1] * len(s.devices))),
    lambda s: s.mean(1.0),
    lambda s: s.reduce("mean", 1.0),
    lambda s: s.all_reduce(torch.ones(1)),
    lambda s: s.barrier(),
    lambda s: s.synchronize(nn.Linear(1, 1)),
    lambda s: s.store.save("x", 1),
    lambda s: s.store.request(0, "x"),
    lambda s: shoal.Checkpointer(s, "unused", model=nn.Linear(1, 1)),
]


@pytest.mark.parametrize("name", ["one device", "mirrored", "processes"])
def test_a_closed_strategy_says_who_it_is_and_refuses_the_rest(name):
    def misuse(build):
        with build() as strategy:
            before = repr(strategy), strategy.is_chief, strategy.device
            listed = strategy.distribute_dataset([torch.ones(8)])
            own = strategy.distribute_datasets_from_function(lambda _: [torch.ones(8)] * 8)
        strategy.close()
        assert (repr(strategy), strategy.is_chief, strategy.device) == before
        for call in [*USES, lambda _: list(listed), lambda _: list(own)]:
            with pytest.raises(RuntimeError, match=r"strategy is closed|by `close\(\)`"):
                call(strategy)

    in_processes(name, misuse)


def test_the_proxies_of_a_closed_strategy_are_refused():
    model = nn.Linear(1, 1)
    with shoal.MirroredStrategy(cpus(2)) as strategy:
        proxy, optimizer = strategy.prepare(model, optim.SGD(model.parameters(), 0.1))
        with pytest.raises(RuntimeError, match="outside `run`"):
            strategy.run(strategy.close)
    with shoal.OneDeviceStrategy("cpu") as new:
        for call in (lambda: proxy(torch.ones(1)), optimizer.step, lambda: new.prepare(proxy)):
            with pytest.raises(RuntimeError, match="strategy is closed"):
                call()


def test_the_latest_strategy_is_the_newest_that_is_open():
    with shoal.OneDeviceStrategy("cpu") as older:
        with shoal.MirroredStrategy(cpus(2)) as newer:
            assert latest_worker().strategy is newer
        assert latest_worker().strategy is older


def test_a_prepared_model_keeps_its_strategy_alive():
    strategy = shoal.OneDeviceStrategy("cpu")
    model, reference = strategy.prepare(nn.Linear(1, 1)), weakref.ref(strategy)
    del strategy
    gc.collect()
    assert latest_worker().strategy is reference()
    del model
    gc.collect()
    assert reference() is None
    # The collector may run inside torch's loop over global hooks, so only a `close` removes ours.
    shoal.OneDeviceStrategy("cpu").close()


def test_a_replica_that_closes_early_serves_until_all_have():
    def replica():
        with shoal.auto_strategy() as strategy:
            strategy.store.save("x", strategy.replica_id)
            strategy.barrier()
            if strategy.replica_id == 0:
                with pytest.raises(shoal.ReplicaLostError):
                    strategy.barrier()  # So the other is in `close` by now.
                return strategy.store.request(1, "x")

    assert outcomes(2, replica) == [1, None]


def test_after_an_exception_a_replica_waits_for_nobody(tmp_path):
    def replica():
        try:
            with shoal.auto_strategy() as strategy:
                strategy.store.save("x", 0)
                strategy.barrier()
                if os.environ["RANK"] == "1":
                    raise KeyError
                while not (tmp_path / "left").exists():
                    time.sleep(0.01)
                strategy.barrier()
        except KeyError:
            (tmp_path / "left").touch()

    chief, other = outcomes(2, replica, timeout=1000)
    assert isinstance(chief, shoal.ReplicaLostError)
    assert other is None
