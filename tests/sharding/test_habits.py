"""What scripts do to parameters gives one process's result when those are sharded."""

import copy
import io
import pickle
import warnings
from functools import partial

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.utils import parametrizations, prune
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import shoal
from shoal.base.nests import map_tensors
from shoal.compat.sharding import is_shard
from tests.support.harness import assert_all_raised, attempt, case, run
from tests.support.models import Plain

pytestmark = pytest.mark.slow

WIDTH = 5
HABITS = {}


def habit(fn):
    HABITS[fn.__name__] = fn
    return fn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH)  # Some shards are empty.
        self.unused = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def net(block=Block):
    return nn.Sequential(nn.Linear(4, WIDTH), block(), block(), nn.LayerNorm(WIDTH)).double()


class Script:
    """The steps that all habits share, in plain PyTorch or in one of the loops."""

    def __init__(self, strategy, loop):
        torch.manual_seed(0)
        self.strategy, self.loop, self.models = strategy, loop, []
        data = torch.randn(14, 4 + WIDTH, dtype=torch.float64).split([4, WIDTH], 1)
        self.loader = DataLoader(TensorDataset(*data), 7)
        if loop == "per replica":
            self.loader = strategy.distribute_dataset(self.loader)

    def shard(self, model):
        self.models.append(model)
        if self.loop is None:
            return self.strategy.prepare(model) if len(self.models) == 1 else model
        how = self.strategy.distribute if self.loop == "whole" else self.strategy.prepare
        return how(model, shard=True)

    def fit(self, model, optimizer=None, loss=None, before=lambda: None, after=lambda: None):
        optimizer = optimizer or optim.SGD(model.parameters(), 0.1, momentum=0.5)
        for x, y in self.loader:
            optimizer.zero_grad()
            (F.mse_loss(model(x), y) + (loss(x) if loss else 0)).backward()
            before()
            optimizer.step()
            after()

    def outcome(self, name):
        extra = HABITS[name](self)
        found = [dict(model.state_dict()) for model in self.models], extra
        return map_tensors(lambda t: (t.full_tensor() if is_shard(t) else t).detach(), found)


@habit
def hooks_and_attributes(s):
    model, seen = net(), []
    weight = model[1].up.weight
    weight.mark = "kept"
    for parameter in model[1].parameters():
        parameter.register_hook(lambda grad: grad.clamp(-0.02, 0.02))
    weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.norm()))
    s.shard(model)
    assert model[1].up.weight is weight
    assert isinstance(weight, nn.Parameter)
    assert vars(weight) == {"mark": "kept"}
    model[2].down.weight.register_hook(lambda grad: grad / grad.norm() * torch.arange(2))
    model[0].weight.register_hook(lambda grad: 1 / 0).remove()
    s.fit(model)
    assert model[1].unused.grad is None
    return seen


@habit
def a_step_in_the_backward(s):
    def step(parameter):
        parameter.data.add_(parameter.grad, alpha=-0.1)
        parameter.grad = None

    model = s.shard(net())
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    s.fit(model)


@habit
def writes_and_draws(s):
    model = s.shard(net())
    weight, other = model[0].weight, model[1].down.weight
    nn.init.orthogonal_(weight)
    nn.init.zeros_(weight[3:])
    nn.init.trunc_normal_(other)
    model[2].up.reset_parameters()
    with torch.no_grad():
        weight[0] = 2
        weight[:, 1] *= 0.5
        weight[weight > 1] = 0.3
        weight[[1, 4]] = weight[[2, 0]]
        weight.T[2].add_(torch.randn_like(weight)[:, 0])
        other.fill_diagonal_(0.1)
        torch.mul(other, 1.5, out=other)
    weight.data.view(-1)[::3] += 0.1
    weight.data[4, 3] = 1
    other.detach().numpy()[1] = 0.7
    s.fit(model, after=lambda: other.data.renorm_(2, 1, 0.5))


@habit
def swapping_data(s):
    model = s.shard(net())
    kept = [each.data for each in model.parameters()]
    for parameter in model.parameters():
        parameter.data = parameter.data * 2
    s.fit(model)
    trained = nn.utils.parameters_to_vector(model.parameters())
    for parameter, old in zip(model.parameters(), kept, strict=True):
        parameter.data = old
    s.fit(model)
    nn.utils.vector_to_parameters(trained / 2, model.parameters())
    plain = nn.Linear(4, WIDTH).double()
    plain.weight.data = model[0].weight.data.clone()
    s.fit(model)
    return plain.weight + nn.Parameter(model[0].weight.detach())


