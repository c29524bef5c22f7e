import copy
import logging
import re
import time
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import shoal
from shoal.parameter_server.client import Servers
from shoal.peers import wire
from tests.support.loops import OPTIMIZERS, prepared, reloaded, thawed
from tests.support.models import Plain, assert_same_as_one_process, everything, fit, scalar, step
from tests.support.servers import on_cluster


def scheduled(strategy):
    model, optimizer, batches = prepared(strategy)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
    return everything(model, optimizer)


TRAININGS = scheduled, reloaded, thawed, lambda s: fit(*prepared(s, OPTIMIZERS["sgd"]))


@pytest.mark.parametrize(
    ("workers", "synchronous", "transport"),
    [(4, True, "shm"), (2, True, "gloo"), (1, False, "auto")],
)
def test_the_same_answer_as_one_process(workers, synchronous, transport):
    def work(strategy):
        return [train(strategy) for train in TRAININGS]

    results = on_cluster(workers, work, transport=transport, synchronous=synchronous)
    for train, *own in zip(TRAININGS, *results, strict=True):
        assert_same_as_one_process(own, train(Plain()))


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_asynchronous_workers_push_at_their_own_pace(transport):
    def work(strategy):
        model, optimizer = scalar(strategy)
        if not strategy.is_chief:
            strategy.store.request(0, "finished", wait=30)
        for _ in range(3 + 2 * strategy.replica_id):
            step(optimizer, model(1))
        strategy.store.save("finished", True)
        before = model.w.item()
        strategy.synchronize(model)
        return before, model.w.item()

    assert on_cluster(2, work, transport=transport) == [(-3, -8), (-8, -8)]


def test_loaded_weights_and_scaled_gradients_reach_the_servers_right():
    def work(strategy):
        model, scaler = nn.ParameterList([torch.zeros(1)]), torch.amp.GradScaler("cpu")
        model, optimizer = strategy.prepare(model, optim.SGD(model.parameters(), 1, fused=True))
        model.load_state_dict({"0": torch.full((1,), 5.0)})
        strategy.synchronize(model)
        scaler.scale(model[0].sum()).backward()
        scaler.step(optimizer)
        strategy.synchronize(model)
        return model[0].item()

    assert on_cluster(2, work, synchronous=True) == [4, 4]


def editing(strategy, edit, sparse=False):
    torch.manual_seed(0)
    table = nn.Embedding(100_000 if sparse else 8, 4, sparse=sparse)
    table, optimizer = strategy.prepare(table, optim.SGD(table.parameters(), 0.1))
    for number in range(1, 8):
        step(optimizer, table(torch.tensor([number])).square().sum())
        edit(table.weight, number)
    if not isinstance(strategy, Plain):
        strategy.synchronize(table)
    return table.weight.detach()[:8].clone()


EDITS = [
    partial(editing, edit=lambda w, _: w.data.mul_(0.8)),
    partial(editing, edit=lambda w, _: w.data.mul_(0.8), sparse=True),
    partial(editing, edit=lambda w, number: number == 5 and w.data[2].zero_()),
    partial(editing, edit=lambda w, _: setattr(w, "data", w.data * 0.8)),
    # Once, of a row that a later step uses, and of one that none does.
    partial(editing, edit=lambda w, number: number == 5 and w.data[7].neg_(), sparse=True),
    partial(editing, edit=lambda w, number: number == 5 and w.data[2].zero_(), sparse=True),
]


def test_edits_through_data_reach_the_servers():
    def work(strategy):
        shoal.allow("same_rows")
        return [loop(strategy) for loop in EDITS]

    for results in on_cluster(2, work, synchronous=True):
        torch.testing.assert_close(results, [loop(Plain()) for loop in EDITS])


def test_a_worker_that_is_slow_to_pull_makes_an_edit_only_once():
    def work(strategy):
        shoal.allow("same_rows")
        if not strategy.is_chief:
            pull = Servers.pull
            with patch.object(Servers, "pull", lambda *args: (time.sleep(0.05), pull(*args))):
                return EDITS[0](strategy)
        return EDITS[0](strategy)

    torch.testing.assert_close(on_cluster(2, work, synchronous=True), [EDITS[0](Plain())] * 2)


def test_asynchronous_workers_may_not_keep_overwriting_one_another():
    def work(strategy):
        EDITS[2](strategy)  # Once is a way to load weights.
        with pytest.raises(shoal.ShoalError, match="discards what other workers have pushed"):
            EDITS[0](strategy)
        shoal.allow("overwritten_updates")
        EDITS[0](strategy)

    on_cluster(2, work)


def test_a_table_that_is_assigned_to_data_reaches_the_others_at_the_next_step():
    def work(strategy):
        table = nn.Embedding(4, 1, sparse=True)
        table, optimizer = strategy.prepare(table, optim.SGD(table.parameters(), 0))
        step(optimizer, table(torch.tensor(strategy.replica_id)).sum())
        strategy.barrier()
        if strategy.is_chief:
            table.weight.data = torch.full((4, 1), 7.0)
            step(optimizer, table(torch.tensor(0)).sum())
        strategy.barrier()
        if not strategy.is_chief:
            step(optimizer, table(torch.tensor(1)).sum())
        return table.weight.flatten().tolist()

    assert on_cluster(2, work) == [[7] * 4] * 2


