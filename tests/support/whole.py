"""Training one model plainly and a copy under `distribute`, in the same process, and comparing."""

import copy
import random
import traceback
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import shoal
from shoal.compat.tracing import OnlookingMode
from shoal.whole.arguments import leaves_of
from shoal.whole.plan import guess_axes
from shoal.whole.split.storage import order_of, pick_rows
from shoal.whole.trial import lengths
from shoal.whole.trial.evidence import judge
from shoal.whole.trial.refusals import DoesNotFit, NotRowWise
from shoal.whole.trial.runs import Roles, Subject
from tests.support.harness import run

ROWS = 11


class Case(NamedTuple):
    """`loss(model, step)` draws its own batch. `share` bounds the work that a replica may do, as
    a multiple of its even share; None lets it do all."""

    build: Callable
    loss: Callable
    share: float | None = 1.05
    tolerance: float = 1e-9
    warning: str | None = None
    steps: int = 4


class Multiplications(OnlookingMode):
    """Counts the arithmetic of products and convolutions that this process really does.

    Under any other kind of mode, BatchNorm would do without its C kernel.
    """

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor and kind is not nn.Parameter for kind in types):
            return NotImplemented  # A split tensor comes back here with its own rows.
        result, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        if name in ("mm", "addmm", "addmm_", "bmm"):
            self.count += result.numel() * args[-1].shape[-2]
        elif name == "_grouped_mm":
            self.count += args[0].numel() * args[1].shape[-1]
        elif name == "linear":  # It arrives whole in inference mode.
            self.count += result.numel() * args[0].shape[-1]
        elif name == "convolution":
            self.count += result.numel() * args[1][0].numel()
        return result


def seed(number):
    torch.manual_seed(number), random.seed(number), np.random.seed(number)


def mlp(*middle, outputs=4):
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.Tanh(), nn.Linear(16, outputs))


def batch(rows=ROWS):
    return torch.randn(rows, 6), torch.randint(4, (rows,))


def plain_loss(model, step=0, rows=ROWS):
    x, y = batch(rows)
    return nn.functional.cross_entropy(model(x), y)


def train(model, case):
    seed(1)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), []
    with Multiplications() as work:
        for step in range(case.steps):
            optimizer.zero_grad()
            loss = case.loss(model, step)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return {"losses": losses, "state": model.state_dict(), "next draw": torch.rand(())}, work.count


def check(strategy, case):
    torch.set_default_dtype(torch.float64)
    seed(0)
    plain = case.build()
    seed(0)
    model, start = case.build(), copy.deepcopy(plain.state_dict())
    expected, all_work = train(plain, case)
    assert any(
        (start[k] - v).abs().max() > 1e-5
        for k, v in expected["state"].items()
        if k in start and v.is_floating_point()
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", shoal.ShoalWarning)
        result, own_work = train(strategy.distribute(model), case)
    torch.testing.assert_close(result, expected, rtol=case.tolerance, atol=case.tolerance)
    strategy.check_replicas(model)

    said = [str(each.message) for each in caught if each.category is shoal.ShoalWarning]
    if case.warning is None or strategy.num_replicas == 1:
        assert not said, said
    else:
        assert len(said) == 1, said
        assert case.warning in said[0], said
    if case.share is not None:
        even_share = -(-ROWS // strategy.num_replicas) / ROWS
        assert own_work <= case.share * even_share * all_work, (
            f"did {own_work / all_work:.0%}\n{strategy.explain(model)}"
        )


def check_all(replicas, cases, afterwards=None, **options):
    """One job runs all of `cases`, since starting it takes longer than most of them do.

    If they pass, it goes on to `afterwards(strategy)`.
    """

    def job(strategy):
        failures = []
        for name, case in cases.items():
            try:
                check(strategy, case)
            except Exception:
                failures.append(f"{name}: {traceback.format_exc(-5)}")
            if strategy.any(failures and "AssertionError" not in failures[-1]):
                break
        if afterwards and not strategy.any(failures):
            afterwards(strategy)
        return failures

    failures = max(run(replicas, job, **options), key=len)
    assert not failures, "\n".join(failures)


def trial(module, *args):
    """Why a trial along axis 0 would open the module on two replicas, or else "". Needs no job."""
    leaves, weights, rows = leaves_of(args), set(module.parameters()), len(args[0])
    roles = Roles(False, weights.__contains__, nn.BatchNorm1d.__instancecheck__)

    def two_rows(leaf, axis):
        if not torch.is_tensor(leaf):
            return leaf
        picked = pick_rows(leaf, axis, [0, rows // 2], order_of(leaf))
        return picked.requires_grad_(leaf.requires_grad)

    for axes in guess_axes(leaves, args[0], 0):
        subject = Subject(module, (args, {}), [*map(two_rows, leaves, axes)], axes, roles)
        try:
            conditions = judge(subject, 0, rows, is_guess=False).conditions
        except DoesNotFit as refusal:
            reason = str(refusal)
        except NotRowWise as refusal:
            return str(refusal)
        else:
            shares = rows, rows // 2, rows - rows // 2
            holds = all(lengths.holds(conditions, share, leaves) for share in shares)
            return "" if holds else lengths.BY_LENGTH
    return reason


def reasons_to_open(case):
    """What a trial finds before each call of the case's model. None of them may leave a trace."""
    reasons, outcomes, dtype = [], [], torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        for is_tried in False, True:
            seed(0)
            model = case.build()
            if is_tried:
                model.register_forward_pre_hook(lambda m, args: reasons.append(trial(m, *args)))
            outcomes.append(train(model, case._replace(steps=4))[0])
    finally:
        torch.set_default_dtype(dtype)
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    return reasons


def verdict(strategy, model, *args, **options):
    """What `explain` says of the model itself, after one call."""
    with warnings.catch_warnings(action="ignore"):
        strategy.distribute(model, **options)(*args)
    return strategy.explain(model).splitlines()[1].partition("): ")[2]
