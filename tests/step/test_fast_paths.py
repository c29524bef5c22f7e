"""The fast paths change no result and skip no check, whenever a loop leaves its rut."""

import copy
import itertools
import platform
import random
import sys
from functools import partial

import psutil
import pytest
import torch
from torch import nn, optim
from torch.utils.data import DataLoader

import shoal
from shoal import compat
from tests.support.harness import assert_all_raised, attempt, run
from tests.support.models import Plain, assert_same_as_one_process, everything


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.extra = nn.Linear(200, 200).double(), nn.Linear(200, 1).double()
        self.turned = nn.Parameter(torch.randn(3, 200, dtype=torch.float64).t())

    def forward(self, x):
        hidden = self.body(x).tanh()
        losses, chosen = (hidden @ self.turned).square().sum(1), x[:, 0] > 5
        return losses + self.extra(hidden)[:, 0] * chosen if chosen.any() else losses


class Loop:
    """Each public method is one way to take a step."""

    def __init__(self, strategy):
        model = Branching()
        groups = [{"params": [model.turned], "lr": 0.02}, {"params": [*model.parameters()][1:]}]
        self._strategy, self._data = strategy, torch.Generator().manual_seed(1)
        self.model, self.adam = strategy.prepare(model, optim.AdamW(groups, 0.01, fused=True))

    def _loss(self, rows=6, branches=False):
        x = torch.randn(rows, 200, dtype=torch.float64, generator=self._data)
        x[0, 0] += 9 * branches
        x = x.tensor_split(self._strategy.num_replicas)[self._strategy.replica_id]
        self._strategy.weigh(len(x))
        return self.model(x).mean()

    def plain(self, between=lambda: None, **batch):
        self.adam.zero_grad()
        self._loss(**batch).backward()
        between()
        self.adam.step()

    def uneven(self):
        self.plain(rows=5)

    def one_row(self):
        self.plain(rows=1)

    def branch_on_one_replica(self):
        self.plain(branches=True)

    def clipped(self):
        self.plain(lambda: nn.utils.clip_grad_norm_(self.model.parameters(), 0.1))

    def accumulated(self):
        self.plain(lambda: self._loss(rows=5).backward())

    def postponed(self):
        def again():
            with self._strategy.no_sync():
                self._loss().backward()

        self.plain(again)

    def one_dropped(self):
        self.plain(lambda: setattr(self.model.body.bias, "grad", None))

    def by_hand(self):
        def replace():
            (self.model.body.bias.grad,) = torch.autograd.grad(self._loss(), self.model.body.bias)

        self.plain(replace)

    def twice(self):
        self.plain(self.adam.step)

    def not_zeroed(self):
        self._loss(rows=5).backward()
        self.adam.step()

    def zeroed_in_place(self):
        self.adam.zero_grad(set_to_none=False)
        self._loss().backward()
        self.adam.step()

    def by_closure(self):
        self.adam.step(lambda: (self.adam.zero_grad(), self._loss().backward())[1])

    def reloaded(self):
        self.adam.load_state_dict(copy.deepcopy(self.adam.state_dict()))
        self.plain()

    def with_a_second_optimizer(self):
        self.plain(optim.SGD([self.model.turned], 0.01).step)

    def after_a_backward_that_raised(self):
        (loss := self._loss()).register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loss.backward()
        self.plain()

    def new_rate(self):
        self.adam.param_groups[1]["lr"] *= 0.9
        self.plain()

    def state_edited(self):
        self.adam.state[self.model.body.weight]["exp_avg"].mul_(0.5)
        self.plain()


def wander(strategy, seed):
    loop, order = Loop(strategy), random.Random(seed)
    ways = [name for name in vars(Loop) if not name.startswith("_")]
    for way in order.sample(ways * 3, 3 * len(ways)):
        for _ in range(order.choice([0, 3, 3])):
            loop.plain()
        getattr(loop, way)()
    return everything(loop.model, loop.adam)


@pytest.mark.parametrize(("replicas", "seed"), [(1, 0), (2, 1), (2, 2), (3, 3)])
@pytest.mark.extra_for(replicas=2)
def test_any_order_of_usual_and_unusual_steps(replicas, seed):
    assert_same_as_one_process(run(replicas, wander, seed), wander(Plain(), seed), 1e-7)


def test_a_plain_loop_does_take_the_fast_paths():
    def count(strategy):
        loop, calls = Loop(strategy), []
        for _ in range(8):  # Replicas compare more at the steps that are powers of two.
            loop.plain()
        for owner, name in [
            (strategy._replica.group, "all_reduce_many"),
            (compat.optim, "fused_adam"),
        ]:
            fn = getattr(owner, name)
            setattr(owner, name, lambda *a, fn=fn, name=name: calls.append(name) or fn(*a))
        for _ in range(5):
            loop.plain()
        return calls

    everyone = run(2, count)
    # Each replica calls the kernel once a step for each parameter group in which it has shards.
    assert sorted(calls.count("fused_adam") for calls in everyone) == [5, 10]
    if compat.DLPACK_FUNCTIONS is not None:  # The kernel can then read the gradients by itself.
        assert not any("all_reduce_many" in calls for calls in everyone)


