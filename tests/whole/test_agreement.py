"""Replicas that differ are found at the step where they do, before the optimizer applies it."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shoal import MismatchError, ShoalError, allow
from tests.support.harness import case, run
from tests.support.whole import ROWS, Case, batch, check_all, mlp

STEPS = 4  # The next call is not one of those at which replicas compare more.
WIDE = 4000  # Such an output stays split.


class WithLoss(nn.Sequential):
    rewards = torch.ones(ROWS)

    def forward(self, x):
        return (super().forward(x).logsumexp(1) * self.rewards).mean()


class TwoHeads(nn.Linear):
    def forward(self, x):
        return super().forward(x), super().forward(x).tanh()


def one(shape, off, index=7):
    """Zeros, but for one element."""
    values = torch.zeros(shape)
    values.view(-1)[index] = off
    return values


def labels(off):
    return one(ROWS, off).long()


def inside(model, x, off):
    model.rewards = 1 + one(ROWS, off)
    return model(x)


def head(index):
    return lambda m, x, off: sum((y * (1 + off * (i == index))).sum() for i, y in enumerate(m(x)))


LOSSES = {
    "one label": lambda m, x, off: F.cross_entropy(m(x), labels(off)),
    "a target in a difference": lambda m, x, off: (m(x) - one((ROWS, 1), off)).square().mean(),
    "class weights": lambda m, x, off: F.cross_entropy(
        y := m(x), labels(0) + torch.arange(ROWS) % 2, 1 + one(y.shape[1], off, 0)
    ),
    "a factor": lambda m, x, off: m(x).square().mean() * (1 + off),
    "a temperature": lambda m, x, off: F.cross_entropy(m(x) / (1.0 + off), labels(0)),
}


def trained(strategy, model, loss):
    """The model after some steps, and a function that takes another, given what differs."""
    model = strategy.distribute(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(off):
        optimizer.zero_grad()
        loss(model, batch()[0], off).backward()
        optimizer.step()

    for _ in range(STEPS):
        step(0)
    return model, step


def test_losses_that_differ_change_no_weight():
    def job(strategy):
        cases = {f"{n}, {k}": (mlp(outputs=k), f) for n, f in LOSSES.items() for k in (4, WIDE)}
        cases |= {f"inside, {k}": (WithLoss(*mlp(outputs=k)), inside) for k in (4, WIDE)}
        cases |= {f"head {index}": (TwoHeads(6, 4), head(index)) for index in (0, 1)}
        cases["one row"] = mlp(), lambda m, x, off: F.cross_entropy(m(x[:1]), labels(off)[7:8])
        warnings.filterwarnings("ignore", "Only 0% of the work")
        for name, (plain, loss) in cases.items():
            with case(name):
                model, step = trained(strategy, plain, loss)
                before = copy.deepcopy(model.state_dict())
                with pytest.raises(MismatchError, match="different losses"):
                    step(strategy.replica_id)
                torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    run(2, job)


def test_a_postponed_backward_and_an_evaluation_are_compared_too():
    def job(strategy):
        loss, x = LOSSES["one label"], batch()[0]
        model, _ = trained(strategy, mlp(outputs=WIDE), loss)
        with torch.no_grad(), pytest.raises(MismatchError, match="different losses"):
            loss(model, x, strategy.replica_id)
        model, _ = trained(strategy, mlp(), loss)
        with strategy.no_sync():
            loss(model, x, strategy.replica_id).backward()
        with pytest.raises(MismatchError, match="different losses"):
            torch.optim.SGD(model.parameters()).step()

    run(2, job)


def test_what_cannot_reach_a_gradient_may_differ():
    def job(strategy):
        model, step = trained(strategy, mlp(outputs=WIDE), LOSSES["one label"])
        x, y = batch()
        for is_training in (True, False):
            with torch.set_grad_enabled(is_training):
                output = model(x) * 3.0
                if strategy.is_chief:
                    _ = (output * 2.0).argmax(1) == y
                (output.detach() / (1.0 + strategy.replica_id)).sum()
            step(0)
        strategy.check_replicas(model)

    run(2, job)


def test_an_operand_is_compared_wherever_its_result_is_used():
    def edited(output, target):
        output.view(ROWS, 2, -1)[:, 0].sub_(target[:, : WIDE // 2])
        return output.sum()

    def job(strategy):
        head = strategy.distribute(nn.Linear(WIDE, 2))
        uses = {
            "a reduction": lambda y, t: (y - t).relu().t().sum(),
            "a loss": F.mse_loss,
            "a write to a view": edited,
            "a copy": lambda y, t: (y - t).tolist(),
            "its memory": lambda y, t: (y - t).numpy(),
            "another model": lambda y, t: [head(y - t), head(y)],
        }
        model = strategy.distribute(mlp(outputs=WIDE))
        for name, use in uses.items():
            with case(name), torch.no_grad(), pytest.raises(MismatchError, match="different loss"):
                use(model(batch()[0]), one((ROWS, WIDE), strategy.replica_id))

    run(2, job)


def test_a_few_elements_of_a_large_batch_are_found():
    def job(strategy):
        own = strategy.replica_id
        model = strategy.distribute(nn.Linear(256, 1))
        one_row = torch.zeros(2000, 256).index_fill_(0, torch.tensor(1235), own)
        for x in (one((1000, 256), own, 4321), one_row):
            with pytest.raises(MismatchError, match="different batches"):
                model(x)
        x = one((2000, 256), own, 255 * 100 + 9)
        model(x)
        with pytest.raises(MismatchError, match="different batches"):  # The sample moves on to it.
            [model(x) for _ in range(9)]

    run(2, job)


def test_a_second_derivative_after_another_backward_is_no_difference():
    def penalised(model, step):
        (slope,) = torch.autograd.grad(model(batch()[0]).sum(), model[0].weight, create_graph=True)
        model(batch()[0]).sum().backward()
        return slope.square().mean()

    check_all(2, {"a penalty": Case(mlp, penalised, share=None)})


def test_a_gradient_without_memory_is_compared_as_zeros():
    def penalised(model, step):
        x = batch()[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).abs().sum(), x, create_graph=True)
        return slope.square().mean()

    check_all(2, {"a penalty": Case(mlp, penalised, share=None)})


EDITS = {
    "0.weight": lambda m: m.load_state_dict({k: v + 1 for k, v in m.state_dict().items()}),
    "0.bias": lambda m: m[0].bias.data[3].add_(1),
    "1.running_var": lambda m: m[1].running_var.mul_(2),
    "1.running_mean": lambda m: setattr(m[1], "running_mean", torch.ones(16)),
    "1.weight": lambda m: setattr(m[1].weight, "data", torch.zeros(16)),
    "3.weight": lambda m: m[3].weight[1234, 5].add_(1),
}


def test_edited_weights_and_buffers_are_found_at_the_next_call():
    def job(strategy):
        for name, edit in EDITS.items():
            for is_training in (False, True):
                plain = mlp(nn.BatchNorm1d(16), outputs=WIDE)
                plain[3].weight.requires_grad_(not is_training)
                model, _ = trained(strategy, plain, LOSSES["one label"])
                with torch.no_grad():
                    strategy.is_chief or edit(model)
                with case(name), torch.set_grad_enabled(is_training):  # noqa: SIM117
                    with pytest.raises(MismatchError, match=f"`{name}` differs"):
                        model.train(is_training)(batch()[0])

    run(2, job)


def test_rounding_unread_memory_and_edits_that_change_nothing_are_no_difference():
    def job(strategy):
        own = strategy.replica_id
        for outputs in (4, WIDE):
            model, step = trained(
                strategy, mlp(outputs=outputs), LOSSES["a target in a difference"]
            )
            step(1 + 1e-6 * own)
        y = model(batch()[0])
        torch.addmm(torch.full((ROWS, 2), float(own)), y, torch.ones(WIDE, 2), beta=0)
        with torch.no_grad():
            if strategy.is_chief:
                model.load_state_dict(model.state_dict())
            model(batch()[0])
            model[2].weight.mul_(1 + 1e-6 * own)
            for _ in range(3):
                model(batch()[0])

    run(2, job)


def test_noise_in_a_gradient_that_differs_between_replicas_is_refused():
    def job(strategy):
        model = strategy.distribute(mlp())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(edit):
            optimizer.zero_grad()
            model(torch.ones(ROWS, 6)).sum().backward()
            edit(model[2].bias.grad)
            optimizer.step()

        step(lambda grad: grad.mul_(1 + 1e-6 * strategy.replica_id))  # This is only rounding.
        torch.manual_seed(strategy.replica_id)
        with pytest.raises(ShoalError, match=r"gradient of `2.bias`.*local_gradients"):
            step(lambda grad: grad.add_(torch.randn(4)))
        allow("local_gradients")
        step(lambda grad: grad.add_(torch.randn(4)))
        strategy.check_replicas(model)

    run(2, job)


@pytest.mark.parametrize("from_step", [0, 2])
def test_a_loss_that_still_gathers_as_under_ddp_is_refused(from_step):
    def job(strategy):
        model = strategy.distribute(nn.Linear(6, 3))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(from_step + 1):
            features = model(torch.ones(ROWS, 6))
            others = strategy.gather(features) if step == from_step else features
            loss = (features @ others.T).logsumexp(1).mean()
            if step < from_step:
                loss.backward()
                optimizer.step()
        with pytest.raises(ShoalError, match=r"`strategy.gather`.*no collective"):
            loss.backward()

    run(2, job)