@habit
def reading(s):
    model = s.shard(net())
    s.fit(model)
    weight = model[0].weight
    numbers = weight[4, 1].item(), float(weight.data.std()), weight.grad.abs().max().item()
    assert f"{weight[0, 0]:.2f}" == f"{weight.tolist()[0][0]:.2f}"
    assert repr(weight) == repr(nn.Parameter(torch.tensor(weight.detach().numpy())))
    twin = pickle.loads(pickle.dumps(model))
    assert not any(map(is_shard, twin.parameters()))
    assert twin[0].weight.equal(weight)
    torch.save(model.state_dict(), file := io.BytesIO())
    stored = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    with torch.inference_mode():
        product = weight @ weight.T
    return numbers, [*weight], product.clone(), stored, torch.load(io.BytesIO(file.getvalue()))


@habit
def editing_gradients(s):
    model = s.shard(net())
    weight, norms = model[0].weight, []

    def edit():
        weight.grad[:2] = 0
        weight.grad.data.add_(weight.data, alpha=0.1)
        model[1].up.weight.grad = model[2].up.weight.grad - model[2].up.weight.grad.mean(0)
        model[1].unused.grad = torch.arange(4.0).double()
        nn.utils.clip_grad_value_(model.parameters(), 0.5)
        for order in (2, 1, torch.inf):
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.4, order))

    s.fit(model, optim.Adam(model.parameters(), eps=1e-3, foreach=True), before=edit)
    return norms


@habit
def penalties_and_uses_outside_the_model(s):
    model = s.shard(net())
    first, start = model[0].weight, [each.detach().clone() for each in model.parameters()]

    def loss(x):
        pairs = zip(model.parameters(), start, strict=True)
        drift = sum((now - then).square().sum() + now.norm(1) for now, then in pairs)
        direct = (x @ first.T / first.norm()).tanh().mean() + (x * first[1]).mean()
        return 0.01 * drift + direct + torch.linalg.matrix_norm(first, "nuc")

    s.fit(model, loss=loss)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x


class Borrowing(nn.Sequential):
    """It uses the weights of its blocks without calling them."""

    def forward(self, x):
        x = super().forward(x) @ self[1].up.weight.T
        return F.linear(x, self[2].down.weight) * self[2].down.bias


@habit
def borrowing_from_blocks(s):
    model = s.shard(Borrowing(*net()))
    s.fit(model, loss=lambda x: Product.apply(x, model[0].weight).square().mean())
    assert s.loop != "whole" or s.strategy.explain(model).startswith("100%")


@habit
def a_gradient_penalty(s):
    model = s.shard(net())

    def loss(x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x)[:, 0].sum(), x, create_graph=True)
        return slope.square().mean()

    s.fit(model, loss=loss)


@habit
def gradients_by_hand(s):
    model = s.shard(net())
    parameters = [*model.parameters()]
    for x, y in s.loader:
        grads = torch.autograd.grad(F.mse_loss(model(x), y), parameters, allow_unused=True)
        for parameter, grad in zip(parameters, grads, strict=True):
            assert parameter.grad is None
            if grad is not None:
                parameter.data -= 0.1 * grad


@habit
def averages(s):
    model = s.shard(net())
    by_state, before = copy.deepcopy(model), net()
    mean = swa_utils.AveragedModel(model)
    moving = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.6))
    teacher = s.shard(copy.deepcopy(model).requires_grad_(False))
    s.models += by_state, before, mean, moving

    def update():
        mean.update_parameters(model), moving.update_parameters(model)
        for average in (by_state, before):
            for name, slow in average.state_dict().items():
                slow.copy_(0.7 * slow + 0.3 * model.state_dict()[name])
        teacher.load_state_dict(moving.module.state_dict())

    s.fit(model, loss=lambda x: (model(x) * teacher(x) * mean(x).detach()).mean(), after=update)


@habit
def freezing_loading_and_replacing(s):
    model = net()
    model[1].requires_grad_(False)
    s.shard(model)
    s.fit(model)
    best = copy.deepcopy(model.state_dict())
    model[1].requires_grad_(True), model[2].up.requires_grad_(False)
    s.fit(model)
    model.load_state_dict(best | {"0.weight": torch.eye(WIDTH, 4)})
    model[2].down.weight = model[1].down.weight
    model[1].up.bias = nn.Parameter(torch.ones(2).double())
    model.float().double()
    s.fit(model)


@habit
def reparametrising(s):
    model = net()
    parametrizations.spectral_norm(model[1].up)
    s.shard(model)
    prune.l1_unstructured(model[0], "weight", 0.3)
    s.fit(model)


class Restless(Block):
    """It writes to its weights, reads their attributes, and lets one leave."""

    def forward(self, x):
        self.up.weight.data.mul_(getattr(self.up.weight, "shrink", 1))
        self.down.weight.data = self.down.weight.data.clamp(-0.4, 0.4)
        self.left = self.down.weight.T
        return super().forward(x)


