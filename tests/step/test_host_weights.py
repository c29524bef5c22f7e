"""Weights and optimizer state exist once a host, and behave as if each replica had its own."""

import copy
import io
import itertools
import multiprocessing
import random
import threading
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn, optim

import shoal
from shoal.base import pages
from shoal.step.host.memory import Allocation
from shoal.step.host.update import HostUpdate
from shoal.tensors.digests import checksum
from tests.support.harness import assert_all_raised, attempt, run
from tests.support.models import Plain, assert_same_as_one_process, check_loops, everything


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(200, 200).double(), nn.Linear(200, 20).double()
        self.turned = nn.Parameter(torch.randn(200, 200, dtype=torch.float64).t() / 20)

    def forward(self, x):
        return self.head((self.body(x).tanh() @ self.turned).tanh()).square().mean()


class Loop:
    """Each public method is something that a script may do between two steps."""

    def __init__(self, strategy, make_optimizer=optim.Adam, model=None):
        model = model or Net()
        self._strategy, self._data = strategy, torch.Generator().manual_seed(1)
        self.model, self.optimizer = strategy.prepare(model, make_optimizer(model.parameters()))
        self.seen = []

    def _backward(self):
        x = torch.randn(6, 200, dtype=torch.float64, generator=self._data)
        self.model.zero_grad()
        self.model(x.chunk(self._strategy.num_replicas)[self._strategy.replica_id]).backward()

    def step(self, times=1):
        for _ in range(times):
            self._backward()
            self.optimizer.step()

    def decay(self):
        with torch.no_grad():
            self.model.body.weight.mul_(0.9)

    def decay_through_data(self):
        self.model.turned.data.mul_(0.9)

    def poke_through_numpy(self):
        self.model.body.weight.detach().numpy()[[3, 170], 5] += 0.5

    def replace_data(self):
        self.model.head.weight.data = self.model.head.weight.data * 0.9

    def transpose_data(self):
        self.model.body.weight.data = self.model.body.weight.data.t()

    def swap_for_a_step(self):
        kept, self.model.turned.data = self.model.turned.data, self.model.turned.data * 0.5
        self.step()
        self.model.turned.data = kept

    def edit_while_frozen(self):
        self.model.body.weight.requires_grad_(False).data.add_(0.01)
        self.step(2)
        self.model.body.weight.requires_grad_()

    def convert(self):
        self.model.float().double()

    def use_another_optimizer(self):
        self._backward()
        optim.SGD(self.model.parameters(), 0.1).step()

    def use_one_that_is_not_divided(self):
        self._backward()
        type("Own", (optim.SGD,), {})(self.model.parameters(), 0.1).step()

    def go_back_to_a_copy(self):
        twin = copy.deepcopy(self.model)
        self.step()
        self.model.load_state_dict(twin.state_dict())

    def save_and_load(self):
        torch.save(self.model.state_dict(), file := io.BytesIO())
        data = safetensors.torch.save({"weight": self.model.body.weight.detach().contiguous()})
        self.step()
        assert file.tell() < 1.05 * sum(each.nbytes for each in self.model.parameters())
        self.model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        self.seen.append(safetensors.torch.load(data)["weight"])

    def watch_through_a_state_dict(self):
        live = self.model.state_dict()
        self.step()
        self.seen.append(live["body.weight"].clone())

    def _moment(self, name="exp_avg"):
        return self.optimizer.state[self.model.body.weight][name]

    def reset_a_moment_through_data(self):
        self._moment().data[:7].zero_()

    def replace_a_moments_data(self):
        self._moment().data = self._moment() * 0.5

    def set_back_the_count(self):
        self._moment("step").data.fill_(1)

    def keep_a_moment_while_another_is_replaced(self):
        kept = self._moment()
        self.optimizer.state[self.model.body.weight]["exp_avg_sq"] = self._moment("exp_avg_sq") * 2
        self.step(2)
        self.seen.append(kept.clone())

    def load_the_optimizer_from_a_file(self):
        torch.save(self.optimizer.state_dict(), file := io.BytesIO())
        self.step()
        self.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))

    def watch_from_a_fork(self):
        """One replica forks, between two edits that the next step has yet to take up."""
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        self.decay()
        tensors = self.model.body.weight, self.model.turned, self._moment(), self._moment("step")
        seen = [each.detach().clone() for each in tensors]

        def report():
            theirs.recv()
            theirs.send([each.detach().numpy() for each in tensors])

        if self._strategy.is_chief:
            (child := context.Process(target=report, daemon=True)).start()
        self.decay_through_data()
        self.step(2)
        if self._strategy.is_chief:
            ours.send(True)
            seen = [*map(torch.tensor, ours.recv())]
            child.join()
        self.seen.append(seen)


