"""A forked child is refused whatever would hang it or disturb its parent."""

import multiprocessing

import pytest
import torch

import shoal
from shoal.groups.calls import named
from shoal.peers.node import unfinished
from tests.support.harness import outcomes, run, unless_failed
from tests.support.models import scalar, step
from tests.support.servers import on_cluster
from tests.support.strategies import cpus


def assert_refused_in_a_child(strategy, *calls):
    """The child then closes the strategy, which must not take its parent out of the job."""

    def child():
        for call in calls:
            with pytest.raises(shoal.ShoalError, match="A forked process"):
                call()
        strategy.close()

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(20)
    process.kill()
    assert process.exitcode == 0


@pytest.mark.parametrize(
    ("transport", "layout"), [("shm", "aa"), ("gloo", "aa"), ("auto", "aab")], ids=str
)
def test_the_store_and_collectives(transport, layout):
    def work(strategy):
        store, group, x = strategy.store, strategy._local.workers, torch.ones(2)
        for value in (1, 2):
            store.save("x", torch.tensor(value))
        group.all_reduce_async(named("a sum"), [x], "sum").wait()
        store.request(1, "x")
        if strategy.is_chief:
            assert_refused_in_a_child(
                strategy,
                lambda: store.save("x", torch.tensor(3)),
                lambda: store.request(0, "x"),
                lambda: store.request(1, "x"),
                strategy.barrier,
                lambda: strategy.all_reduce(x),
                lambda: group.all_reduce_async(named("a sum"), [x], "sum").wait(),
            )
        strategy.barrier()
        assert 0 in unfinished(store.node._origin)
        values = [store.request(replica, "x").item() for replica in range(2)]
        strategy.barrier()
        return values

    results = run(len(layout), work, transport=transport, env=lambda r: {"SHOAL_HOST": layout[r]})
    assert results == [[2, 2]] * len(layout)


def test_the_parameter_servers():
    def work(strategy):
        (model, optimizer), variable = scalar(strategy), shoal.Variable(5.0)
        assert_refused_in_a_child(strategy, variable.read_value, optimizer.step)
        step(optimizer, model(1.0))
        return model.w.item(), variable.item()

    assert on_cluster(1, work, ps=1) == [(-1, 5)]


def test_replicas_that_are_threads():
    def work():
        strategy = shoal.MirroredStrategy(cpus(2))
        strategy.run(lambda: None)
        assert_refused_in_a_child(strategy, lambda: strategy.run(lambda: None))

    unless_failed(outcomes(1, work))