@habit
def a_block_that_handles_its_weights(s):
    model = net(Restless)
    model[1].up.weight.shrink = 0.9
    s.shard(model)
    s.fit(model, loss=lambda x: model[1].left.square().sum())


class Mixed(Block):
    def __init__(self):
        super().__init__()
        self.counts = nn.Parameter(torch.arange(WIDTH, dtype=torch.int8), requires_grad=False)
        self.rnn = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        x = checkpoint(lambda x: F.linear(self.up(x), self.down.weight), x, use_reentrant=False)
        return self.rnn(x[:, None])[0][:, 0] * self.counts + self.unused.double().sum()


@habit
def several_dtypes_in_a_block(s):
    model = net(Mixed)
    model[1].unused.data = model[1].unused.data.float()
    s.fit(s.shard(model), optim.SGD([p for p in model.parameters() if p.requires_grad], 0.125))
    model[1].unused.data = model[1].unused.data.round(decimals=4)  # Past float32's rounding.


@habit
def an_optimizer_from_before(s):
    model = net()
    optimizer = optim.Adam(model.parameters(), 0.01, eps=1e-3)
    loss = model(torch.ones(2, 4).double()).square().sum()
    loss.backward()
    optimizer.step()
    s.fit(s.shard(model), optimizer)
    assert is_shard(optimizer.state[model[0].weight]["exp_avg"]) == bool(s.loop)
    return loss


@habit
def optimizers_of_whole_matrices(s):
    model = s.shard(net())
    s.fit(model, optim.Adafactor(model.parameters(), 0.1))
    s.fit(model, optim.Muon([p for p in model.parameters() if p.ndim == 2]))
    optimizer = optim.LBFGS(model.parameters(), 0.1, max_iter=3, line_search_fn="strong_wolfe")

    def closure(x, y):
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), y)).backward()
        return loss

    for x, y in s.loader:
        optimizer.step(partial(closure, x, y))


@habit
def scaling_past_an_overflow(s):
    model, scaler = s.shard(net()), torch.amp.GradScaler("cpu")
    optimizer = optim.SGD(model.parameters(), 0.1)
    for overflows, (x, y) in enumerate(s.loader):
        optimizer.zero_grad()
        scaler.scale(F.mse_loss(model(x), y)).backward()
        if overflows:
            model[0].weight.grad[0, 0] = torch.inf
        scaler.step(optimizer), scaler.update()
    return scaler.get_scale()


@habit
def tying_by_memory(s):
    model = net()
    model[1].down.weight.data = model[1].up.weight.data.T
    first, second = torch.randn(2, WIDTH).double()  # These only lie side by side.
    model[1].down.bias.data, model[2].down.bias.data = first, second
    s.shard(model)
    assert is_shard(model[1].down.bias) == bool(s.loop)
    model[3].bias.data = model[0].bias.data

    def loss(x):
        return model(x)[:, 0].mean()

    s.fit(model, optim.Adam(model.parameters(), 0.01, eps=1e-3), loss)


class Rescaling(nn.Sequential):
    """It writes, so the whole-batch loop leaves it its parameters."""

    def forward(self, x):
        self[0].bias.data.mul_(0.9)
        return super().forward(x) + self[0].bias * self[3].bias.exp()


@habit
def two_parameters_with_one_memory(s):
    model = s.shard(Rescaling(*net()))
    model[0].bias.data = model[3].bias.data
    s.fit(model, optim.Adam(model.parameters(), 0.01, eps=1e-3))


@habit
def a_scripted_layer(s):
    model = net()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        model[1].up = torch.jit.script(model[1].up)
    s.fit(s.shard(model))


@habit
def torch_func(s):
    model, point = s.shard(Borrowing(*net())), torch.randn(3, 4).double()
    s.fit(model, loss=lambda x: torch.func.vmap(torch.func.jacrev(model))(x).square().mean())

    def loss(weights, x):
        return torch.func.functional_call(model, weights, x[None]).square().sum()

    weights = {name: each.detach() for name, each in model.named_parameters()}
    per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, point)
    return per_sample, torch.func.jvp(model, (point,), (point,))


@pytest.mark.parametrize("loop", ["whole", "per replica"])
def test_habits_give_one_process_s_result(loop):
    def job(strategy):
        warnings.filterwarnings("ignore", "Only .* of the work is divided")
        results = {}
        for name in HABITS:
            with case(name):
                results[name] = Script(strategy, loop).outcome(name)
        return results

    results = run(3, job)
    for name in HABITS:
        with case(name):
            expected = Script(oracle := Plain(), None).outcome(name)
            oracle.assert_weights_moved()
            for found in results:
                torch.testing.assert_close(found[name], expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda weight: weight.norm().item(), "full_state_dict"),
        (lambda weight: pickle.dumps(weight), "full_state_dict"),
        (lambda weight: weight.data.zero_(), "writes, which every replica must make"),
    ],
    ids=["reading", "saving", "writing"],
)
def test_a_use_on_the_chief_alone_names_the_repair(use, words):
    def job(strategy):
        model = strategy.prepare(net(), shard=True)
        if strategy.is_chief:
            use(model[0].weight)
        model(torch.ones(2, 4).double())

    assert_all_raised(attempt(2, job), shoal.MismatchError, words)


