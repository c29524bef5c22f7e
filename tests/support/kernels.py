"""Stand-ins for fused kernels, such as flash-attn's and Liger's, which torch cannot see into."""

import ctypes

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def at(address, shape):
    """The memory that a kernel is pointed to."""
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_double)), shape)


def launch(kernel, *tensors):
    """As Triton does: by address, and unseen."""
    kernel(*[at(tensor.data_ptr(), tuple(tensor.shape)) for tensor in tensors])


def norm_forward(x, weight, out):
    out[:] = weight * x / np.sqrt((x * x).mean(-1, keepdims=True))


def norm_backward(x, weight, grad, grad_x, grad_weight):
    scale = 1 / np.sqrt((x * x).mean(-1, keepdims=True))
    unit, scaled = x * scale, grad * weight
    grad_x[:] = scale * (scaled - unit * (scaled * unit).mean(-1, keepdims=True))
    grad_weight[:] = (grad * unit).sum(0)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, forward, backward):
        ctx.kernel, out = backward, torch.empty_like(x)
        ctx.save_for_backward(x, weight)
        launch(forward, x, weight, out)
        return out

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        grads = torch.empty_like(x), torch.empty_like(weight)
        launch(ctx.kernel, x, weight, grad.contiguous(), *grads)
        return *grads, None, None


class FusedNorm(nn.Module):
    def __init__(self, width, forward=norm_forward, backward=norm_backward):
        super().__init__()
        self.weight, self.kernels = nn.Parameter(torch.ones(width)), (forward, backward)

    def forward(self, x):
        return _Norm.apply(x.reshape(-1, x.shape[-1]), self.weight, *self.kernels).view(x.shape)


ROWS_SEEN = []  # By each call of the attention kernels.


@torch.library.custom_op("shoal_tests::attend", mutates_args=())
def attend(x: torch.Tensor, dropout_p: float) -> torch.Tensor:
    ROWS_SEEN.append(len(x))
    return F.scaled_dot_product_attention(x, x, x, None, dropout_p, is_causal=True).contiguous()


@torch.library.custom_op("shoal_tests::attend_backward", mutates_args=())
def attend_backward(x: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    ROWS_SEEN.append(len(x))
    future = torch.ones(x.shape[1], x.shape[1]).triu(1).bool()
    scale = x.shape[-1] ** -0.5
    weights = (x @ x.mT * scale).masked_fill(future, -torch.inf).softmax(-1)
    slopes = grad @ x.mT
    slopes = weights * (slopes - (slopes * weights).sum(-1, keepdim=True)) * scale
    return weights.mT @ grad + (slopes + slopes.mT) @ x


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, rate):
        ctx.save_for_backward(x)
        return attend(x, rate)

    @staticmethod
    def backward(ctx, grad):
        return attend_backward(*ctx.saved_tensors, grad), None


class FusedBlock(nn.Module):
    def __init__(self, width=6, rate=0.0, **kernels):
        super().__init__()
        self.norm, self.rate = FusedNorm(width, **kernels), rate
        self.before, self.after = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.after(Attend.apply(self.before(self.norm(x)), self.rate))
