"""Small cases whose results follow from arithmetic."""

import copy
import gc
import math
import weakref
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import shoal
from shoal import MismatchError, ReplicaLostError, ShoalError
from tests.support.harness import assert_all_raised, attempt, run
from tests.support.models import (
    Plain,
    Scalar,
    assert_same_as_one_process,
    check_loops,
    counting,
    fit,
    loader,
    network,
    own,
    scalar,
    step,
    values,
)


def count_exchanges(strategy):
    group, calls = strategy._replica.group, []
    general, short_cut = group._reduce, group.try_all_reduce_many
    group._reduce = lambda *args: calls.append(args[0].text) or general(*args)
    group.try_all_reduce_many = lambda *args: short_cut(*args) and not calls.append(args[0].text)
    return calls


def test_uneven_shares_count_by_rows():
    def train(strategy):
        model, _ = scalar(strategy)
        for x in strategy.distribute_datasets_from_function(
            lambda _: [own(strategy, [1, 2, 3], [10])]
        ):
            mean = strategy.mean(x.mean())
            model(x).mean().backward()
        return mean.item(), model.w.grad.item()

    assert run(2, train) == [(4, 4)] * 2


@pytest.mark.parametrize("postpone", [False, True])
def test_micro_batches_weighed_by_tokens(postpone):
    def train(strategy):
        model, _ = scalar(strategy)
        micro_batches = [own(strategy, [8], [1, 1]), own(strategy, [2, 2, 2], [0, 0, 0, 0])]
        all_tokens = strategy.reduce("sum", sum(map(len, micro_batches)))
        exchanges = count_exchanges(strategy)
        for x in micro_batches:
            tokens = strategy.weigh(len(x))
            with strategy.no_sync() if postpone and x is micro_batches[0] else torch.enable_grad():
                (model(x).mean() * tokens / all_tokens).backward()
        return model.w.grad.item(), sum("counting" not in each for each in exchanges)

    assert run(2, train) == [(pytest.approx(1.6), 1 if postpone else 2)] * 2


@pytest.mark.parametrize("n", [1, 2, 3])
def test_a_schedule_does_not_depend_on_the_number_of_replicas(n):
    def train(strategy):
        model, optimizer = scalar(strategy)
        scheduler = optim.lr_scheduler.LinearLR(optimizer, 1, 0, 10)
        for x in counting(strategy, 15, 3):
            step(optimizer, model(x).mean())
            scheduler.step()
        return optimizer.param_groups[0]["lr"]

    assert run(n, train) == [pytest.approx(0.5)] * n


def test_the_loss_need_not_come_from_forward():
    def train(strategy):
        model, optimizer = scalar(strategy)
        step(optimizer, (model.w * own(strategy, [1], [3])).mean())
        return model.w.item()

    assert run(2, train) == [-2, -2]


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_unused_parameters(transport):
    def train(strategy):
        model = nn.ParameterDict({name: torch.ones(()) for name in "wab"})
        strategy.prepare(model, optimizer := optim.SGD(model.parameters(), 1, weight_decay=0.1))
        step(optimizer, model["w"] + (4 * model["a"] if strategy.is_chief else 0))
        return model["a"].grad.item(), model["b"].grad, model["b"].item()

    assert run(2, train, transport=transport) == [(2, None, 1)] * 2


@pytest.mark.parametrize("offset", [0, 1e9])
def test_batch_norm_sees_the_whole_batch(offset):
    def train(strategy):
        norm = strategy.prepare(nn.BatchNorm1d(1).double())
        norm(own(strategy, [0, 2], [10, 12])[:, None] + offset)
        return norm.running_mean.item() - offset / 10, norm.running_var.item()

    variance = values(0, 2, 10, 12).var().item()
    assert run(2, train) == [pytest.approx((0.6, 0.9 + 0.1 * variance))] * 2


def test_global_batch_norm_can_be_turned_off():
    def train(strategy):
        local = shoal.SynchronousSGD(global_batch_norm=False)
        norm = strategy.prepare(nn.BatchNorm1d(1).double(), algorithm=local)
        norm(own(strategy, [0, 2], [10, 12])[:, None])
        return norm.running_mean.item()

    assert run(2, train) == pytest.approx([0.1, 1.1])


def test_batch_norm_leaves_out_a_replica_of_weight_zero():
    def train(strategy):
        model = network()
        model, optimizer = strategy.prepare(model, optim.SGD(model.parameters(), 0.1))
        x, _ = next(iter(loader()))
        strategy.weigh(len(x) * strategy.is_chief)
        step(optimizer, model(x if strategy.is_chief else x * math.nan).square().mean())
        return model.state_dict()

    assert_same_as_one_process(run(2, train), train(Plain()))


def test_stock_clipping_costs_no_second_exchange():
    def train(strategy):
        model = nn.ParameterList([values(0, 0)])
        strategy.prepare(model, optimizer := optim.SGD(model.parameters(), 1))
        exchanges = count_exchanges(strategy)
        (model[0] @ own(strategy, [6, 0], [0, 8])).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        return [norm.item(), *model[0].grad.tolist(), len(exchanges)]

    assert run(2, train) == [pytest.approx([5, 0.6, 0.8, 1])] * 2


