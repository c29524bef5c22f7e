"""Per-replica loops that cannot give one process's answer stop, and right ones say nothing."""

import copy
import io
import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.autograd import forward_ad
from torch.utils.data import DataLoader, TensorDataset, default_collate

import shoal
from tests.support.harness import assert_all_raised, attempt, run
from tests.support.models import Plain, fit, loader, network, step


def small(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 4), *middle, nn.Tanh(), nn.Linear(4, 3)).double()


def prepared(strategy, model, make=optim.SGD, data=None):
    model, optimizer = strategy.prepare(model, make(model.parameters(), lr=0.1))
    return model, optimizer, strategy.distribute_dataset(loader() if data is None else data)


def said(loops, n=2):
    """The warnings and the error that each loop gives the chief. One job runs them all."""

    def job(strategy):
        found = {}
        for name, loop in loops.items():
            with shoal.auto_strategy() as own, warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    loop(own)
                    found[name] = []
                except shoal.ShoalError as error:
                    found[name] = [str(error)]
            found[name] += [str(w.message) for w in caught if w.category is shoal.ShoalWarning]
        return found

    return run(n, job)[0]


def assert_refused(loops, kind, *phrases):
    phrases = (*phrases, f'`shoal.allow("{kind}")`')
    for name, messages in said(loops).items():
        assert len(messages) == 1, (name, messages)
        for phrase in (*phrases, name):
            assert phrase in messages[0], (name, messages)


# ---- Drift ----


class Learns(nn.Module):
    """Writes what it sees into `state`, from its `start`-th call on."""

    def __init__(self, kind, start=1, size=4, persistent=True):
        super().__init__()
        self.calls, self.start = 0, start
        if kind == "buffer":
            self.register_buffer("state", torch.ones(size), persistent)
        else:
            self.state = nn.Parameter(torch.ones(size), requires_grad=kind == "weight")

    def forward(self, x):
        self.calls += 1
        if self.calls >= self.start and len(x):
            self.state.data[1:3] += x.detach().mean()
        return x + self.state[:4]


def training(*middle, epochs=2):
    return lambda strategy: fit(*prepared(strategy, small(*copy.deepcopy(middle))), epochs)


def with_no_optimizer(strategy):
    model = strategy.prepare(small(Learns("buffer")))
    for x, y in strategy.distribute_dataset(loader()):
        F.cross_entropy(model(x), y).backward()


def with_a_teacher(strategy):
    teacher = strategy.prepare(Learns("buffer"))
    model, optimizer, batches = prepared(strategy, small())
    for x, _ in batches:
        step(optimizer, F.mse_loss(model(x), teacher(x[:, :4])[:, :3]))


