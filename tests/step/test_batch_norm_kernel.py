"""BatchNorm's kernel for CPUs, against torch's layer in float64: accuracy, layouts and memory."""

import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from shoal.groups.threads import ThreadGroup
from shoal.step.batch_norm import cpu
from shoal.step.batch_norm.layer import GlobalStatistics, diverted
from tests.support import harness

KINDS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-11, torch.bfloat16: 2e-2, torch.float16: 2e-3}
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "strided": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}


def layer_for(x, **options):
    layer = KINDS[x.ndim](x.shape[1], **options)
    for parameter in layer.parameters():
        parameter.data = torch.linspace(-1, 2, x.shape[1])
    return layer


def on_one_replica(layer):
    group = mock.Mock(ThreadGroup, rank=0, size=1)
    return diverted(layer, GlobalStatistics("it", mock.Mock(group=group)).normalise)


def results(forward, layer, x, grad):
    output = forward(x := x.detach().requires_grad_())
    grads = torch.autograd.grad(output, [x, *layer.parameters()], grad)
    return [output.detach(), *grads, layer.running_mean, layer.running_var]


def assert_close_by_scale(found, expected, tolerance):
    for one, other in zip(found, expected, strict=True):
        allowed = tolerance * max(other.abs().max().item(), 1)
        torch.testing.assert_close(one.double(), other, rtol=0, atol=allowed)


def test_the_kernel_is_built():
    assert cpu.HAS_KERNEL, "Run `python setup.py build_ext --inplace`."


shapes = st.builds(
    lambda rows, channels, plane: (rows, channels, *plane),
    st.integers(4, 9),
    st.sampled_from([1, 3, 17, 130]),
    st.sampled_from([(), (1,), (5,), (63,), (1, 1), (2, 2), (7, 7), (8, 8), (9, 11), (2, 3, 4)]),
)


@pytest.mark.slow
@settings(max_examples=120, deadline=None, derandomize=True)
@given(shapes, st.sampled_from([*TOLERANCES]), st.sampled_from([*LAYOUTS]), st.booleans())
@example((131, 1030), torch.float32, "contiguous", False)  # Threads divide these by channels,
@example((5, 7, 60, 60), torch.float32, "contiguous", False)
@example((5, 7, 60, 60), torch.float32, "channels last", False)  # and these by rows.
@example((6, 7, 60, 60), torch.bfloat16, "contiguous", True)
def test_any_shape_dtype_and_layout_gives_what_torch_does(shape, dtype, layout, layer_too):
    generator = torch.Generator().manual_seed(0)
    x, grad = (torch.randn(2, *shape, generator=generator) * 2 + 1).to(dtype)
    x, threads = LAYOUTS[layout](x), torch.get_num_threads()
    layer = layer_for(x).to(dtype if layer_too or dtype is torch.float64 else torch.float32)
    stock, oracle = copy.deepcopy(layer), copy.deepcopy(layer).double()
    torch.set_num_threads(3 if x.numel() > 100_000 else 1)
    try:
        with mock.patch("shoal.step.batch_norm.plain.by_channel", side_effect=AssertionError):
            found = results(on_one_replica(layer), layer, x, grad)
    finally:
        torch.set_num_threads(threads)
    expected = results(oracle, oracle, x.double().contiguous(), grad.double())
    assert_close_by_scale(found, expected, TOLERANCES[dtype])
    assert (found[0].dtype, found[0].is_contiguous()) == (dtype, stock(x).is_contiguous())


@pytest.mark.slow
def test_float32_stays_accurate_when_the_mean_dwarfs_the_spread():
    def data(shape):
        x, grad = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
        return x + 1e4, grad

    def job(strategy):
        found = []
        for cpu.HAS_KERNEL in (True, False):
            for x, grad in map(data, shapes):
                layer = strategy.prepare(layer_for(x, momentum=1, affine=False))
                own = [each.tensor_split([3])[strategy.replica_id] for each in (x, grad)]
                found.append(results(layer, layer, *own))
        return found

    shapes = [(4096, 5), (8, 3, 40, 40)]
    for shape, *found in zip(shapes * 2, *harness.run(2, job), strict=True):
        x, grad = data(shape)
        oracle = layer_for(x, momentum=1, affine=False).double()
        expected = results(oracle, oracle, x.double(), grad.double())
        joined = [torch.cat([each[i] for each in found]) for i in (0, 1)]
        assert_close_by_scale([*joined, *found[0][2:]], expected, 5e-4)


@pytest.mark.parametrize("has_kernel", [True, False])
def test_no_more_is_kept_for_backward_than_torch_keeps(has_kernel, monkeypatch):
    def kept_bytes(forward, x):
        kept = {}

        def pack(tensor):
            kept[tensor.data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            forward(x)
        assert x.data_ptr() in kept
        return sum(kept.values())

    monkeypatch.setattr(cpu, "HAS_KERNEL", has_kernel)
    for dtype in (torch.float32, torch.bfloat16):
        for arrange in LAYOUTS.values():
            x = arrange(torch.randn(4, 3, 5, 5, dtype=dtype)).requires_grad_()
            layer = layer_for(x, track_running_stats=False)
            assert kept_bytes(on_one_replica(layer), x) <= kept_bytes(layer, x)


def test_second_derivatives_agree_with_finite_differences():
    x = torch.randn(4, 2, 3, dtype=torch.float64, requires_grad=True)
    layer = layer_for(x).double()
    forward = on_one_replica(layer)
    assert torch.autograd.gradgradcheck(lambda x, *_: forward(x), (x, *layer.parameters()))


@pytest.mark.parametrize(
    "context",
    [
        nullcontext,
        lambda: FlopCounterMode(display=False),
        lambda: torch.autograd.graph.saved_tensors_hooks(torch.Tensor.double, lambda x: x),
        lambda: torch.autograd.graph.saved_tensors_hooks(LAYOUTS["strided"], lambda x: x),
    ],
    ids=["broadcast gradient", "dispatch mode", "saved in another dtype", "saved with gaps"],
)
def test_unusual_tensors_and_modes_change_no_result(context):
    x, grad = torch.randn(6, 3, 4), torch.randn(6, 3, 1).expand(6, 3, 4)
    layer, oracle = layer_for(x), layer_for(x).double()
    with context():
        found = results(on_one_replica(layer), layer, x, grad)
    assert_close_by_scale(found, results(oracle, oracle, x.double(), grad.double()), 1e-5)


@pytest.mark.parametrize("options", [{}, {"affine": False}, {"track_running_stats": False}])
@pytest.mark.parametrize("features", [1, 3, 8])
def test_the_wrong_number_of_channels_raises(features, options):
    with pytest.raises(RuntimeError, match=f"5 channels.* {features} "):
        on_one_replica(nn.BatchNorm1d(features, **options))(torch.randn(4, 5))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.complex64])
def test_input_that_is_not_floating_point_raises(dtype):
    with pytest.raises(NotImplementedError, match=f"was given {dtype}"):
        on_one_replica(nn.BatchNorm1d(3))(torch.ones(4, 3, dtype=dtype))
