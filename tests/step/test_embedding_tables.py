"""Gradients that are mostly zeros travel without those rows, and come out the same."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

import shoal
from shoal.groups import zero_rows
from shoal.groups.calls import named
from shoal.groups.group import Route
from shoal.step import bucketed_reducer, gradients
from shoal.step.host import lone_update
from shoal.step.host.fused_steps import FusedStep
from shoal.tensors.digests import bytes_of
from tests.support import cuda
from tests.support.harness import case, outcomes, run, unless_failed
from tests.support.models import Plain, assert_same_as_one_process, everything

ENTRIES, WIDTH = 1000, 4
TABLE_BYTES = ENTRIES * WIDTH * 8


def hosts(layout):
    return {"env": lambda rank: {"SHOAL_HOST": layout[rank]}}


def shrink_thresholds():
    zero_rows.LEAST_BYTES = zero_rows.LEAST_BYTES_ON_NCCL = TABLE_BYTES
    bucketed_reducer.BUCKET_BYTES = bucketed_reducer.GPU_BUCKET_BYTES = 64


def record_bytes(group):
    """The sizes of the tensors that are averaged from now on."""
    sent = []
    for name in "try_all_reduce_many", "all_reduce_many", "all_reduce_async":

        def record(call, tensors, *rest, original=getattr(group, name)):  # noqa: B008
            sent.extend(tensor.nbytes for tensor in tensors)
            return original(call, tensors, *rest)

        setattr(group, name, record)
    return sent


class Recommender(nn.Module):
    def __init__(self, is_tied=False):
        super().__init__()
        self.users = nn.Embedding(ENTRIES, WIDTH, padding_idx=0)
        self.history = nn.EmbeddingBag(ENTRIES, WIDTH)
        self.items = nn.Parameter(torch.randn(ENTRIES, WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.is_tied = is_tied

    def forward(self, ids):
        x = self.users(ids[:, 0]) + self.history(ids) + F.embedding(ids[:, 1], self.items)
        x = self.mix(x).tanh()
        return (x @ self.items.T if self.is_tied else x).logsumexp(1)


def train(strategy, loop, habit, device="cpu"):
    """The outcome, and how many whole tables travelled in each step."""
    torch.manual_seed(0)
    model = Recommender(is_tied=habit == "tied").to(device, torch.float64)
    optimizer = optim.AdamW(model.parameters(), 0.01)
    data = TensorDataset(torch.randint(ENTRIES, (6 * 7 + 1, 3)))  # The last batch has one row.
    batches, is_plain, whole_tables = DataLoader(data, 7), isinstance(strategy, Plain), []
    if loop == "whole" and not is_plain:
        strategy.distribute(model)
    else:
        strategy.prepare(model, optimizer)
        batches = strategy.distribute_dataset(batches)
    if habit == "hook":
        model.items.register_hook(lambda grad: grad + 0.5 * grad.roll(1, 0))
    sent = [] if is_plain else record_bytes(strategy._replica.group)
    for step, (ids,) in enumerate(batches):
        sent.clear()
        if habit != "accumulation":
            optimizer.zero_grad(set_to_none=habit != "kept")
        loss = model(ids.to(device)).mean()
        if habit == "penalty" and step == 4:
            loss = loss + model.items.square().sum()
        if habit == "edits":
            model.items.grad = torch.zeros_like(model.items)
            model.items.grad.data[step] = 1  # No version counter sees this.
        loss.backward()
        if habit == "edits":
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        whole_tables.append(sum(nbytes >= TABLE_BYTES for nbytes in sent))
    grads = [parameter.grad for parameter in model.parameters()]
    return [everything(model, optimizer), grads], whole_tables


WHOLE_TABLES = {  # In each step after the first, which shows what is mostly zeros.
    "plain": [0] * 6,
    "kept": [0] * 6,
    "accumulation": [0] * 6,
    "edits": [0] * 6,
    "penalty": [0, 0, 0, 1, 0, 0],
    "tied": None,
    "hook": [0] * 6,
}


@pytest.mark.slow
@pytest.mark.extra_for(layout="abc")
@pytest.mark.extra_for(layout="aabbb")
@pytest.mark.parametrize("layout", ["ab", "abc", "aabbb"])
def test_only_touched_rows_travel_and_the_result_is_one_processs(layout):
    cases = [(loop, habit) for loop in ("whole", "per-replica") for habit in WHOLE_TABLES]

    def job(strategy):
        shrink_thresholds()
        return [train(strategy, *each) for each in cases]

    results = run(len(layout), job, **hosts(layout))
    for (loop, habit), *replicas in zip(cases, *results, strict=True):
        with case(f"{loop}, {habit}"):
            expected, _ = train(oracle := Plain(), loop, habit)
            oracle.assert_weights_moved()
            assert_same_as_one_process([outcome for outcome, _ in replicas], expected)
            for _, (first, *later) in replicas:
                assert first >= 3
                assert WHOLE_TABLES[habit] in (None, later)


def test_any_tensors_come_out_with_the_bits_of_a_dense_mean():
    def draw(seed, rank):
        alike, own = np.random.default_rng(seed), np.random.default_rng([seed, rank])
        tensors = []
        for _ in range(3):
            shape = [alike.integers(1, 200), *alike.choice([1, 3, 70], alike.integers(3))]
            dtype = alike.choice([torch.float32, torch.float64, torch.bfloat16, torch.complex64])
            tensor = torch.zeros(shape, dtype=dtype)
            for place in own.integers(tensor.numel(), size=own.choice([0, 1, 9, 200])):
                tensor.view(-1)[place] = own.choice([own.normal(), np.nan, np.inf, -0.0, 1e-40])
            tensors.append(
                tensor.mT.contiguous().mT if tensor.ndim > 1 and seed % 4 == 0 else tensor
            )
        return tensors

    def job(strategy):
        group, call = strategy._replica.group, named("a mean")
        zero_rows._HAS_KERNEL &= group.rank > 0
        for seed in range(40):
            ours, dense = draw(seed, group.rank), draw(seed, group.rank)
            zero_rows.reduce_nonzero_rows(group, call, ours, "mean", [0, 2], Route())
            group.all_reduce_many(call, dense, "mean")
            assert all(map(torch.equal, map(bytes_of, ours), map(bytes_of, dense))), seed

    run(3, job)


def test_a_gradient_is_searched_only_while_it_is_mostly_zeros():
    def job(strategy):
        shrink_thresholds()
        gradients._LOOK_EVERY = 5
        table = strategy.prepare(nn.Embedding(ENTRIES, WIDTH).double())
        search, searched = zero_rows._rows_that_any_has, []
        zero_rows._rows_that_any_has = lambda *args: searched.append(step) or search(*args)
        for step in range(1, 17):
            table.zero_grad()
            is_dense = not 5 <= step < 15 and strategy.is_chief
            table(torch.arange(ENTRIES if is_dense else 1)).sum().backward()
            assert table.weight.grad[[0, -1], 0].tolist() == [1, 0.5 * (not 5 <= step < 15)]
        return searched

    assert run(2, job, **hosts("ab")) == [[*range(6, 16)]] * 2


@pytest.mark.extra
@pytest.mark.parametrize(("layout", "whole_tables"), [("ab", False), ("aa", True)])
def test_gpus_skip_rows_only_between_hosts(layout, whole_tables):
    def job(strategy):
        shrink_thresholds()
        return [train(strategy, loop, "plain", "cuda") for loop in ("whole", "per-replica")]

    expected, _ = train(Plain(), "whole", "plain")
    for replicas in zip(*cuda.run(2, job, hosts=layout), strict=True):
        assert_same_as_one_process([outcome for outcome, _ in replicas], expected)
    # In the per-replica loop, which came last.
    assert {any(counts[1:]) for _, counts in replicas} == {whole_tables}


@pytest.mark.extra
def test_hosts_with_several_threads_skip_rows_too():
    def job():
        shrink_thresholds()
        strategy = shoal.MultiWorkerMirroredStrategy(["cpu:0", "cpu:1"])
        table = strategy.prepare(nn.Embedding(ENTRIES, WIDTH).double())
        search, searched = zero_rows._rows_that_any_has, []
        zero_rows._rows_that_any_has = lambda *args: searched.append(1) or search(*args)

        def step():
            table.zero_grad()
            table(torch.tensor([strategy.replica_id])).sum().backward()
            return table.weight.grad[:5, 0].tolist()

        for _ in range(3):
            assert strategy.local_results(strategy.run(step)) == ([0.25] * 4 + [0],) * 2
        return len(searched)

    assert unless_failed(outcomes(2, job, **hosts("ab"))) == [4, 4]


OPTIMIZERS = {  # And whether a kernel is to step the tables.
    "AdamW": (optim.AdamW, True),
    "momentum": (partial(optim.SGD, momentum=0.9, dampening=0.1, weight_decay=0.1), True),
    "not fused": (partial(optim.Adam, fused=False), False),
    "Adagrad": (optim.Adagrad, False),
}


def test_replicas_alone_on_like_hosts_step_by_a_fused_kernel():
    def fit(strategy, make, calls):
        torch.manual_seed(0)
        model, ids = Recommender().double(), torch.randint(ENTRIES, (6, 3))
        optimizer = make(model.parameters(), 0.01)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        strategy.prepare(model, optimizer)
        calls.clear()

        def closure():
            optimizer.zero_grad()
            (loss := model(ids.chunk(strategy.num_replicas)[strategy.replica_id]).mean()).backward()
            return loss

        for step in range(5):
            model.items.requires_grad_(step not in (0, 3))
            optimizer.step(closure) if step % 2 else (closure(), optimizer.step())
            scheduler.step()
        return everything(model, optimizer), bool(calls)

    def job(strategy):
        lone_update._LEAST_ELEMENTS, calls, step = ENTRIES, [], FusedStep.step
        FusedStep.step = lambda *args: calls.append(step(*args))
        results = [fit(strategy, make, calls) for make, _ in OPTIMIZERS.values()]
        lone_update.platform.machine = lambda: f"kind {strategy.replica_id}"
        return [*results, fit(strategy, optim.AdamW, calls)]

    cases = *OPTIMIZERS.values(), (optim.AdamW, False)
    for (make, is_fused), *replicas in zip(cases, *run(2, job, **hosts("ab")), strict=True):
        expected, _ = fit(oracle := Plain(), make, [])
        oracle.assert_weights_moved()
        assert_same_as_one_process([outcome for outcome, _ in replicas], expected)
        assert [fused for _, fused in replicas] == [is_fused] * 2
