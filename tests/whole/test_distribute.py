"""What `distribute` promises beside the result: its errors, its randomness, and being alone."""

import contextlib
import copy
import gc
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shoal
from shoal import MismatchError, ShoalError
from tests.support.harness import assert_all_raised, attempt, outcomes, run
from tests.support.whole import (
    ROWS,
    Case,
    Multiplications,
    batch,
    check,
    check_all,
    mlp,
    plain_loss,
    seed,
)


def step(model, optimizer, loss=plain_loss):
    optimizer.zero_grad()
    loss(model).backward()
    optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def wide():
    """Its output is large enough to stay split."""
    return mlp(outputs=4000)


# ---- The strategy ----


def test_the_model_is_the_same_object_and_the_strategy_the_latest_open_one():
    def job():
        model = mlp()
        assert shoal.distribute(model) is model
        made = shoal.get_strategy()
        assert made is shoal.get_strategy()
        with shoal.OneDeviceStrategy("cpu") as later:
            assert shoal.get_strategy() is later
        return shoal.get_strategy() is made, made.num_replicas

    assert outcomes(2, job) == [(True, 2)] * 2


def test_closing_leaves_a_plain_model_that_can_be_distributed_again():
    def job():
        model = mlp(nn.BatchNorm1d(16))
        with shoal.auto_strategy() as strategy:
            step(strategy.distribute(model), sgd(model))
        assert not any("forward" in vars(module) for module in model.modules())
        with shoal.auto_strategy() as strategy:
            step(strategy.distribute(model), sgd(model))
            return strategy.explain(model)

    assert "divided along axis 0" in outcomes(2, job)[0]


def test_a_distributed_backbone_can_become_part_of_another_model():
    def train(distribute):
        seed(0)
        backbone = distribute(mlp(outputs=6))
        step(backbone, sgd(backbone))
        model = distribute(nn.Sequential(backbone, mlp()))
        step(model, sgd(model))
        return model.state_dict()

    def job(strategy):
        torch.testing.assert_close(train(strategy.distribute), train(lambda model: model))

    run(2, job), run(1, job)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_trained_model_can_be_scripted_and_its_input_resized():
    def job(strategy):
        model, x = strategy.distribute(mlp(nn.BatchNorm1d(16))).eval(), batch()[0]
        expected = model(x)
        with warnings.catch_warnings(action="ignore"):
            torch.testing.assert_close(torch.jit.script(model)(x), expected)
        x.resize_(100, 6)

    run(2, job)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_cell_that_distributes_may_be_run_again(replicas):
    def job(strategy):
        model = mlp(nn.BatchNorm1d(16))
        models = [model, copy.deepcopy(model)]
        optimizers = [torch.optim.Adam(each.parameters(), eps=1e-3) for each in models]
        for number, options in enumerate([{}, {}, {"batch_dim": 0}, {}]):
            strategy = shoal.auto_strategy() if number == 3 else strategy
            assert strategy.distribute(model, **options) is model
            for each, optimizer in zip(models, optimizers, strict=True):
                seed(number)
                step(each, optimizer), step(each, optimizer)
        torch.testing.assert_close(*(each.state_dict() for each in models))
        assert replicas == 1 or "100% of the work" in strategy.explain(model)
        sharded = strategy.distribute(strategy.distribute(mlp(), shard=True), shard=True)
        step(sharded, sgd(sharded))
        if replicas > 1:
            with pytest.raises(ValueError, match="Build it anew"):
                strategy.distribute(sharded)

    run(replicas, job)


# ---- Bad input ----


@pytest.mark.parametrize(
    ("misuse", "kind", "repair"),
    [
        (lambda s: s.distribute(s.prepare(mlp())), ValueError, "once to `distribute`"),
        (lambda s: s.prepare(s.distribute(mlp())), ValueError, "once to `distribute`"),
        (lambda s: s.distribute(sgd(mlp())), TypeError, "model"),
        (lambda s: s.distribute(mlp(), algorithm=shoal.LocalSGD(2)), ValueError, "`strategy.prep"),
        (lambda s: s.distribute(mlp(), batch_dim=-1), ValueError, "`batch_dim`"),
        (lambda s: plain_loss(s.distribute(mlp(), batch_dim=2)), ValueError, "leave `batch_dim`"),
        (lambda s: plain_loss(s.distribute(mlp(), batch_dim=1)), ValueError, "leave `batch_dim`"),
        (lambda s: s.explain(mlp()), ValueError, "what `strategy.distribute` returned"),
    ],
)
def test_bad_arguments_get_their_repair(misuse, kind, repair):
    assert_all_raised(attempt(2, misuse), kind, repair)


