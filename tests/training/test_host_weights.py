"""Weights exist once a host, and still behave as if each replica had its own."""

import copy
import io
import multiprocessing
import random
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn, optim

from shoal.base import pages
from tests.support.harness import run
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
        data = safetensors.torch.save(dict(self.model.body.state_dict()))
        self.step()
        assert file.tell() < 1.05 * sum(each.nbytes for each in self.model.parameters())
        self.model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        self.seen.append(safetensors.torch.load(data)["weight"])

    def watch_through_a_state_dict(self):
        live = self.model.state_dict()
        self.step()
        self.seen.append(live["body.weight"].clone())

    def watch_from_a_fork(self):
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        weight = self.model.body.weight.detach
        child = context.Process(target=lambda: theirs.recv() and theirs.send(weight().numpy()))
        child.start()
        self.step(2)
        ours.send(True)
        self.seen.append(torch.tensor(ours.recv()))
        child.join()


def wander(strategy, seed):
    loop, order = Loop(strategy), random.Random(seed)
    ways = [name for name in vars(Loop) if not name.startswith("_")]
    for way in order.sample(ways * 2, 2 * len(ways)):
        loop.step(order.choice([1, 9]))
        getattr(loop, way)()
    return [loop.seen, everything(loop.model, loop.optimizer)]


@pytest.mark.parametrize(("replicas", "seed"), [(2, 0), (3, 1)])
def test_whatever_a_script_does_with_the_weights_happens_once(replicas, seed):
    assert_same_as_one_process(run(replicas, wander, seed), wander(Plain(), seed), 1e-6)


def shared_names(model):
    """By the system's own account: those in a mapping of shared memory, with no page copied."""
    files = pages.private_file_mappings()
    return [
        name
        for name, p in model.named_parameters()
        if any(p.data_ptr() in each for each in files)
        and not len(pages.copied_pages(p.data_ptr(), p.nbytes))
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
        checksum, data = strategy._replica.group.checksum, torch.zeros(1003, dtype=torch.float16)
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