def test_reentrant_checkpoints_cost_one_exchange():
    def train(strategy):
        model, _ = scalar(strategy)
        exchanges, x = count_exchanges(strategy), own(strategy, [1], [3]).requires_grad_()
        sum(
            checkpoint(model, x, use_reentrant=True) for _ in range(2 + strategy.replica_id)
        ).backward()
        return model.w.grad.item(), len(exchanges)

    assert run(2, train) == [((2 * 1 + 3 * 3) / 2, 1)] * 2


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_sparse_gradients_stay_sparse(transport):
    def train(strategy):
        tables = nn.ModuleList(nn.Embedding(4, 1, padding_idx=0, sparse=True) for _ in range(3))
        strategy.prepare(tables)
        ids = torch.full((2,), strategy.replica_id)
        (tables[0](ids).mean() + (tables[2](ids).mean() if strategy.replica_id else 0)).backward()
        assert tables[1].weight.grad is None
        return [
            (t.weight.grad.is_sparse, t.weight.grad.to_dense()[:, 0].tolist()) for t in tables[::2]
        ]

    assert run(2, train, transport=transport) == [[(True, [0, 0.5, 0, 0])] * 2] * 2


@pytest.mark.slow
@pytest.mark.parametrize("places", ["before, around", "after, in place"])
@pytest.mark.extra_for(places="after, in place")
def test_torch_compile(places):
    """Several in one job, since a process's first compilation takes seconds."""

    def compiled(thing, **options):
        return torch.compile(thing, backend="aot_eager", **options)

    def prepare(strategy, where, model, make, **options):
        optimizer = make(model.parameters())
        model = compiled(model, **options) if where == "before" else model
        strategy.prepare(model, optimizer)
        model = compiled(model, **options) if where == "after" else model
        if where == "in place":
            model.compile(backend="aot_eager", **options)

        def train_step(x):
            step(optimizer, model(x).square().mean() if x.ndim > 1 else model(x).mean())

        return compiled(train_step) if where == "around" else train_step

    def arithmetic(strategy, where):
        model = Scalar()
        train_step = prepare(strategy, where, model, lambda p: optim.SGD(p, 1), fullgraph=True)
        train_step(own(strategy, [1], [3], [8]))
        return model.w.item()

    def train(strategy, where):
        model = network()
        make = partial(optim.SGD, lr=0.1, momentum=0.9)
        train_step = None
        if strategy.num_replicas > 1:
            torch.compiler.reset()
            assert arithmetic(strategy, where) == pytest.approx(-4)
            torch.compiler.reset()
            train_step = prepare(strategy, where, model, make)
        else:
            strategy.prepare(model)
        optimizer = make(model.parameters())
        for x, _ in strategy.distribute_dataset(loader(rows=16, batch_size=7)):
            train_step(x) if train_step else step(optimizer, model(x).square().mean())
        return model.state_dict()

    check_loops(3, {where: partial(train, where=where) for where in places.split(", ")})


def test_one_backward_may_reach_models_of_both_loops():
    def train(strategy):
        whole, (divided, _) = strategy.distribute(Scalar()), scalar(strategy)
        x = own(strategy, [1, 2, 3], [10])
        for order in (1, -1):  # Either may be the first that the backward comes to.
            strategy.weigh(len(x))
            calls = [(whole, values(1, 2, 6)), (divided, x)][::order]
            sum(model(rows).mean() for model, rows in calls).backward()
        return whole.w.grad.item(), divided.w.grad.item()

    assert run(2, train) == [pytest.approx((2 * 3, 2 * 4))] * 2


def test_different_models_are_named():
    def train(strategy):
        strategy.prepare(
            nn.ModuleDict({"head": nn.Linear(512, 12 if strategy.replica_id == 2 else 10)})
        )

    phrases = "`head.weight`", "(10, 512) on replicas 0-1", "(12, 512) on replica 2"
    assert_all_raised(attempt(3, train), MismatchError, *phrases)


def test_a_scheduler_on_the_local_loss_is_caught():
    def train(strategy):
        model, optimizer = scalar(strategy)
        scheduler = optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        for _ in range(4):
            loss = model(own(strategy, [3], [-1])).mean()
            step(optimizer, loss)
            scheduler.step(loss.item())

    assert_all_raised(attempt(2, train), MismatchError, "`lr`", "0.1 on replica 1", "strategy.mean")


def test_a_total_weight_of_zero_adds_no_gradient():
    def train(strategy):
        model, _ = scalar(strategy)
        gradients = []
        for weight, x in (
            (0, values(math.nan)),
            (1, own(strategy, [1], [3])),
            (0, values(math.nan)),
        ):
            strategy.weigh(weight)
            model(x).mean().backward()
            gradients.append(copy.copy(model.w.grad))
        return gradients

    assert run(2, train) == [[None, 2, 2]] * 2