def test_several_replicas_in_a_process_are_refused():
    with pytest.raises(ValueError, match="one replica in each process"):
        shoal.MirroredStrategy(["cpu:0", "cpu:1"]).distribute(mlp())


def other_inputs(strategy, model):
    model(batch()[0] + strategy.replica_id)


def other_sizes(strategy, model):
    plain_loss(model, rows=6 + strategy.replica_id)


def other_order_later(strategy, model):
    for number in range(6):
        model(batch()[0].roll(strategy.replica_id * (number == 5), 0))


def other_targets(strategy, model):
    x, y = batch()
    F.cross_entropy(model(x), y.roll(strategy.replica_id)).backward()


def other_weights(strategy, model):
    model[0].bias.data += strategy.replica_id
    plain_loss(model)


def called_on_the_chief(strategy, model):
    if strategy.is_chief:
        plain_loss(model)
    strategy.barrier()


def skipped_after_an_error(strategy, model):
    table = strategy.distribute(nn.Embedding(5, 2))
    for last in 3, 9, 3:
        with contextlib.suppress(IndexError):
            table(torch.tensor([0, 1, 2, last]))


def read_on_the_chief(strategy, model):
    logits = strategy.distribute(wide())(batch()[0])
    if strategy.is_chief:
        logits.sum().item()
    strategy.barrier()


@pytest.mark.parametrize(
    ("loop", "cause"),
    [
        (other_inputs, "Seed before anything random"),
        (other_sizes, "(6, 6) on replica 0 and float32 (7, 6) on replica 1"),
        (other_order_later, "different batches"),
        (other_targets, "Their targets"),
        (other_weights, "`0.bias` differs"),
        (called_on_the_chief, "strategy.alone()"),
        (skipped_after_an_error, "its rows alone raised IndexError"),
        (read_on_the_chief, "strategy.alone()"),
    ],
)
def test_replicas_that_differ_are_told_why(loop, cause):
    results = attempt(2, lambda strategy: loop(strategy, strategy.distribute(mlp())))
    assert_all_raised(results, MismatchError, cause)


def test_other_targets_for_a_large_output_are_found():
    def job(strategy):
        other_targets(strategy, strategy.distribute(wide()))

    assert_all_raised(attempt(2, job), MismatchError, "Their targets")


# ---- One replica by itself ----


def test_the_chief_samples_alone_and_training_goes_on_as_if_it_had_not():
    def job(strategy, samples):
        seed(0)
        model = strategy.distribute(mlp(nn.BatchNorm1d(16), nn.Dropout()))
        optimizer, drawn = sgd(model), []
        for _ in range(3):
            step(model.train(), optimizer)
            if samples and strategy.is_chief:
                with strategy.alone():
                    drawn.append(model.eval()(batch()[0]).softmax(1).multinomial(1))
        return model.state_dict(), drawn

    (with_samples, drawn), (without, _) = run(2, job, True)[0], run(2, job, False)[0]
    torch.testing.assert_close(with_samples, without, rtol=0, atol=0)
    assert [each.shape for each in drawn] == [(ROWS, 1)] * 3


def test_a_split_tensor_cannot_be_read_alone():
    def job(strategy):
        logits = strategy.distribute(wide())(batch()[0])
        with strategy.alone():
            logits.sum().item()

    assert_all_raised(attempt(2, job), ShoalError, "other replicas hold some of its rows")


def test_the_chief_saves_and_copies_with_no_collective():
    def job(strategy):
        model = strategy.distribute(wide())
        optimizer, file = torch.optim.AdamW(model.parameters()), io.BytesIO()
        step(model, optimizer)
        x, y = batch()
        loss = F.cross_entropy(model(x), y)
        if strategy.is_chief:
            torch.save([model, optimizer.state_dict(), loss], file)
            for twin in (
                copy.deepcopy(model),
                torch.load(io.BytesIO(file.getvalue()), weights_only=False)[0],
            ):
                assert F.cross_entropy(twin(x), y).item() == pytest.approx(loss.item())
        strategy.barrier()
        return file.getvalue()

    assert b"shoal" not in run(2, job)[0]