def test_staleness_can_be_bounded():
    def work(strategy):
        model = nn.ParameterList([torch.zeros(2)])  # Each worker counts its steps in one element.
        model, optimizer = strategy.prepare(model, optim.SGD(model.parameters(), 1))
        leads = []
        for _ in range(10 + 5 * strategy.replica_id):
            time.sleep(0.05 * strategy.is_chief)
            step(optimizer, -model[0][strategy.replica_id])
            leads.append(int(model[0][1] - model[0][0]))
        strategy.synchronize(model)
        return max(leads[:10]), model[0].tolist()

    assert on_cluster(2, work, max_staleness=2)[1] == (3, [10, 15])


@pytest.mark.parametrize(
    ("placement", "tasks"), [("round_robin", [0, 1, 0, 1, 0]), ("by_size", [0, 1, 1, 1, 1])]
)
def test_placement(placement, tasks):
    def work(strategy):
        variables = [shoal.Variable(torch.zeros(size)) for size in (9, 1, 1, 1, 1)]
        assert strategy.parameter_devices == (("ps", 0), ("ps", 1))
        assert (strategy.devices, strategy.task) == (
            (torch.device("cpu"),),
            ("worker", strategy.replica_id),
        )
        return [variable.task for variable in variables]

    assert on_cluster(2, work, placement=placement) == [[("ps", task) for task in tasks]] * 2


@pytest.mark.parametrize(("synchronous", "expected"), [(False, [3, 5]), (True, [1.5, 2.5])])
def test_variables_live_on_the_servers(synchronous, expected):
    def work(strategy):
        v, seen = shoal.Variable(0.0, aggregation="mean"), []
        for write in (
            lambda: v.assign_add(1 + strategy.replica_id),
            lambda: strategy.update(v, lambda part: part.add_(1)),
        ):
            write()
            strategy.barrier()
            seen.append(v.item())
            strategy.barrier()
        return seen

    assert on_cluster(2, work, synchronous=synchronous) == [expected] * 2


@pytest.mark.parametrize("make", [optim.SGD, optim.SparseAdam, optim.Adagrad])
def test_a_sparse_step_moves_only_the_rows_that_changed(make):
    def work(strategy):
        torch.manual_seed(0)
        table, moved = nn.Embedding(100_000, 4, sparse=True), []
        alone = copy.deepcopy(table)
        table, optimizer = strategy.prepare(table, make(table.parameters(), 0.1))
        its_optimizer, receive = make(alone.parameters(), 0.1), wire.from_frames
        wire.from_frames = lambda text, frames: (
            moved.extend(map(len, frames)),
            receive(text, frames),
        )[1]
        for turn in range(4):
            ids = torch.tensor([turn, 7, 7])
            step(its_optimizer, alone(ids).sum())
            if turn % 2 == strategy.replica_id:
                step(optimizer, table(ids).sum())
                torch.testing.assert_close(table.weight, alone.weight)
            strategy.barrier()
        return sum(moved)

    assert all(0 < nbytes < 200 for nbytes in on_cluster(2, work))


def test_creating_the_strategy_logs_its_place(tmp_path):
    def start_logging():
        logging.getLogger("shoal").setLevel(logging.INFO)
        logging.getLogger("shoal").addHandler(logging.FileHandler(tmp_path / "log"))

    on_cluster(1, lambda _: None, before=start_logging)
    assert re.search(r"on cpu.*task worker 0 of ClusterSpec.*'ps'", (tmp_path / "log").read_text())


def test_what_a_server_cannot_do_is_refused():
    def work(strategy):
        class Late(optim.SGD):
            pass

        model, optimizer = scalar(strategy)
        with pytest.raises(TypeError, match="closure"):
            optimizer.step(lambda: 0)
        with pytest.raises(ValueError, match="leave `algorithm` out"):
            scalar(strategy, algorithm=shoal.LocalSGD(2))
        with pytest.raises(shoal.ShoalError, match=r"ps 1 .* before the strategy"):
            strategy.prepare(model := nn.Linear(1, 1), Late([model.weight]))

    on_cluster(1, work)


@pytest.mark.parametrize(
    ("cluster", "task", "phrase"),
    [
        ({}, ("worker", 0), "no task"),
        (None, None, "--ps 2"),
        ({"worker": ["a:1"]}, ("worker", 0), "'ps' job"),
        ({"worker": ["a:1"], "ps": ["a:2"]}, {"index": 0}, "task.type"),
        ({"worker": ["a:1"], "ps": ["a:2"]}, {"type": "worker"}, "task.index"),
    ],
)
def test_incomplete_clusters_are_refused(cluster, task, phrase):
    with pytest.raises(ValueError, match=phrase):
        shoal.ParameterServerStrategy(cluster=cluster, task=task)
