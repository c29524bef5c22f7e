"""Global BatchNorm in each of its versions, against one process's on the CPU; and what it costs."""

import gc
import math
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.data import DataLoader

import shoal
from shoal.step.batch_norm import cpu
from shoal.step.batch_norm.cuda import _merge
from tests.support import cuda, harness
from tests.support.models import Checkpointed, Plain, Reentrant, assert_same_as_one_process, step

REPLICAS = 3
GPUS = min(cuda.REAL_GPUS, REPLICAS) or REPLICAS  # Replicas share them if they must.
SUMMING = shoal.SynchronousSGD(reduction="sum")


class Scale(nn.Module):
    """A weight a channel. Unlike a linear layer, it keeps any shape and memory format."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([0.5, -1.0, 2.0]))

    def forward(self, x):
        return (x * self.weight.view(-1, *[1] * (x.ndim - 2)).to(x.dtype)).sin()


def network(kind=nn.BatchNorm1d, container=nn.Sequential, **options):
    first = nn.Sequential(kind(3, **options), nn.LeakyReLU(inplace=True))
    return container(Scale(), first, Scale(), kind(3, **options), Scale()).double()


def rows(count, *shape):
    generator = torch.Generator().manual_seed(count)
    return torch.randn(count, 3, *shape, dtype=torch.float64, generator=generator)


def device_of(strategy):
    return getattr(strategy, "device", "cpu")


def prepared(strategy, model, **options):
    model.to(device_of(strategy))
    return strategy.prepare(model, torch.optim.SGD(model.parameters(), 0.1), **options)


def state(model):
    return {name: value.cpu().double() for name, value in model.state_dict().items()}


def share(strategy, x, shares):
    own = x.split(shares)[strategy.replica_id] if strategy.num_replicas > 1 else x
    return own.to(device_of(strategy))


def mean_loss(model, x):
    return model(x).exp().mean()


def summed_loss(model, x):
    return model(x).exp().sum() / 20


def penalised_loss(model, x):
    output = model(x.requires_grad_())
    (slope,) = torch.autograd.grad(output.exp().sum(), x, create_graph=True)
    return output.mean() + slope.square().mean()


def by_loader(strategy, make=network, loss=mean_loss, shape=(), arrange=torch.clone, **options):
    """Shares of 3, 2 and 2 rows, and then of 2, 1 and 1."""
    model, optimizer = prepared(strategy, make(), **options)
    for x in strategy.distribute_dataset(DataLoader(rows(11, *shape), 7)):
        step(optimizer, loss(model, arrange(x.to(device_of(strategy)))))
    return state(model)


def by_hand(strategy, shares, loss=mean_loss, shape=(2,), dtype=torch.float64, layers=None):
    """`dtype` is the input's, and by default the layers'. The oracle has only float64."""
    if isinstance(strategy, Plain):
        dtype = layers = torch.float64
    model, optimizer = prepared(strategy, network().to(layers or dtype))
    x = share(strategy, rows(sum(shares), *shape), shares).to(dtype)
    for _ in range(2):
        strategy.weigh(len(x))
        step(optimizer, loss(model, x))
    return state(model)


def first_sits_out(strategy):
    model, optimizer = prepared(strategy, network())
    x = share(strategy, rows(5), (0, 3, 2))
    strategy.weigh(len(x))
    step(optimizer, mean_loss(model, x if len(x) else x.new_full((2, 3), math.nan)))
    return state(model)


def emptied_inside(strategy, shares):
    """The layer gets no rows although the model does, as the head of a detector may."""

    class Selecting(nn.Sequential):
        def forward(self, x):
            return super().forward(x[1:]).exp().sum() / 20

    model, optimizer = prepared(strategy, network(container=Selecting), algorithm=SUMMING)
    x = share(strategy, rows(sum(shares)), shares)
    step(optimizer, model(torch.cat([x.new_ones(1, 3), x])))
    return state(model)


def with_a_graph(strategy):
    """Unlike a penalty's, this backward weighs the replicas."""
    model, optimizer = prepared(strategy, network())
    x = share(strategy, rows(6), (3, 1, 2))
    strategy.weigh(len(x))
    with warnings.catch_warnings(action="ignore"):  # Of the reference cycle.
        mean_loss(model, x).backward(create_graph=True)
    optimizer.step()
    return state(model)


def forward_mode(strategy):
    model, _ = prepared(strategy, network())
    x = share(strategy, rows(6), (3, 1, 2))
    with forward_ad.dual_level():
        slope = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent
    return torch.as_tensor(strategy.reduce("sum", slope.detach().exp().sum())).cpu()


class ByFormula(nn.BatchNorm1d):
    """An oracle for the gradients of tangents, where torch's layer holds its statistics fixed."""

    def forward(self, x):
        return (x - x.mean(0)) / (
            x.var(0, correction=0) + self.eps
        ).sqrt() * self.weight + self.bias