def wander(strategy, seed):
    loop, order = Loop(strategy), random.Random(seed)
    ways = [name for name in vars(Loop) if not name.startswith("_")]
    for way in order.sample(ways * 2, 2 * len(ways)):
        loop.step(order.choice([1, 9]))
        getattr(loop, way)()
    loop.step()
    assert strategy.num_replicas == 1 or Allocation.of(loop._moment()), (
        "the update is still divided"
    )
    return [loop.seen, everything(loop.model, loop.optimizer)]


@pytest.mark.slow
@pytest.mark.parametrize(("replicas", "seed"), [(2, 0), (3, 1)])
@pytest.mark.extra_for(replicas=2)
def test_whatever_a_script_does_with_the_weights_happens_once(replicas, seed):
    assert_same_as_one_process(run(replicas, wander, seed), wander(Plain(), seed), 1e-6)


def shared_names(model):
    """Those in a region, with no page copied."""
    return [
        name
        for name, p in model.named_parameters()
        if Allocation.of(p) and not len(pages.copied_pages(p.data_ptr(), p.nbytes))
    ]


LARGE = ["turned", "body.weight", "head.weight"]


def test_weights_are_shared_from_the_first_step_until_the_strategy_closes():
    def job(strategy):
        loop, found = Loop(strategy), []
        for event in loop.step, loop.decay, loop.step, strategy.close:
            event()
            found.append(shared_names(loop.model))
        return found

    assert run(2, job) == [[LARGE, ["turned", "head.weight"], LARGE, []]] * 2


def test_a_weight_that_is_edited_at_every_step_goes_back_to_being_copied():
    def job(strategy):
        loop = Loop(strategy)
        for _ in range(8):
            loop.decay_through_data()
            loop.replace_data()
            loop.step()
        return shared_names(loop.model), everything(loop.model, loop.optimizer)

    names, results = zip(*run(2, job), strict=True)
    assert names == (["body.weight"],) * 2
    assert_same_as_one_process(results, job(Plain())[1], 1e-9)


def test_memory_that_the_script_also_holds_goes_on_showing_the_weights():
    def job(strategy):
        model, array = Net(), np.full((200, 200), 0.01)
        model.head = nn.Linear(200, 400).double()  # Worth sharing by itself.
        model.turned.data = torch.from_numpy(array)
        view = model.body.weight.detach()[0] if strategy.is_chief else None
        Loop(strategy, model=model).step(3)
        assert view is None or view.equal(model.body.weight[0])
        return shared_names(model), torch.tensor(array)

    names, arrays = zip(*run(2, job), strict=True)
    assert names == (["head.weight"],) * 2
    assert_same_as_one_process(arrays, job(Plain())[1], 1e-9)


def test_an_array_that_maps_a_file_goes_on_showing_the_weights(tmp_path):
    np.full((200, 200), 0.01).tofile(path := tmp_path / "weights")
    safetensors.torch.save_file({"weight": Net().body.weight}, tmp_path / "body")

    def job(strategy):
        model, array = Net(), np.memmap(path, np.float64, "c", shape=(200, 200))
        model.turned.data = torch.from_numpy(array)
        model.body.weight.data = safetensors.torch.load_file(tmp_path / "body")["weight"]
        Loop(strategy, model=model).step(3)
        return shared_names(model), torch.tensor(array)

    names, arrays = zip(*run(2, job), strict=True)
    assert names == (["body.weight", "head.weight"],) * 2
    assert_same_as_one_process(arrays, job(Plain())[1], 1e-9)


def test_tensors_that_one_replica_hands_to_another_process_go_on_being_updated():
    def train(strategy, which, is_in_the_step):
        loop, theirs = Loop(strategy), []
        loop.step(2)
        tensors = {
            "weights": [*loop.model.parameters()],
            "state": [v for state in loop.optimizer.state.values() for v in state.values()],
        }[which]

        def share():  # A pool or a queue does this to what it sends, in a thread of its own.
            if strategy.is_chief:
                theirs.extend(each.detach().share_memory_() for each in tensors)

        def finish(*args, original=HostUpdate.finish):
            HostUpdate.finish = original
            (thread := threading.Thread(target=share)).start()
            thread.join()
            original(*args)

        if is_in_the_step and strategy.num_replicas > 1:
            HostUpdate.finish = finish
        else:
            share()
        seen = []
        for _ in range(3):
            loop.step()
            seen.append(copy.deepcopy(everything(loop.model, loop.optimizer)))
        assert all(each.is_shared() for each in tensors[: len(theirs)])
        assert all(map(torch.equal, theirs, tensors))
        return seen

    cases = itertools.product(["weights", "state"], [False, True])
    check_loops(2, {str(c): partial(train, which=c[0], is_in_the_step=c[1]) for c in cases})