@pytest.mark.parametrize("bad", ["nan", "no parameters", "continue"])
def test_a_bad_batch_on_one_replica(bad):
    def train(strategy):
        model, optimizer = scalar(strategy)
        for x in strategy.distribute_dataset([values(1, 3), values(2, math.nan), values(3, 5)]):
            is_bad = bool(x.isnan().any())
            if is_bad and bad == "continue":
                continue
            strategy.weigh(0 if is_bad else len(x))
            detached = is_bad and bad == "no parameters"
            step(optimizer, torch.zeros((), requires_grad=True) if detached else model(x).mean())
        return model.w.item()

    if bad == "continue":
        assert_all_raised(attempt(2, train), MismatchError, "weigh(0)")
    else:
        assert run(2, train) == [-8, -8]


@pytest.mark.parametrize("ahead", [False, True])
def test_skipping_a_batch_alone_never_pairs_different_steps(ahead):
    def train(strategy):
        model, optimizer = scalar(strategy)
        batches = counting(strategy, 6, 2)
        for x in list(batches) if ahead else batches:
            if x.item() != 4:
                step(optimizer, model(x).mean())

    assert_all_raised(attempt(2, train), MismatchError, "batch 1 of epoch 0", "batch 2 of epoch 0")


@pytest.mark.parametrize("how", ["any", "exit", "barrier", "next epoch"])
def test_one_replica_wants_to_stop(how):
    def train(strategy):
        model, optimizer = scalar(strategy)
        batches = counting(strategy, 10, 2)
        for _ in range(2 if how == "next epoch" else 1):
            for steps, x in enumerate(batches, 1):
                step(optimizer, model(x).mean())
                done = strategy.replica_id == 1 and steps == 2
                if strategy.any(done) if how == "any" else done:
                    break
        if how == "barrier":
            strategy.barrier()
        return steps

    results = attempt(2, train)
    if how == "any":
        assert results == [2, 2]
    elif how == "exit":
        assert_all_raised(results[:1], ReplicaLostError, "Replica 1", "strategy.any")
    else:
        assert_all_raised(results, MismatchError, "left a batch loop early, after 2")


def test_the_chief_can_evaluate_alone():
    def train(strategy):
        model = network()
        model, optimizer = strategy.prepare(model, optim.AdamW(model.parameters()))
        batches = strategy.distribute_dataset(loader())
        fit(model, optimizer, batches)
        if strategy.is_chief:
            model.eval()
            assert all(model(x).isfinite().all() for x, _ in loader())
            model.train()
        if strategy.num_replicas > 1:
            strategy.barrier()
        return fit(model, optimizer, batches)

    assert_same_as_one_process(run(2, train), train(Plain()))


def clip_after_no_sync(strategy, model, optimizer, x):
    with strategy.no_sync():
        model(x).mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()


def step_in_backward(strategy, model, optimizer, x):
    model.w.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    model(x).mean().backward()


def convert_and_use_with_no_call(strategy, model, optimizer, x):
    step(optimizer, (model.float().w * x.float()).mean())


def weigh_once_for_two(strategy, model, optimizer, x):
    strategy.weigh(1 + strategy.replica_id)
    model(x).mean().backward()
    model(x).mean().backward()


def backward_on_one(strategy, model, optimizer, x):
    if strategy.is_chief:
        model(x).mean().backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("misuse", "repair"),
    [
        (clip_after_no_sync, "outside `strategy.no_sync()`"),
        (step_in_backward, "after `backward`"),
        (convert_and_use_with_no_call, "Convert the model first"),
        (weigh_once_for_two, "before each backward"),
        (backward_on_one, "weigh(0)"),
    ],
)
def test_a_local_gradient_is_never_applied(misuse, repair):
    def train(strategy):
        model, optimizer = scalar(strategy)
        for x in counting(strategy, 2, 2):
            with pytest.raises(ShoalError) as raised:
                misuse(strategy, model, optimizer, x)
        return repair in str(raised.value), model.w.item()

    assert run(2, train) == [(True, 0)] * 2


def test_a_prepared_model_can_be_freed():
    def train(strategy):
        model = network()
        fit(
            *strategy.prepare(model, optim.AdamW(model.parameters())),
            strategy.distribute_dataset(loader()),
        )
        weight = weakref.ref(model[2].weight)
        del model
        if strategy.is_chief:
            gc.collect()
            assert weight() is None
        model, optimizer = scalar(strategy)
        step(optimizer, model(own(strategy, [1], [3])).mean())
        return model.w.item()

    assert run(2, train) == [-2, -2]


def test_weights_loaded_on_one_replica_are_an_error():
    def train(strategy):
        model, optimizer = scalar(strategy)
        if strategy.is_chief:
            model.load_state_dict({"w": values(1)[0]})
        step(optimizer, model(values(1)).mean())

    assert_all_raised(attempt(2, train), MismatchError, "`w` was changed outside the optimizer")


def test_an_optimizer_of_unprepared_parameters_is_refused():
    def train(strategy):
        model, _ = Scalar(), scalar(strategy)
        for x in counting(strategy, 2, 2):
            with pytest.raises(shoal.ShoalError, match="each replica trains its own"):
                step(optim.SGD(model.parameters()), model(x).mean())
            shoal.allow("unprepared_parameters")
            step(optim.SGD(model.parameters()), model(x).mean())

    run(2, train)