def forward_mode_and_backward(strategy):
    """A Hessian-vector product, by forward mode over a backward; and the other way round."""
    kind = ByFormula if isinstance(strategy, Plain) else nn.BatchNorm1d
    model = network(kind, track_running_stats=False)
    model, optimizer = prepared(strategy, model, algorithm=SUMMING)
    x = share(strategy, rows(6), (3, 1, 2)).requires_grad_()
    with forward_ad.dual_level():
        output = model(forward_ad.make_dual(x, x.detach().cos()))
        (slope,) = torch.autograd.grad(output.exp().sum(), x, create_graph=True)
        product = forward_ad.unpack_dual(slope).tangent.detach().square().sum()
        loss = forward_ad.unpack_dual(output).tangent.square().sum() / 20
    step(optimizer, loss)
    return state(model) | {"product": torch.as_tensor(strategy.reduce("sum", product)).cpu()}


class Doubling(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x) * 2


def distributed(strategy, model):
    model.to(device_of(strategy))
    model = model if isinstance(strategy, Plain) else strategy.distribute(model)
    return model, torch.optim.SGD(model.parameters(), 0.1)


def whole_batch(strategy, count=7, make=network, loss=mean_loss):
    model, optimizer = distributed(strategy, make())
    for _ in range(2):
        step(optimizer, loss(model, rows(count, 2).to(device_of(strategy))))
    return state(model)


def without_bias():
    model = network()
    model[3].bias = None
    return model


def without_weight():
    model = network()
    model[3].weight = None
    return model


def images(kind, shape, memory_format):
    arrange = partial(torch.clone, memory_format=memory_format)
    return partial(by_loader, make=partial(network, kind), shape=shape, arrange=arrange)


def in_16_bits(dtype, layers):
    return partial(by_hand, shares=(0, 5, 3), shape=(4,), dtype=dtype, layers=layers)


CASES = {
    "whole batch": whole_batch,
    "whole batch of two rows": partial(whole_batch, count=2),
    "whole batch, penalty": partial(whole_batch, loss=penalised_loss),
    "whole batch, checkpointed": partial(
        whole_batch, make=partial(network, container=Checkpointed)
    ),
    "first is empty": partial(by_hand, shares=(0, 3, 2)),
    "one has it all": partial(by_hand, shares=(0, 4, 0)),
    "one value each": partial(by_hand, shares=(1, 1, 1), shape=()),
    "weigh(0)": first_sits_out,
    "emptied inside": partial(emptied_inside, shares=(0, 4, 1)),
    "all emptied inside": partial(emptied_inside, shares=(0, 0, 0)),
    "penalty with an empty share": partial(by_hand, shares=(0, 3, 2), loss=penalised_loss),
    "create_graph": with_a_graph,
    "forward mode": forward_mode,
    "forward mode and backward": forward_mode_and_backward,
    "subclass": partial(by_loader, make=partial(network, Doubling)),
    "whole batch, subclass": partial(whole_batch, make=partial(network, Doubling)),
    "16 bits, as under autocast": in_16_bits(torch.bfloat16, layers=torch.float32),
    "16 bits, the layers too": in_16_bits(torch.float16, layers=torch.float16),
    "uneven shares": by_loader,
    "channels first": images(nn.BatchNorm2d, (2, 4), torch.contiguous_format),
    "channels last": images(nn.BatchNorm2d, (2, 4), torch.channels_last),
    "volumes": images(nn.BatchNorm3d, (2, 2, 2), torch.channels_last_3d),
    "strided": partial(by_loader, shape=(4,), arrange=lambda x: x[..., ::2]),
    "no affine": partial(by_loader, make=partial(network, affine=False)),
    "no bias": partial(by_loader, make=without_bias),
    "no weight": partial(by_loader, make=without_weight),
    "no running statistics": partial(by_loader, make=partial(network, track_running_stats=False)),
    "cumulative": partial(by_loader, make=partial(network, momentum=None)),
    "first in the model": partial(by_loader, make=lambda: network()[1:]),
    "summed": partial(by_loader, loss=summed_loss, algorithm=SUMMING),
    "checkpointed": partial(by_loader, make=partial(network, container=Checkpointed)),
    "reentrant": partial(by_loader, make=partial(network, container=Reentrant)),
    "penalty": partial(by_loader, loss=penalised_loss),
    "penalty, no affine": partial(
        by_loader, make=partial(network, affine=False), loss=penalised_loss
    ),
}


def every_case(strategy):
    return {name: case(strategy) for name, case in CASES.items()}


# Forward mode loads its rules that way.
scripting_is_ignored = pytest.mark.filterwarnings("ignore:`torch.jit.script`")


@pytest.mark.slow
@scripting_is_ignored
def test_training_on_gpus_is_one_process_s():
    assert_every_case_is_one_process_s(cuda.run(REPLICAS, every_case, gpus=GPUS))


