"""N replicas end where one process of plain PyTorch does."""

import copy
import gc
import io
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import assert_all_raised, attempt, run
from hypothesis import given
from hypothesis import strategies as st
from models import Plain, assert_same_as_one_process, everything, fit, loader, network, step
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import shoal
from shoal.algorithms.synchronous import shared_update


class Normalised(optim.Optimizer):
    """Couples all parameters, so it would go wrong if replicas divided its work."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        norm = sum(p.grad.square().sum() for p in group["params"]).sqrt()
        for p in group["params"]:
            velocity = self.state[p].setdefault("velocity", torch.zeros_like(p))
            p.sub_(velocity.lerp_(p.grad / norm, 0.5), alpha=group["lr"])


OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01),
    "adamw": partial(optim.AdamW, lr=0.01),
    "unknown": Normalised,
}


def check(n, train, tolerance=1e-9, **options):
    expected = train(Plain())
    assert_same_as_one_process(run(n, train, **options), expected, tolerance)
    return expected


def prepared(strategy, make=OPTIMIZERS["adamw"], model=None, **options):
    model = network() if model is None else model
    model, optimizer = strategy.prepare(model, make(model.parameters()), **options)
    return model, optimizer, strategy.distribute_dataset(loader())


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("n", "transport"), [(1, "auto"), (2, "shm"), (3, "shm"), (5, "shm"), (2, "gloo"), (5, "gloo")]
)
def test_weights_buffers_and_optimizer_state(n, transport, name):
    expected = check(n, lambda s: fit(*prepared(s, OPTIMIZERS[name])), transport=transport)
    for key, before in network().state_dict().items():
        assert (expected["model"][key] - before).abs().max() > 1e-4


def test_sixteen_replicas():
    check(16, lambda strategy: fit(*prepared(strategy)))


@pytest.mark.parametrize(
    "make",
    [
        *shared_update._ELEMENTWISE,
        partial(optim.AdamW, fused=True),
        partial(optim.Adam, amsgrad=True, lr=torch.tensor(0.01)),
        partial(optim.SGD, momentum=0.9, nesterov=True, fused=True),
        partial(optim.RMSprop, centered=True, momentum=0.5, foreach=True),
        optim.Adafactor,
    ],
)
def test_every_optimizer_of_torch(make):
    check(3, lambda strategy: fit(*prepared(strategy, make)), tolerance=1e-8)


@given(st.lists(st.integers(0, 300_000), min_size=1, max_size=9), st.integers(1, 9))
def test_updates_are_divided_completely_and_evenly(sizes, owners):
    loads = [0] * owners
    for size, pieces in zip(sizes, shared_update.divide(sizes, owners), strict=True):
        starts, stops, _ = zip(*pieces, strict=True)
        assert [*starts, size] == [0, *stops]
        for start, stop, owner in pieces:
            loads[owner] += stop - start
    assert max(loads) <= sum(sizes) / owners + 8192 * (len(sizes) + 3)


def test_each_element_is_updated_once_a_host():
    def counted(strategy):
        module, counts = sys.modules["torch.optim.adam"], []
        original = module.adam

        def adam(parameters, *args, **kwargs):
            counts.append(sum(parameter.numel() for parameter in parameters))
            original(parameters, *args, **kwargs)

        module.adam = adam
        fit(*prepared(strategy, optim.Adam), epochs=1)
        return counts[-1]

    total = sum(parameter.numel() for parameter in network().parameters())
    counts = run(2, counted)
    assert sum(counts) == total
    assert max(counts) < 0.85 * total


def scheduled(strategy):
    model = network()
    groups = [{"params": model[0].parameters(), "lr": 0.003}, {"params": model[2:].parameters()}]
    model, optimizer = strategy.prepare(model, optim.AdamW(groups))
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.02], total_steps=9)
    for x, y in list(strategy.distribute_dataset(loader())) * 2:
        optimizer.zero_grad(set_to_none=False)
        F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
    return everything(model, optimizer)


def edited_by_hand(strategy):
    model, optimizer, batches = prepared(strategy)
    fit(model, optimizer, batches)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(0.9)
            optimizer.state[parameter]["exp_avg"].mul_(0.5)
    model[2].weight.data = model[2].weight.data * 2
    return fit(model, optimizer, batches)


def reloaded(strategy):
    model, optimizer, batches = prepared(strategy)
    saved = copy.deepcopy((fit(model, optimizer, batches)["model"], optimizer.state_dict()))
    fit(model, optimizer, batches)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    return fit(model, optimizer, batches)


def loaded_by_the_chief_alone(strategy):
    model = network()
    optimizer = optim.AdamW(model.parameters())
    if strategy.is_chief:
        fit(model, optimizer, loader())
    strategy.prepare(model, optimizer)
    return fit(model, optimizer, strategy.distribute_dataset(loader()))


def thawed(strategy):
    model = network()
    model[:3].requires_grad_(False)
    model, optimizer, batches = prepared(strategy, model=model)
    fit(model, optimizer, batches)
    model.requires_grad_(True)
    fit(model, optimizer, batches)
    model[5].requires_grad_(False)
    return fit(model, optimizer, batches)


def momentum_turned_on(strategy):
    model, optimizer, batches = prepared(strategy, partial(optim.SGD, lr=0.05))
    fit(model, optimizer, batches)
    optimizer.param_groups[0]["momentum"] = 0.9
    return fit(model, optimizer, batches)


def with_a_later_step_hook(strategy):
    model, optimizer, batches = prepared(strategy)
    fit(model, optimizer, batches)
    optimizer.register_step_pre_hook(lambda opt, *_: opt.param_groups[0].update(lr=0.001))
    return fit(model, optimizer, batches)


def optimizer_made_later(strategy):
    model = strategy.prepare(network())
    optimizer = optim.AdamW(model.parameters())
    for x, y in strategy.distribute_dataset(loader()):
        with strategy.no_sync():
            step(optimizer, F.cross_entropy(model(x), y))
    return everything(model, optimizer)


def parameter_added(strategy):
    model, optimizer, batches = prepared(strategy)
    fit(model, optimizer, batches)
    model.append(nn.PReLU(3).double())
    optimizer.add_param_group({"params": model[-1].parameters()})
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return everything(model, optimizer)


def gradients_set_by_hand(strategy):
    model, optimizer, batches = prepared(strategy)
    for index, (x, y) in enumerate(list(batches) * 2):
        grads = torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()))
        for parameter, grad in zip(model.parameters(), grads, strict=True):
            if index < 3:
                parameter.grad = grad
            else:
                parameter.grad.data.copy_(grad)
        optimizer.step()
    return everything(model, optimizer)


def accumulated(strategy, postpone):
    model, optimizer, batches = prepared(strategy)
    for _ in range(2):
        optimizer.zero_grad()
        for index, (x, y) in enumerate(batches):
            with strategy.no_sync() if index in postpone else torch.enable_grad():
                F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return everything(model, optimizer)


def discarded_after_no_sync(strategy):
    model, optimizer, batches = prepared(strategy)
    for index, (x, y) in enumerate(batches):
        with strategy.no_sync():
            model(x).sum().backward()
        optimizer.zero_grad(set_to_none=bool(index % 2))
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return everything(model, optimizer)


def closure(strategy, make):
    model, optimizer, batches = prepared(strategy, make)
    losses = []
    for x, y in batches:

        def evaluate(x=x, y=y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            return loss

        losses.append(optimizer.step(evaluate).detach())
    return losses, model.state_dict()


def checkpointed(strategy, reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            for layer in [*self][1:]:
                x = checkpoint(layer, x, use_reentrant=reentrant)
            return x

    layers = network()
    shared = [layers[0], layers[1], layers[2], layers[3], layers[4], layers[2], layers[5]]
    return fit(*prepared(strategy, model=Checkpointed(*shared)))


def checkpointed_and_accumulated(strategy):
    model, optimizer, batches = prepared(strategy, model=network(norm=False))
    for x, y in batches:
        hidden = checkpoint(model[1:5], model[0](x), use_reentrant=True)
        F.cross_entropy(model[5](hidden), y).backward()
    optimizer.step()
    return everything(model, optimizer)


def after_another_model(strategy):
    fit(*prepared(strategy))
    if strategy.is_chief:
        gc.collect()
    return fit(*prepared(strategy))


def all_inside_a_reentrant_checkpoint(strategy):
    model, optimizer, batches = prepared(strategy)
    for x, y in batches:
        step(
            optimizer, F.cross_entropy(checkpoint(model, x.requires_grad_(), use_reentrant=True), y)
        )
    return everything(model, optimizer)


def previous_gradient_kept(strategy):
    model, optimizer, batches = prepared(strategy)
    kept = []
    for x, y in batches:
        step(optimizer, F.cross_entropy(model(x), y))
        kept.append(model[2].weight.grad)
        kept[-1].mul_(2)
    return kept


def forwards_before_backwards(strategy):
    model, optimizer, batches = prepared(strategy)
    for loss in [F.cross_entropy(model(x), y) for x, y in batches]:
        loss.backward()
    optimizer.step()
    return everything(model, optimizer)


def summed(strategy):
    model, optimizer, batches = prepared(strategy, algorithm=shoal.SynchronousSGD(reduction="sum"))
    for _ in range(2):
        optimizer.zero_grad()
        for x, y in batches:
            F.cross_entropy(model(x), y, reduction="sum").backward()
        optimizer.step()
    return everything(model, optimizer)


def scaled(strategy):
    model, optimizer, batches = prepared(
        strategy, model=network().float(), make=partial(optim.SGD, lr=0.1, momentum=0.9, fused=True)
    )
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    for index, (x, y) in enumerate(batches):
        optimizer.zero_grad()
        overflow = torch.inf if index == 1 and strategy.is_chief else 1
        scaler.scale(F.cross_entropy(model(x.float()), y) * overflow).backward()
        scaler.step(optimizer)
        scaler.update()
    return model.state_dict(), scaler.get_scale()


def aliased_gradients(strategy):
    torch.manual_seed(0)
    model = nn.ParameterList([torch.randn(3, 6, dtype=torch.float64) for _ in range(2)])
    model, optimizer, batches = prepared(strategy, model=model)
    for x, y in batches:
        weight = (model[0].view(-1) + model[1].view(-1)).view(6, 3)
        step(optimizer, F.cross_entropy(x @ weight, y))
    return everything(model, optimizer)


def convolutional(strategy):
    class NormAndActivate(nn.BatchNorm2d):
        def forward(self, x):
            return x + super().forward(x * 2).tanh()

    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Unflatten(1, (1, 2, 3)), nn.BatchNorm2d(1, momentum=None, affine=False)),
        *(
            nn.Conv2d(1, 64, 3, padding=1),
            NormAndActivate(64),
            nn.Conv2d(64, 64, 3, padding=1, bias=False),
        ),
        *(nn.SyncBatchNorm(64, track_running_stats=False), nn.Flatten(), nn.Linear(384, 3)),
    )
    model = model.double().to(memory_format=torch.channels_last)
    return fit(*prepared(strategy, partial(optim.SGD, lr=0.01, momentum=0.9), model))


def complex_valued(strategy):
    torch.manual_seed(0)
    model = nn.Linear(6, 5000, dtype=torch.complex128)
    model, optimizer, batches = prepared(strategy, model=model)
    for x, _ in batches:
        step(optimizer, model(x + 1j).abs().mean())
    return everything(model, optimizer)


def adversarial(strategy):
    generator, critic = nn.Sequential(*network(), nn.Linear(3, 6).double()), network()
    generator, making = strategy.prepare(generator, OPTIMIZERS["sgd"](generator.parameters()))
    critic, judging = strategy.prepare(critic, OPTIMIZERS["sgd"](critic.parameters()))
    for real, _ in strategy.distribute_dataset(loader(rows=52)):
        fake = generator(real.sin())
        mixed = ((real + fake) / 2).detach().requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        step(
            judging,
            critic(fake.detach()).tanh().mean() - critic(real).tanh().mean() + 0.01 * penalty,
        )
        step(making, -critic(fake).tanh().mean())
    return everything(generator, making), everything(critic, judging)


def weighed(strategy, **options):
    model, optimizer, batches = prepared(strategy, model=network(norm=False))
    losses = []
    for x, y in batches:
        loss = F.cross_entropy(model(x), y, **options)
        strategy.weigh(options["weight"][y].sum() if "weight" in options else (y != 0).sum())
        step(optimizer, loss)
        losses.append(strategy.mean(loss))
    return losses, everything(model, optimizer)


def weighed_through_batch_norm(strategy):
    model, optimizer, batches = prepared(strategy)
    weight = torch.tensor([1.0, 5, 0.2]).double()
    for x, y in batches:
        strategy.weigh(weight[y].sum())
        step(optimizer, F.cross_entropy(model(x), y, weight))
    return everything(model, optimizer)


LOOPS = [
    scheduled,
    edited_by_hand,
    reloaded,
    loaded_by_the_chief_alone,
    thawed,
    momentum_turned_on,
    with_a_later_step_hook,
    optimizer_made_later,
    parameter_added,
    gradients_set_by_hand,
    pytest.param(partial(accumulated, postpone=()), id="accumulated"),
    pytest.param(partial(accumulated, postpone=(0, 1)), id="accumulated_in_no_sync"),
    pytest.param(partial(accumulated, postpone=(1, 2)), id="last_backward_in_no_sync"),
    discarded_after_no_sync,
    pytest.param(partial(closure, make=optim.AdamW), id="closure"),
    pytest.param(
        partial(closure, make=partial(optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")),
        id="lbfgs",
    ),
    pytest.param(partial(checkpointed, reentrant=True), id="reentrant_checkpoints"),
    pytest.param(partial(checkpointed, reentrant=False), id="checkpoints"),
    all_inside_a_reentrant_checkpoint,
    checkpointed_and_accumulated,
    after_another_model,
    previous_gradient_kept,
    forwards_before_backwards,
    summed,
    aliased_gradients,
    convolutional,
    complex_valued,
    pytest.param(adversarial, marks=pytest.mark.case("G10")),
    pytest.param(
        partial(weighed, weight=torch.tensor([1.0, 5, 0.2]).double()),
        id="class_weights",
        marks=pytest.mark.case("G13"),
    ),
    pytest.param(
        partial(weighed, ignore_index=0), id="ignore_index", marks=pytest.mark.case("G13")
    ),
    weighed_through_batch_norm,
]


@pytest.mark.parametrize("n", [2, 5])
@pytest.mark.parametrize("loop", LOOPS)
def test_ordinary_loops(loop, n):
    check(n, loop)


def test_a_gradient_scaler_skips_the_same_step_everywhere():
    assert check(3, scaled, tolerance=1e-4)[1] == 2.0


def test_bfloat16_autocast():
    def train(strategy):
        model, optimizer, batches = prepared(strategy, OPTIMIZERS["sgd"], network().float())
        for x, y in batches:
            with torch.autocast("cpu", torch.bfloat16):
                output = model(x.float())
                loss = F.cross_entropy(output, y)
            assert output.dtype == torch.bfloat16
            step(optimizer, loss)
        return model.state_dict()

    check(3, train, tolerance=5e-3)


@pytest.mark.parametrize("make", [optim.SparseAdam, optim.Adagrad, partial(optim.SGD, lr=0.1)])
def test_sparse_embeddings(make):
    def train(strategy):
        torch.manual_seed(0)
        model = nn.Embedding(50, 4, sparse=True).double()
        model, optimizer = strategy.prepare(model, make(model.parameters()))
        for ids in strategy.distribute_dataset(DataLoader(torch.arange(18) * 7 % 11, 8)):
            step(optimizer, model(ids).square().mean())
            assert model.weight.grad.is_sparse
        return everything(model, optimizer)

    check(3, train)


def test_optimizer_state_falls_back_to_private_memory():
    def train(strategy):
        if strategy.replica_id == 1:
            shoal.groups.regions.open_memory = lambda address: open("/no/such/memory")  # noqa: SIM115
        return fit(*prepared(strategy))

    check(3, train)


def test_a_step_that_raises_leaves_the_optimizer_whole():
    def train(strategy):
        model, optimizer, batches = prepared(strategy)
        fit(model, optimizer, batches)
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        return fit(model, optimizer, batches)

    check(2, train)


def test_different_optimizer_state_is_an_error():
    def train(strategy):
        model, optimizer, batches = prepared(strategy)
        fit(model, optimizer, batches)
        if strategy.is_chief:
            optimizer.state.clear()
        fit(model, optimizer, batches)

    assert_all_raised(attempt(2, train), shoal.MismatchError, "different optimizer state")


@pytest.mark.case("G12")
def test_copies_and_files_are_those_of_a_plain_model():
    def saved(thing):
        file = io.BytesIO()
        torch.save(thing, file)
        return file.getvalue()

    def train(strategy):
        model, calls = network(), []
        handle = model.register_forward_hook(lambda *_: calls.append(1))
        model, optimizer, batches = prepared(strategy, model=model)
        handle.remove()
        fit(model, optimizer, batches)
        assert not calls
        if strategy.is_chief:
            average = copy.deepcopy(model)
            fit(average, optim.AdamW(average.parameters()), loader())  # It needs no other replica.
            return [saved(thing) for thing in (model.state_dict(), optimizer.state_dict(), model)]

    for ours, plain in zip(run(2, train)[0], train(Plain()), strict=True):
        assert b"shoal" not in ours
        assert len(ours) == pytest.approx(len(plain), rel=0.005)