class Curved(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        parameters = self.param_groups[0]["params"]
        bends = torch.autograd.grad(sum(p.grad.sum() for p in parameters), parameters)
        for parameter, bend in zip(parameters, bends, strict=True):
            parameter.data -= 0.1 * parameter.grad.detach() / (bend.abs() + 1)


def with_second_derivatives(strategy):
    model, optimizer, batches = prepared(strategy, small(), Curved)
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward(create_graph=True)
        optimizer.step()


def test_drift_is_refused_with_its_tensor_and_cause():
    loops = {
        "It is a buffer": training(Learns("buffer", start=11), epochs=6),
        "differs between replica 0 and replica 1": training(Learns("buffer", size=1 << 18)),
        "`shoal.distribute(model)`": with_no_optimizer,
        "create_graph=True": with_second_derivatives,
        "`state`": with_a_teacher,
    }
    assert_refused(loops, "drift", "drifted apart")
    for kind in ("weight", "frozen"):
        errors = attempt(2, training(Learns(kind)))
        assert_all_raised(errors, shoal.ShoalError, "`1.state`", "through `.data`")


def test_an_embedding_s_max_norm_is_named():
    def job(strategy):
        data = DataLoader(TensorDataset(torch.arange(12), torch.arange(12) % 3), 6)
        fit(*prepared(strategy, nn.Embedding(12, 3, max_norm=0.1), data=data))

    assert_all_raised(attempt(2, job), shoal.MismatchError, "`max_norm`", "shoal.distribute")


# ---- Rows and gradients that the loop loses ----


def on_all_rows(strategy, batches):
    model = small()
    fit(*strategy.prepare(model, optim.SGD(model.parameters())), batches(strategy))


def with_loss(loss):
    def loop(strategy):
        model, optimizer, batches = prepared(strategy, small())
        for x, y in batches:
            step(optimizer, loss(strategy, model(x), y))

    return loop


def contrastive(strategy, z, y, detach=False):
    everyone = F.normalize(strategy.gather(z.detach() if detach else z))
    return (z @ everyone.T).logsumexp(1).mean()


def spliced(strategy, z, y):
    everyone = strategy.gather(z)
    everyone[: len(z)] = z
    return everyone.square().mean()


def logged(strategy, z, y):
    loss = F.cross_entropy(z, y)
    totals = strategy.reduce("sum", {"loss": loss, "rows": torch.tensor(float(len(z)))})
    everyone, file = strategy.gather(z), io.BytesIO()
    assert everyone.numpy().shape == everyone.shape
    assert f"{strategy.mean(loss):.1f}"[1] == "."
    assert repr(everyone).startswith("tensor(")
    torch.save(everyone, file), file.seek(0)
    assert type(torch.load(file)) is torch.Tensor
    assert nn.Parameter(everyone).requires_grad
    (z - everyone.mean()).abs().max().item()
    return strategy.all_reduce(loss, "mean") * totals["rows"] / strategy.mean(loss).detach()


def test_training_on_the_same_rows_everywhere_is_refused():
    sources = {
        "very same rows": lambda _: loader(),
        "all of the work": lambda _: [loader().dataset.tensors],
        "distribute_dataset": lambda s: s.distribute_datasets_from_function(lambda _: loader()),
    }
    loops = {name: partial(on_all_rows, batches=each) for name, each in sources.items()}
    assert_refused(loops, "same_rows", "shoal.distribute")


def test_a_loss_on_a_collective_s_result_is_refused():
    losses = {
        "`strategy.gather`": contrastive,
        "no gradient flows": spliced,
        "contrastive": lambda s, z, y: z.sum().backward(retain_graph=True) or contrastive(s, z, y),
        "`strategy.all_reduce`": lambda s, z, y: s.all_reduce(z.sum(0)).square().sum(),
        "`strategy.reduce`": lambda s, z, y: z.mean() / s.reduce("sum", z.square().sum()),
        "`strategy.mean`": lambda s, z, y: (z - s.mean(z.mean(0))).square().mean(),
    }
    loops = {name: with_loss(each) for name, each in losses.items()}
    assert_refused(loops, "dropped_gradients", "shoal.distribute")


def test_a_backward_from_a_collective_s_result_is_refused():
    loop = with_loss(lambda strategy, z, y: strategy.mean(F.cross_entropy(z, y)))
    assert_all_raised(attempt(2, loop), shoal.ShoalError, "`strategy.mean`", "shoal.distribute")


def assigning(strategy, edit):
    model, optimizer, batches = prepared(strategy, small(nn.Dropout()))
    for x, y in batches:
        grads = torch.autograd.grad(F.cross_entropy(model(x), y), [*model.parameters()])
        for parameter, grad in zip(model.parameters(), grads, strict=True):
            parameter.grad = grad
        edit([*model.parameters()])
        optimizer.step()


def test_clipping_gradients_that_were_assigned_is_refused():
    clips = {
        "set by hand": partial(nn.utils.clip_grad_norm_, max_norm=0.1),
        "clipped": partial(nn.utils.clip_grad_value_, clip_value=0.1),
    }
    loops = {name: partial(assigning, edit=clip) for name, clip in clips.items()}
    assert_refused(loops, "local_gradients", "`0.weight`")


def adding_noise(strategy, generator=None, start=0):
    model, optimizer, batches = prepared(strategy, small(nn.Dropout()))
    for number, (x, y) in enumerate(each for _ in range(3) for each in batches):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        if number >= start:
            model[0].bias.grad += torch.randn(4, generator=generator)
        optimizer.step()


class Skips(nn.ModuleList):
    def __init__(self, draw):
        super().__init__(nn.Linear(4, 4) for _ in range(6))
        self.draw = draw

    def forward(self, x):
        for layer in self:
            x = layer(x) if self.draw() < 0.5 else x
        return x


class Experts(nn.ModuleList):
    def __init__(self):
        super().__init__(nn.Linear(4, 4) for _ in range(16))

    def forward(self, x):
        return torch.stack([self[int(row[0] * 99) % 16](row) for row in F.dropout(x)])


def test_draws_that_one_process_makes_once_are_refused():
    loops = {
        "after `backward`": adding_noise,
        "would be averaged": partial(adding_noise, start=4),
        "LayerDrop": training(Skips(lambda: torch.rand([]))),
        "different layers": training(Skips(lambda: random.random())),
    }
    assert_refused(loops, "own_draws", "seed alike")


def test_what_is_allowed_goes_on_with_no_message():
    def allowing(kind, loop):
        return lambda strategy: (shoal.allow(kind), loop(strategy))

    loops = {
        "drift": training(Learns("buffer")),
        "dropped_gradients": with_loss(contrastive),
        "local_gradients": partial(assigning, edit=lambda p: nn.utils.clip_grad_norm_(p, 0.1)),
        "own_draws": adding_noise,
        "same_rows": partial(on_all_rows, batches=lambda _: loader()),
    }
    assert not any(said({kind: allowing(kind, loop) for kind, loop in loops.items()}).values())


@pytest.mark.slow
def test_right_loops_are_not_told():
    def of_coordinates(strategy):
        model, grid = strategy.prepare(small()), loader().dataset.tensors[0]
        for _ in range(4):
            (model(grid) - strategy.replica_id).square().mean().backward()

    def local_statistics(strategy):
        model, local = small(nn.BatchNorm1d(4)), shoal.SynchronousSGD(global_batch_norm=False)
        pair = strategy.prepare(model, optim.SGD(model.parameters()), algorithm=local)
        fit(*pair, strategy.distribute_dataset(loader(32)))

    loops = {
        "coordinates": of_coordinates,
        "local statistics": local_statistics,
        "a cache": training(Learns("buffer", persistent=False)),
        "constant negatives": with_loss(partial(contrastive, detach=True)),
        "logged": with_loss(logged),
        "assigned": partial(assigning, edit=partial(nn.utils.get_total_norm, norm_type=1)),
        "common noise": lambda s: adding_noise(s, torch.Generator().manual_seed(0)),
        "common layers": training(Skips(partial(torch.rand, (), generator=torch.Generator()))),
        "experts": training(Experts()),
    }
    assert said(loops) == {name: [] for name in loops}


# ---- Chance ----


class Noisy(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure=None):
        self.nudge(scale=0.01, rate=0)
        closure and closure()
        self.nudge(scale=random.random() * np.random.rand() / 10, rate=0.1)

    def nudge(self, scale, rate):
        for p in self.param_groups[0]["params"]:
            p.data += scale * torch.randn_like(p) - (rate and rate * p.grad)


def with_noise(strategy, in_loop=True, closure=False, seed=1):
    model, optimizer, batches = prepared(strategy, small(), Noisy)
    batches = strategy.distribute_dataset(list(loader()))
    batches = batches if in_loop else list(batches)
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)

    def backward(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()

    def take_step(x, y):
        optimizer.step(partial(backward, x, y)) if closure else (backward(x, y), optimizer.step())

    for _ in range(2):
        for x, y in batches:
            strategy.run(take_step, (x, y))
    return model.state_dict(), torch.rand(()), random.random()


@pytest.mark.parametrize("options", [{}, {"in_loop": False}, {"closure": True}])
def test_an_optimizer_draws_what_it_would_in_one_process(options):
    expected = with_noise(Plain(), **options)
    results = run(3, partial(with_noise, **options))
    if "closure" not in options:
        results.append(with_noise(shoal.MirroredStrategy(["cpu:0", "cpu:1"]), **options))
    for result in results:
        torch.testing.assert_close(result, expected, rtol=1e-9, atol=1e-9)


def test_a_subclass_may_draw_after_its_base_s_step():
    class Shaken(optim.SGD):
        def step(self):
            super().step()
            self.param_groups[0]["params"][0].data += torch.rand(())

    def loop(strategy):
        optim.SGD([torch.zeros(1)])  # From now on, the base's step runs the hooks too.
        model, optimizer, _ = prepared(strategy, small(), Shaken)
        batches = strategy.distribute_dataset(list(loader()))
        torch.manual_seed(0)
        return fit(model, optimizer, batches)["model"]

    torch.testing.assert_close(run(2, loop), [loop(Plain())] * 2)


@pytest.mark.parametrize("in_loop", [True, False])
def test_an_optimizer_draws_alike_on_replicas_that_were_seeded_differently(in_loop):
    first, second = run(2, lambda s: with_noise(s, in_loop, seed=s.replica_id))
    torch.testing.assert_close(first[0], second[0], rtol=0, atol=0)
    assert first[1] != second[1]


@pytest.mark.parametrize("source", ["Python", "NumPy", "torch"])
def test_a_mismatch_after_a_draw_names_the_streams(source):
    def job(strategy):
        draw = {"Python": random.random, "NumPy": np.random.rand, "torch": lambda: torch.rand(())}
        torch.manual_seed(0)
        blocks = strategy.prepare(nn.ModuleList(nn.BatchNorm1d(6).double() for _ in range(8)))
        for x, _ in strategy.distribute_dataset(loader()):
            blocks[int(8 * draw[source]())](x).sum().backward()

    assert_all_raised(attempt(3, job), shoal.MismatchError, "own random stream", "distribute")


def test_a_mismatch_with_no_draw_does_not_blame_chance():
    def job(strategy):
        for _ in strategy.distribute_dataset(loader()):
            strategy.barrier() if strategy.is_chief else strategy.any(False)

    errors = attempt(2, job)
    assert_all_raised(errors, shoal.MismatchError, "different calls")
    assert not any("random" in str(error) for error in errors)


# ---- Empty shares and transforms ----


class OfLists(nn.Linear):
    def forward(self, rows):
        return super().forward(torch.stack(rows))

    def generate(self, prompts, beams=2):
        assert len(prompts)
        return self([*prompts]).repeat(beams, 1)


def test_a_model_that_fails_on_an_empty_list_tells_every_replica():
    def job(strategy):
        model = strategy.prepare(OfLists(1, 1))
        for rows in strategy.distribute_dataset(DataLoader(torch.ones(5, 1), 3, collate_fn=list)):
            model(rows).mean().backward()

    assert_all_raised(attempt(3, job), shoal.ShoalError, "empty share", "drop_last", "stack")


def test_generate_gets_past_an_empty_share():
    def job(strategy):
        model = strategy.prepare(OfLists(1, 1))
        prompts = strategy.distribute_dataset(DataLoader(torch.ones(4, 1), 3))
        lengths = [len(model.generate(each)) for each in prompts]
        assert "generate" not in vars(copy.deepcopy(model))
        return lengths

    assert run(3, job) == [[2, 2], [2, 0], [2, 0]]


def test_torch_func_through_batch_norm_is_refused():
    def job(strategy):
        model, _, batches = prepared(strategy, small(nn.BatchNorm1d(4, track_running_stats=False)))
        x, _ = next(iter(batches))
        torch.func.jvp(model, (x,), (x,))

    assert_all_raised(attempt(2, job), shoal.ShoalError, "torch.func", "forward_ad")


def test_forward_mode_through_batch_norm_is_one_process_s():
    def slopes(strategy):
        model, _, batches = prepared(strategy, network(width=4), data=loader(7))
        for x, _ in batches:
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent.data

    torch.testing.assert_close(torch.cat(run(3, slopes)), slopes(Plain()))


# ---- Batches ----


def test_a_batch_that_is_cut_along_time_is_refused():
    def loop(strategy, transposes=False):
        model = strategy.prepare(nn.Sequential(nn.Embedding(9, 4), nn.GRU(4, 4)))
        for tokens in strategy.distribute_dataset([torch.arange(30).view(10, 3) % 9] * 2):
            model(tokens.T if transposes else tokens)

    assert_all_raised(attempt(2, loop), shoal.ShoalError, "Batches are cut")
    found = said({"batch-first": partial(loop, transposes=True)})
    assert not found["batch-first"]


@pytest.mark.parametrize("unreadable", [[0, 1, 9], [5, 6]])
def test_the_chief_may_look_at_a_collated_batch_alone(unreadable):
    def loop(strategy):
        rows = [None if i in unreadable else row for i, row in enumerate(loader(14).dataset)]
        data = DataLoader(rows, 7, collate_fn=lambda b: default_collate([*filter(None, b)]))
        model, optimizer, batches = prepared(strategy, small(), data=data)
        if strategy.is_chief:
            next(iter(batches))
        for x, y in [*batches, *batches] if 9 in unreadable else batches:
            optimizer.zero_grad()
            if len(x):
                F.cross_entropy(model(x), y).backward()
            optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(run(3, loop)[0], loop(Plain()))
