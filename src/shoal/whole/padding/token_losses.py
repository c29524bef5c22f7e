"""A linear layer and a loss for each token, a chunk of tokens at a time.

A token's loss depends on its own logits alone. So their gradient is known in the forward, but for
one factor, and can take their place at once. The backward is then only the two products.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Logits in a chunk. On a CPU, larger blocks of memory would be mapped afresh for each use.
_CHUNK_ON_CPU, _CHUNK_ON_GPU = 1 << 22, 1 << 27
_LEAST_TOKENS = 256  # With fewer, a product spends its time on reading the weight.
MOST_KEPT = 1 << 28  # Gradients of logits, until the backward. Any more are computed again there.

Loss = Callable[[Tensor, Tensor], Tensor]  # For each token, from its logits and its label.


def plain_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, reduction="none")


def token_losses(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, loss: Loss
) -> Tensor:
    """`loss(F.linear(hidden, weight, bias), labels)`."""
    return _TokenLosses.apply(hidden, weight, bias, labels, loss, torch.is_grad_enabled())  # type: ignore[no-any-return]


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, ctx.loss, has_graph = inputs
        hidden, weight, bias, labels = tensors
        ctx.save_for_backward(*tensors)
        chunk_logits = _CHUNK_ON_CPU if weight.is_cpu else _CHUNK_ON_GPU
        most = max(chunk_logits // len(weight), _LEAST_TOKENS)
        ctx.chunks, ctx.kept = max(-(-len(hidden) // most), 1), {}
        losses, room = [], MOST_KEPT * (has_graph and any(ctx.needs_input_grad))
        for index, (rows, wanted) in enumerate(_in_chunks(ctx.chunks, hidden, labels)):
            logits = F.linear(rows, weight, bias)
            if (room := room - logits.numel()) > 0:
                found, ctx.kept[index] = _with_slopes(ctx.loss, logits, wanted)
            else:
                found = ctx.loss(logits, wanted)
            losses.append(found)
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        hidden, weight, bias, labels = ctx.saved_tensors
        needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        of_hidden, of_weight, of_bias = [], None, None
        wide = torch.promote_types(weight.dtype, torch.float32)  # For the sums over chunks.
        chunks = _in_chunks(ctx.chunks, hidden, labels, grad[:, None].to(hidden.dtype))
        for index, (rows, wanted, factors) in enumerate(chunks):
            slopes = ctx.kept.pop(index, None)
            if slopes is None or torch.is_grad_enabled():  # A second derivative needs their graph.
                slopes = _with_slopes(ctx.loss, F.linear(rows, weight, bias), wanted)[1]
            if needs_hidden:
                of_hidden.append(slopes @ weight * factors)
            if needs_weight:
                of_weight = _add_product(of_weight, slopes.T, rows * factors, wide)
            if needs_bias:
                of_bias = _add_product(of_bias, factors.T, slopes, wide)
        of_bias = of_bias[0] if of_bias is not None else None
        return torch.cat(of_hidden) if of_hidden else None, of_weight, of_bias, None, None, None


def _in_chunks(count: int, *tensors: Tensor) -> Any:
    return zip(*(tensor.tensor_split(count) for tensor in tensors), strict=True)


def _with_slopes(loss: Loss, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its gradient with respect to that token's logits."""
    has_graph = logits.requires_grad
    if loss is plain_loss and not has_graph:  # In half the passes over memory that autograd takes.
        slopes = logits.log_softmax(1)
        losses = F.nll_loss(slopes, labels, reduction="none")
        return losses, slopes.exp_().scatter_add_(
            1, labels[:, None], -slopes.new_ones(len(labels), 1)
        )
    with torch.enable_grad():
        losses = loss(logits.requires_grad_(), labels)
        (slopes,) = torch.autograd.grad(losses.sum(), logits, create_graph=has_graph)
    return losses.detach(), slopes


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    if total is None:
        return (left @ right).to(dtype)
    return total.addmm_(left, right) if left.dtype == dtype else total.add_(left @ right)