def test_a_view_of_the_optimizers_state_stays_one():
    def train(strategy, is_an_array):
        loop = Loop(strategy)
        loop.step(2)
        view = loop._moment().view(-1)
        if is_an_array:
            array = loop._moment().numpy().copy()
            loop.optimizer.state[loop.model.body.weight]["exp_avg"] = torch.from_numpy(array)
            view = torch.from_numpy(array)
        for _ in range(3):
            view.mul_(0.5)
            loop.step()
        return [view, everything(loop.model, loop.optimizer)]

    check_loops(2, {str(each): partial(train, is_an_array=each) for each in (False, True)})


EDITS = {
    "`turned` was changed outside": lambda loop: loop.model.turned,
    "`body.bias` was changed outside": lambda loop: loop.model.body.bias,
    "different optimizer state": Loop._moment,
    "had no gradient until now differs": lambda loop: loop.model.head.weight.requires_grad_(),
}


@pytest.mark.parametrize("message", EDITS)
def test_writes_through_data_that_differ_are_refused_at_the_next_step(message):
    def job(strategy):
        model = Net()
        model.head.requires_grad_(False)
        loop = Loop(strategy, model=model)
        loop.step(5)
        EDITS[message](loop).data[-1] += strategy.replica_id
        loop.step()

    assert_all_raised(attempt(2, job), shoal.MismatchError, message)


def test_parameters_on_the_same_memory_each_get_their_update():
    def train(strategy, steps_before):
        # With decay, the two updates must also come in the optimizer's order.
        loop = Loop(strategy, partial(optim.AdamW, weight_decay=10))
        loop.step(steps_before)
        loop.model.turned.data = loop.model.body.weight.data.t()
        loop.step(3)
        return everything(loop.model, loop.optimizer)

    check_loops(2, {f"tied after {n}": partial(train, steps_before=n) for n in (0, 2)})


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs torch 2.10")
def test_gradients_may_have_another_dtype_than_their_weights():
    def train(strategy):
        model = Net()
        model.body.weight.grad_dtype = torch.float32
        loop = Loop(strategy, partial(optim.SGD, lr=0.1), model)
        loop.step(3)
        return everything(loop.model, loop.optimizer)

    check_loops(2, {"float32": train}, 1e-7)


def test_weights_are_copied_where_one_replica_cannot_see_its_pages():
    def job(strategy):
        if strategy.replica_id == 1:
            pages.page_faults = lambda: 0
        loop = Loop(strategy)
        for event in loop.step, loop.decay_through_data, loop.step:
            event()
        return shared_names(loop.model), everything(loop.model, loop.optimizer)

    names, results = zip(*run(2, job), strict=True)
    assert names == ([], [])
    assert_same_as_one_process(results, job(Plain())[1], 1e-9)


def test_default_optimizers_agree_with_their_loops_and_resume_bit_for_bit():
    kinds = [
        partial(optim.Adam, weight_decay=0.1, maximize=True),
        partial(optim.AdamW, lr=1, eps=1),
        partial(optim.SGD, lr=0.1),
        partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.2, weight_decay=0.1),
        partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    ]

    def train(strategy, kind, reloads):
        loop = Loop(strategy, kind)
        loop.model.head.requires_grad_(False)
        for _ in range(3):
            loop.step(2)
            loop.model.head.requires_grad_()
            if reloads:
                loop.optimizer.load_state_dict(copy.deepcopy(loop.optimizer.state_dict()))
        return everything(loop.model, loop.optimizer)

    def job(strategy):
        return [[train(strategy, kind, reloads) for kind in kinds] for reloads in (False, True)]

    unbroken, resumed = zip(*run(2, job), strict=True)
    assert_same_as_one_process(unbroken, [train(Plain(), kind, False) for kind in kinds], 1e-9)
    assert_same_as_one_process(resumed, unbroken[0], 0)


def test_an_edit_of_any_one_element_of_a_gradient_is_noticed():
    def job(strategy):
        data = torch.zeros(1003, dtype=torch.float16)
        sums = [checksum([data]), checksum([data[:3], data[3:]])]
        for index in range(len(data)):
            data[index] = 1
            sums.append(checksum([data]))
            data[index] = 0
        square = torch.arange(9.0).view(3, 3)
        assert checksum([square.t().contiguous().t()]) == checksum([square])
        return len(set(sums))

    assert run(2, job) == [1005] * 2


def test_a_weight_that_is_trimmed_where_it_lies_goes_on_training():
    def job(strategy):
        loop = Loop(strategy, partial(optim.SGD, lr=0.1))
        loop.step(2)
        for parameter in loop.model.head.parameters():
            parameter.data = parameter.data[:15]
        loop.step(2)
        return loop.model.state_dict()

    assert_same_as_one_process(run(2, job), job(Plain()), 1e-9)