class Centring(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls == 3:
            self.down.bias.data.copy_(-x.mean(0))
        return super().forward(x)


class Differentiating(Block):
    def forward(self, x):
        return torch.func.grad(lambda x: self.up(x).sum())(x)


def test_what_shards_cannot_follow_names_the_repair():
    def job(strategy):
        def train(model, x, before=lambda model: None):
            before(model := strategy.prepare(model, shard=True))
            for _ in range(3):
                model(x).sum().backward()

        def transpose(model):
            model[1].down.weight.data = model[1].up.weight.data.T

        def differentiate(model):
            loss = lambda weights: torch.func.functional_call(model, weights, x).sum()  # noqa: E731
            torch.func.grad(loss)(dict(model.named_parameters()))

        def batch(model):
            rows = torch.eye(2).double()
            torch.autograd.grad(model(x)[:, 0], model[1].up.weight, rows, is_grads_batched=True)

        shoal.allow("same_rows")
        x = torch.arange(8.0).double().view(2, 4) + strategy.replica_id
        for words, *args in [
            ("different values", nn.Embedding(9, WIDTH, max_norm=0.1), x.long()),
            ("a weight of `1` differs", net(Centring), x),
            ("copy_ differs", net(), x, lambda model: model[0].weight.data[:2].copy_(x)),
            (
                "`.data` differs",
                net(),
                x,
                lambda model: setattr(model[0].weight, "data", x[[0] * 5]),
            ),
            ("before sharding", net(), x, transpose),
            ("full_state_dict", net(), x, lambda model: torch.jit.trace(model, x)),
            ("detach", net(), x, differentiate),
            ("one at a time", net(), x, batch),
            ("autograd.grad", net(Differentiating), x),
        ]:
            with case(words), pytest.raises(shoal.ShoalError, match=words):
                train(*args)

    run(2, job)


def test_meta_learning_by_torch_func_gives_one_process_s_gradient():
    def job(distribute):
        warnings.filterwarnings("ignore", "Only .* of the work is divided")
        torch.manual_seed(0)
        model, x = distribute(net()), torch.randn(4, 4).double()
        weights = dict(model.named_parameters())

        def loss(weights):
            return torch.func.functional_call(model, weights, x)[:, 0].square().mean()

        inner = torch.func.grad(loss)(weights)
        loss({name: weights[name] - 0.1 * inner[name] for name in weights}).backward()
        return model[1].up.weight.grad.tolist()

    for found in run(2, lambda strategy: job(partial(strategy.distribute, shard=True))):
        torch.testing.assert_close(found, job(lambda model: model))


def test_saving_on_the_chief_after_the_others_have_ended_names_the_repair():
    def job(strategy):
        model = strategy.prepare(net(), shard=True)
        if strategy.is_chief:
            safetensors.torch.storage_ptr(model[0].weight)  # As `save_pretrained` begins.

    assert_all_raised(attempt(2, job)[:1], shoal.ReplicaLostError, "full_state_dict")


def test_a_large_weight_that_a_block_lets_out_is_not_overwritten_by_the_next():
    class Keeping(nn.Linear):
        def forward(self, x):
            self.kept = self.weight.detach() if self.keeps else None
            return super().forward(x)

    def job(strategy):
        torch.manual_seed(0)
        plain = nn.Sequential(*(Keeping(600, 600) for _ in range(4)))
        for index, layer in enumerate(plain):
            layer.keeps = index == 2
        model = strategy.prepare(copy.deepcopy(plain), shard=True)
        for each in (plain, model):
            each(torch.ones(2, 600)).square().mean().backward()
        torch.testing.assert_close(model[1].weight.grad.full_tensor(), plain[1].weight.grad)
        assert model[2].kept.equal(plain[2].weight)

    run(2, job)


def test_a_graph_holds_no_whole_weights_and_notices_changes():
    def job(strategy):
        model, lent = strategy.prepare(net(), shard=True), []
        storage = torch.multiprocessing.reductions.StorageWeakRef
        model[1].down.register_forward_pre_hook(
            lambda layer, _: lent.append(storage(layer.weight.untyped_storage()))
        )
        x = torch.ones(2, 4).double()
        loss = model(x).sum()
        assert lent[0].expired()
        with torch.no_grad():
            model[1].down.weight.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        loss = model(x).sum()
        x.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    run(2, job)