# ---- Chance ----


def test_each_replica_s_rows_get_their_own_masks_and_the_shared_stream_stays_shared():
    def job(strategy):
        model = strategy.distribute(nn.Sequential(nn.Linear(1, 64), nn.Dropout()))
        masks = torch.cat([model(torch.ones(6, 1)) != 0 for _ in range(2)])
        return len(masks.unique(dim=0)), masks.double().mean().item(), torch.rand(()).item()

    (distinct, kept, draw), *others = run(3, job)
    assert distinct == 12
    assert 0.4 < kept < 0.6
    assert others == [(distinct, kept, draw)] * 2


class Centring(nn.Sequential):
    def forward(self, x):
        return super().forward(x - x.mean(0))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("kind", [nn.Sequential, Centring])
def test_a_checkpointed_model_draws_the_same_masks_again(kind, reentrant):
    def job(strategy):
        model = strategy.distribute(kind(mlp(nn.Dropout(), outputs=6), mlp(nn.Dropout())))
        x, found = batch()[0].requires_grad_(), []
        for call in lambda x: checkpoint(model, x, use_reentrant=reentrant), model:
            seed(3), model.zero_grad()
            call(x).square().sum().backward()
            found.append(model[0][0].weight.grad)
        torch.testing.assert_close(*found)

    run(2, job)


# ---- Precision, the compiler and optimizers ----


def under_autocast(model, step):
    x, y = batch()
    with torch.autocast("cpu", torch.bfloat16):
        return F.cross_entropy(model.float()(x.float()), y)


def in_bfloat16(model, step):
    x, y = batch()
    return F.cross_entropy(model(x.bfloat16()).float(), y)


class Centred(nn.Linear):
    def forward(self, x):
        return super().forward(x + 1e-3 * x.mean(0))  # Less than bfloat16's rounding.


def test_narrow_floats_do_not_change_the_verdict():
    cases = {
        "autocast": Case(lambda: mlp().float(), under_autocast, tolerance=0.02),
        "bfloat16": Case(lambda: mlp().bfloat16(), in_bfloat16, tolerance=0.02),
    }
    check_all(3, cases)

    def job(strategy):
        model = strategy.distribute(mlp(Centred(16, 16)).bfloat16())
        with warnings.catch_warnings(action="ignore"):
            in_bfloat16(model, 0)
        return strategy.explain(model)

    assert "`1` (Centred): opened, because it combines its rows" in run(2, job)[0]


@pytest.mark.slow
@pytest.mark.parametrize("order", ["after", "before", "in place"])
def test_a_compiled_model_runs_compiled_on_its_own_rows(order):
    def job(strategy):
        torch.set_default_dtype(torch.float64)
        rows = []

        def backend(graph, inputs):
            def compiled(*args):
                rows.extend(len(a) for a in args if type(a) is torch.Tensor and a.ndim == 2)
                return graph(*args)

            return compiled

        plain = mlp()
        model = copy.deepcopy(plain)
        if order == "after":
            model = torch.compile(strategy.distribute(model), backend=backend)
        elif order == "before":
            model = strategy.distribute(torch.compile(model, backend=backend))
        else:
            strategy.distribute(model).compile(backend=backend)
        for each in plain, model:
            seed(1)
            optimizer = sgd(each)
            for _ in range(3):
                step(each, optimizer)
        torch.testing.assert_close(list(model.parameters()), list(plain.parameters()))
        return rows

    assert run(2, job) == [[6] * 3, [5] * 3]


def with_a_closure(model):
    optimizer, (x, y) = torch.optim.LBFGS(model.parameters(), max_iter=4), batch()

    def closure():
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y, reduction="sum")).backward()
        return loss

    return optimizer.step(closure).item()


def clipped_scaled_and_scheduled(model):
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
    scheduler, norms = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0), []
    for number in range(6):
        optimizer.zero_grad()
        if (loss := plain_loss(model)) > 1.45 and number % 2:
            continue
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
        scaler.step(optimizer)
        scaler.update()
        scheduler.step(loss.item())
    return norms