def test_a_steady_whole_batch_step_is_short_and_involves_no_other_loop():
    def job(strategy):
        model, calls = strategy.distribute(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))), []
        adam = optim.AdamW(model.parameters())

        def note(frame, event, _):
            if event == "call":
                calls.append(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}")

        for number in range(11):
            sys.setprofile(note if number == 10 else None)
            adam.zero_grad()
            model(torch.ones(6, 4)).mean().backward()
            adam.step()
        sys.setprofile(None)
        return [each for each in calls if ".host." not in each]  # Those depend on page faults.

    for calls in run(2, job):
        assert 0 < sum(each.startswith("shoal.step.") for each in calls) <= 60
        assert not [each for each in calls if "per_replica" in each or "_reconcile" in each]


MISTAKES = {
    "changed the gradient of `body.bias`": lambda loop: loop.model.body.bias.grad.mul_(2),
    "`lr` of parameter group 0": lambda loop: loop.adam.param_groups[0].update(lr=0.5),
    "`body.bias` was changed outside": lambda loop: loop.model.body.bias.detach().add_(1),
    "different optimizer state": lambda loop: loop.adam.state[loop.model.turned]["step"].add_(1),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_checks_still_hold_in_a_rut(message):
    def job(strategy):
        loop = Loop(strategy)
        for _ in range(4):
            loop.plain()
        loop.plain(lambda: strategy.is_chief or MISTAKES[message](loop))

    assert_all_raised(attempt(2, job), shoal.MismatchError, message)


def test_a_loader_worker_cannot_pass_for_its_replica():
    def job(strategy):
        loader = DataLoader([0], num_workers=1, collate_fn=lambda _: strategy.barrier())
        with pytest.raises(RuntimeError, match="is no replica"):
            next(iter(loader))
        return strategy.all_reduce(torch.ones(())).item()

    assert run(2, job) == [2, 2]


def test_fused_adam_gives_the_stock_optimizers_bits():
    def job(strategy):
        shoal.allow("same_rows")
        results = []
        kinds = optim.Adam, optim.AdamW, partial(optim.Adam, maximize=True, weight_decay=0.1)
        for kind, scales in itertools.product(kinds, [False, True]):
            torch.manual_seed(0)
            model = nn.ParameterList([torch.randn(40_001), torch.randn(7), torch.randn(9).double()])
            model, adam = strategy.prepare(model, kind(model.parameters(), fused=True))
            schedule = optim.lr_scheduler.ExponentialLR(adam, 0.9)
            scaler = torch.amp.GradScaler("cpu", enabled=scales)
            for _ in range(6):
                adam.zero_grad()
                scaler.scale(sum(parameter.sin().sum() for parameter in model)).backward()
                scaler.step(adam)
                scaler.update()
                schedule.step()
            results.append(everything(model, adam))
        return results

    assert_same_as_one_process(run(2, job), job(Plain()), 0)


def test_replicas_need_not_agree_on_the_short_cut_to_an_all_reduce():
    def job(strategy):
        plain = torch.arange(6.0).view(2, 3)
        odd = [
            plain.t().contiguous().t(),
            (-plain)._neg_view(),
            nn.Parameter(plain.clone()),
            torch.cat([plain, plain])[2:],
        ]
        results = []
        for tensor in [plain.clone() for _ in odd] if strategy.is_chief else odd:
            version = tensor._version
            results.append((strategy.all_reduce(tensor).tolist(), tensor._version > version))
        return results

    assert run(2, job) == [[([[0, 2, 4], [6, 8, 10]], True)] * 4] * 2


def test_remembered_calls_still_tell_shapes_apart():
    def job(strategy):
        shapes = [(), (1,), (1, 1), (2, 3), (3, 2), (6,), *((n,) for n in range(7, 200))]
        for shape, op in itertools.product(shapes, ["sum", "max"]):
            assert strategy.all_reduce(torch.ones(shape), op).eq(1 + (op == "sum")).all()
        strategy.all_reduce(torch.ones(shapes[3 + strategy.replica_id]))

    assert_all_raised(attempt(2, job), shoal.MismatchError, "float32 (2, 3)", "float32 (3, 2)")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It is glibc that is told.")
@pytest.mark.parametrize("own", [{}, {"MALLOC_TRIM_THRESHOLD_": "100000"}], ids=repr)
def test_freed_gradients_stay_mapped_unless_the_user_tunes_malloc(own):
    def given_back(strategy):
        model = strategy.prepare(nn.ParameterList([torch.zeros(10 << 20)]))
        model[0].square().sum().backward()
        before = psutil.Process().memory_info().rss
        model.zero_grad()
        return before - psutil.Process().memory_info().rss > 30 << 20

    assert run(2, given_back, env=lambda rank: own) == [bool(own)] * 2
