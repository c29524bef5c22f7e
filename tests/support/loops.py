"""Training loops that take a strategy, so that they also run on the plain oracle."""

import copy
import gc
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import shoal
from shoal.base.nests import map_tensors
from tests.support.models import (
    Checkpointed,
    Reentrant,
    everything,
    fit,
    loader,
    network,
    step,
)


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


def prepared(strategy, make=OPTIMIZERS["adamw"], model=None, **options):
    model = network() if model is None else model
    model, optimizer = strategy.prepare(model, make(model.parameters()), **options)
    return model, optimizer, strategy.distribute_dataset(loader())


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


def fit_clipped(model, optimizer, batches):
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


def head_replaced(strategy):
    model, _, batches = prepared(strategy)
    torch.manual_seed(1)
    heads = [nn.Linear(model[-1].in_features, width).double() for width in (3, 5)]
    for head in heads:
        model[-1] = head.to(strategy.device)
        optimizer = optim.AdamW(model.parameters())
        fit_clipped(model, optimizer, batches)
    return everything(model, optimizer)


def head_resized_in_place(strategy):
    model, optimizer, batches = prepared(strategy)
    fit(model, optimizer, batches)
    for parameter in model[-1].parameters():
        parameter.data, parameter.grad = torch.cat([parameter.data, parameter.data[:2] / 2]), None
    return fit(model, optim.AdamW(model.parameters()), batches)


def parameter_added(strategy):
    model, optimizer, batches = prepared(strategy)
    fit(model, optimizer, batches)
    model.append(nn.PReLU(3).to(strategy.device, torch.float64))
    optimizer.add_param_group({"params": model[-1].parameters()})
    fit_clipped(model, optimizer, batches)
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


def checkpointed(strategy, container):
    layers = network()
    shared = [layers[0], layers[1], layers[2], layers[3], layers[4], layers[2], layers[5]]
    return fit(*prepared(strategy, model=container(*shared)))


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
    scaler = torch.amp.GradScaler(strategy.device.type, init_scale=4.0)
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
    losses, options = [], map_tensors(lambda tensor: tensor.to(strategy.device), options)
    for x, y in batches:
        loss = F.cross_entropy(model(x), y, **options)
        strategy.weigh(options["weight"][y].sum() if "weight" in options else (y != 0).sum())
        step(optimizer, loss)
        losses.append(strategy.mean(loss))
    return losses, everything(model, optimizer)


def weighed_through_batch_norm(strategy):
    model, optimizer, batches = prepared(strategy)
    weight = torch.tensor([1.0, 5, 0.2], device=strategy.device).double()
    for x, y in batches:
        strategy.weigh(weight[y].sum())
        step(optimizer, F.cross_entropy(model(x), y, weight))
    return everything(model, optimizer)


LOOPS = {
    "scheduled": scheduled,
    "edited_by_hand": edited_by_hand,
    "reloaded": reloaded,
    "loaded_by_the_chief_alone": loaded_by_the_chief_alone,
    "thawed": thawed,
    "momentum_turned_on": momentum_turned_on,
    "with_a_later_step_hook": with_a_later_step_hook,
    "optimizer_made_later": optimizer_made_later,
    "parameter_added": parameter_added,
    "head_replaced": head_replaced,
    "head_resized_in_place": head_resized_in_place,
    "gradients_set_by_hand": gradients_set_by_hand,
    "accumulated": partial(accumulated, postpone=()),
    "accumulated_in_no_sync": partial(accumulated, postpone=(0, 1)),
    "last_backward_in_no_sync": partial(accumulated, postpone=(1, 2)),
    "discarded_after_no_sync": discarded_after_no_sync,
    "closure": partial(closure, make=optim.AdamW),
    "lbfgs": partial(closure, make=partial(optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")),
    "reentrant_checkpoints": partial(checkpointed, container=Reentrant),
    "checkpoints": partial(checkpointed, container=Checkpointed),
    "all_inside_a_reentrant_checkpoint": all_inside_a_reentrant_checkpoint,
    "checkpointed_and_accumulated": checkpointed_and_accumulated,
    "after_another_model": after_another_model,
    "previous_gradient_kept": previous_gradient_kept,
    "forwards_before_backwards": forwards_before_backwards,
    "summed": summed,
    "aliased_gradients": aliased_gradients,
    "convolutional": convolutional,
    "complex_valued": complex_valued,
    "adversarial": adversarial,
    "class_weights": partial(weighed, weight=torch.tensor([1.0, 5, 0.2]).double()),
    "ignore_index": partial(weighed, ignore_index=0),
    "weighed_through_batch_norm": weighed_through_batch_norm,
}