def with_no_optimizer(model):
    for _ in range(3):
        plain_loss(model).backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
            parameter.grad.zero_()
    return 0


def test_any_way_of_stepping_gives_one_process_s_weights():
    def job(strategy):
        torch.set_default_dtype(torch.float64)
        for train in with_a_closure, clipped_scaled_and_scheduled, with_no_optimizer:
            start = mlp()
            models = copy.deepcopy(start), strategy.distribute(copy.deepcopy(start))
            expected, result = ((seed(1), train(m), m.state_dict())[1:] for m in models)
            assert not torch.equal(start[0].weight, models[0][0].weight)
            torch.testing.assert_close(result, expected, rtol=1e-8, atol=1e-8)

    run(3, job)


def test_a_lazy_model_is_divided_once_it_has_weights():
    def job(strategy):
        model = strategy.distribute(nn.Sequential(nn.LazyLinear(8), nn.LazyLinear(4)))
        for _ in range(2):
            step(model, sgd(model))
        strategy.check_replicas(model)
        return strategy.explain(model)

    assert "the model (Sequential): divided along axis 0" in run(2, job)[0]


# ---- Saying what happened ----


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = wide()

    def forward(self, x, y, sorts):
        logits = self.body(x)
        return F.cross_entropy(logits.sort(0).values if sorts else logits, y)


def test_explain_names_what_is_divided_and_what_is_opened():
    def job(strategy):
        model = strategy.distribute(WithLoss())
        model(*batch(), sorts=False).backward()
        return strategy.explain(model).splitlines()

    assert run(2, job)[0] == [
        "100% of the work is divided among 2 replicas. "
        "This one does 55% of one process's multiply-adds.",
        "  the model (WithLoss): opened, because it reduces its rows to one number, such as a loss",
        "  `body` (Sequential): divided along axis 0",
        "Nothing large was gathered.",
    ]


class HalfWhole(nn.Sequential):
    """Most of its products have no parameters, and run on every replica."""

    def forward(self, x):
        out = super().forward(x)
        spread = out.sort(0).values
        return spread @ (spread.T @ spread)


def test_explain_s_figure_is_what_a_counter_finds():
    def job(strategy):
        models, counts = [HalfWhole(nn.Linear(6, 9)) for _ in range(2)], []
        warnings.simplefilter("ignore")
        strategy.distribute(models[1])
        for model in models:
            with Multiplications() as work:
                model(batch()[0])
            counts.append(work.count)
        assert counts[1] > 0.8 * counts[0]
        assert f"does {counts[1] / counts[0]:.0%} of one" in strategy.explain(models[1])

    run(2, job)


def test_what_is_gathered_is_charged_to_the_model_that_gave_it():
    def job(strategy):
        maker, critic = strategy.distribute(wide()), strategy.distribute(nn.Linear(4000, 1))
        critic(fake := maker(batch()[0]))
        fake.detach().numpy()
        return strategy.explain(maker), strategy.explain(critic)

    of_maker, of_critic = run(2, job)[0]
    assert "numpy(): 171.9 KiB" in of_maker
    assert "Nothing large was gathered." in of_critic


def test_a_step_s_tensors_are_freed_without_the_garbage_collector():
    def job(strategy):
        model = strategy.distribute(WithLoss())
        gc.collect(), gc.disable()
        with warnings.catch_warnings(action="ignore"):
            for sorts in False, True:
                model(*batch(), sorts=sorts).backward()
            gc.collect(), gc.set_debug(gc.DEBUG_SAVEALL)
            for sorts in False, True:
                model(*batch(), sorts=sorts).backward()
        gc.collect()
        return sum(isinstance(each, torch.Tensor) for each in gc.garbage)

    assert run(2, job) == [0, 0]


def test_gathering_much_gives_one_warning_that_names_the_operation():
    case = Case(WithLoss, lambda model, _: model(*batch(), sorts=True), warning="sort")
    run(2, check, case)


def test_uneven_batches_of_a_per_replica_loop_do_not_confuse_a_later_model():
    def job(strategy):
        list(strategy.distribute_dataset([torch.ones(4), torch.ones(3)]))
        check(strategy, Case(mlp, plain_loss))

    run(2, job)
