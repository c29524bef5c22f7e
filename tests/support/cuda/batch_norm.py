"""Stand-ins for the five kernels behind `SyncBatchNorm`, which torch has only for CUDA.

They follow ATen's `native/cuda/Normalization.cu` and `Normalization.cuh`: they refuse the dtypes
and empty tensors that those refuse, and give NaN where those do. None waits for the device.
"""

import torch

_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_libraries = []


def register():
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for kernel in (stats, gather_stats_with_counts, elemt, backward_reduce, backward_elemt):
        library.impl(f"batch_norm_{kernel.__name__}", kernel, "CUDA")


def stats(input, eps):
    _require_values(input)
    var, mean = torch.var_mean(input.to(_wide(input.dtype)), _axes(input), correction=0)
    return mean, torch.where(var + eps == 0, 0, (var + eps).rsqrt())


def gather_stats_with_counts(
    input, means, invstds, running_mean, running_var, momentum, eps, counts
):
    dtype = (input if running_mean is None else running_mean).dtype
    _require(input, _wide(dtype), means=means, invstds=invstds)
    _require(input, dtype, running_mean=running_mean, running_var=running_var, counts=counts)
    assert means.ndim == invstds.ndim == counts.ndim + 1 == 2

    # One replica at a time. The count so far is an integer, of 32 bits unless the input is huge.
    most = 2**31 - 1 if input.numel() < 2**31 - 1 else 2**62
    mean, squares, n = torch.zeros_like(means[0]), torch.zeros_like(means[0]), means.new_zeros(())
    for row, invstd, count in zip(means, invstds, counts.to(means.dtype), strict=True):
        factor = 1 / (n + count)
        squares = squares + (invstd**-2 - eps) * count + (mean - row) ** 2 * n * count * factor
        mean = n * factor * mean + count * factor * row
        n = (n + count).trunc().clamp(max=most)
    for running, new in ((running_mean, mean), (running_var, squares / (n - 1))):
        if running is not None:  # Autograd is not told of the change.
            running.data.copy_((1 - momentum) * running + momentum * new)
    return mean, (squares / n + eps).rsqrt()


def elemt(input, weight, bias, mean, invstd, eps):
    _require_values(input)
    _require(input, _parameter_dtype(input, weight, bias), weight=weight, bias=bias)
    _require(input, _wide(input.dtype), mean=mean, invstd=invstd)
    output = (input - _spread(mean, input)) * _spread(invstd, input) * _spread(weight, input)
    return torch.empty_like(input).copy_(output + _spread(bias, input, 0))


def backward_reduce(grad, input, mean, invstd, weight, input_g, weight_g, bias_g):
    _require_values(input)
    _require(input, input.dtype, grad=grad)
    _require(input, _wide(input.dtype), mean=mean, invstd=invstd)
    _require(input, _parameter_dtype(input, weight), weight=weight)
    if weight is None and (weight_g or bias_g):
        raise RuntimeError("The gradients of the weight and the bias are made like the weight.")
    sum_dy = grad.to(mean.dtype).sum(_axes(input))
    sum_dy_xmu = (grad * (input - _spread(mean, input))).sum(_axes(input))
    return (
        *((sum_dy, sum_dy_xmu) if input_g else (None, None)),
        (sum_dy_xmu * invstd).to(weight.dtype) if weight_g else None,
        sum_dy.to(weight.dtype, copy=True) if bias_g else None,
    )


def backward_elemt(grad, input, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
    _require_values(input)
    _require(input, input.dtype, grad=grad)
    # Unlike the others, it takes no 16-bit weight, unless both tensors are channels-last.
    vectors = {"mean": mean, "invstd": invstd, "sum_dy": sum_dy, "sum_dy_xmu": sum_dy_xmu}
    _require(input, _wide(input.dtype), weight=weight, **vectors)
    _require(input, torch.int32, counts=counts)
    assert all(each.is_contiguous() for each in (counts, *vectors.values())), "read by pointer"
    n = counts.sum()
    along = (input - _spread(mean, input)) * _spread(invstd**2 * sum_dy_xmu / n, input)
    result = (grad - _spread(sum_dy / n, input) - along) * _spread(invstd, input)
    last = _LAST.get(input.ndim)
    is_last = last and all(each.is_contiguous(memory_format=last) for each in (grad, input))
    output = torch.empty_like(input, memory_format=last if is_last else torch.contiguous_format)
    return output.copy_(result * _spread(weight, input))


def _wide(dtype):
    return torch.promote_types(dtype, torch.float32)


def _parameter_dtype(input, *parameters):
    """The first parameter decides: all have the input's dtype, or all have the statistics'."""
    first = next((each for each in parameters if each is not None), input)
    return input.dtype if first.dtype == input.dtype else _wide(input.dtype)


def _require(input, dtype, **tensors):
    for name, tensor in tensors.items():
        if tensor is not None and (tensor.dtype, tensor.device) != (dtype, input.device):
            raise RuntimeError(
                f"Expected {name} to be {dtype} on {input.device}, but got {tensor.dtype} on "
                f"{tensor.device}"
            )


def _require_values(input):
    if not input.numel():
        raise RuntimeError("cannot reshape tensor of 0 elements")


def _axes(input):
    return (0, *range(2, input.ndim))


def _spread(values, input, default=1):
    return default if values is None else values.view(-1, *[1] * (input.ndim - 2))