@pytest.mark.slow
@scripting_is_ignored
def test_training_on_cpus_is_one_process_s_even_if_a_replica_has_no_kernel():
    def job(strategy):
        cpu.HAS_KERNEL = strategy.replica_id != 1
        return every_case(strategy)

    assert_every_case_is_one_process_s(harness.run(REPLICAS, job))


def assert_every_case_is_one_process_s(results):
    assert (by_loader(Plain())["0.weight"] - Scale().weight).abs().max() > 0.05
    for name, case in CASES.items():
        tolerance = 0.02 if name.startswith("16 bits") else 1e-9
        assert_same_as_one_process(
            [{name: each[name]} for each in results], {name: case(Plain())}, tolerance
        )


def steady_costs(strategy):
    """For each kind of loop and size of batch: BatchNorm's collectives, and its waits for a GPU."""
    group, costs = strategy._replica.group, []
    names = ["try_all_reduce_many", "all_gather_into"]
    for prepare, count in [(distributed, 4), (prepared, 4), (prepared, 2)]:
        model, optimizer = prepare(strategy, network())
        x = rows(count).to(strategy.device)
        x = x if prepare is distributed else x.chunk(2)[strategy.replica_id]
        for _ in range(2):
            step(optimizer, mean_loss(model, x))
        spies = {name: mock.Mock(wraps=getattr(group, name)) for name in names}
        with mock.patch.multiple(group, **spies), cuda.counted() as counts:
            step(optimizer, mean_loss(model, x))
        calls = [call.args[0].text for spy in spies.values() for call in spy.call_args_list]
        waits = [each for each in counts.syncs if "step/batch_norm" in each]
        costs.append((sum("BatchNorm" in call for call in calls), waits))
    return costs


def test_on_cpus_a_layer_has_one_exchange_each_way():
    assert harness.run(2, steady_costs) == [[(4, [])] * 3] * 2


@pytest.mark.slow
@cuda.only_simulated
def test_on_gpus_a_layer_has_one_collective_each_way_and_never_waits():
    assert cuda.run(2, steady_costs) == [[(4, [])] * 3] * 2


def one_value_is_told(strategy):
    layer = strategy.prepare(nn.BatchNorm1d(3).double().to(strategy.device))
    lone = share(strategy, rows(1), (0, 1))
    layer(lone)
    assert (layer.running_mean.tolist(), layer.running_var.tolist()) == ([0] * 3, [1] * 3)
    with pytest.raises(ValueError, match=r"more than 1 value per channel.*drop_last"):
        layer(share(strategy, rows(4), (2, 2)))
    layer(lone)
    with pytest.warns(shoal.ShoalWarning, match="more than 1 value per channel"):  # noqa: PT031
        del layer
        gc.collect()


def large_counts_are_kept(strategy):
    layer = strategy.prepare(nn.BatchNorm1d(1, momentum=1).half().to(strategy.device))
    layer(torch.full((70_000, 1), strategy.replica_id, dtype=torch.half, device=strategy.device))
    assert (layer.running_mean.item(), layer.running_var.item()) == (0.5, 0.25)

    table = torch.tensor([[mean, 1, 2.0**30] for mean in (0, 0, 3, 5)], device=strategy.device)
    assert _merge(table, None, None, 0.1, 0)[0].item() == pytest.approx(2)


def autocast_keeps_dtype_and_format(strategy):
    layer = strategy.prepare(nn.BatchNorm2d(3).to(strategy.device))
    x = share(strategy, rows(5, 2, 2), (3, 2)).half().to(memory_format=torch.channels_last)
    with torch.autocast("cuda"):
        output = layer(x.requires_grad_())
    (grad,) = torch.autograd.grad(output, x, torch.ones(x.shape, dtype=x.dtype, device=x.device))
    for each in (output, grad):
        assert (each.dtype, each.stride()) == (x.dtype, x.stride())


@pytest.mark.slow
def test_on_gpus_extreme_counts_and_half_precision_are_handled():
    def job(strategy):
        one_value_is_told(strategy)
        large_counts_are_kept(strategy)
        autocast_keeps_dtype_and_format(strategy)

    cuda.run(2, job, gpus=min(GPUS, 2))


@pytest.mark.slow
def test_threads_agree_on_a_version_whatever_their_devices():
    def train(strategy):
        model, optimizer = prepared(strategy, network())
        for x in strategy.distribute_dataset(DataLoader(rows(11), 7)):
            strategy.run(lambda x: step(optimizer, mean_loss(model, x)), (x,))
        return state(model)

    def job():
        layouts = [["cuda:0", "cpu"], *[["cuda:0", "cuda:1"]] * (GPUS > 1)]
        return [train(shoal.MirroredStrategy(devices)) for devices in layouts]

    for result in harness.unless_failed(cuda.outcomes(1, job, gpus=min(GPUS, 2)))[0]:
        assert_same_as_one_process([result], train(Plain()))
