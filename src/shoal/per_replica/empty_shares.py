"""Getting a model past a share with no rows, on which many fail.

Where its inputs are tensors, it runs on a *stand-in* row, which is then cut off its outputs.
"""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.base.nests import map_tensors, tensors_in
from shoal.groups.calls import named
from shoal.per_replica.loop import PerReplicaLoop

_FAILED = (
    "The model failed on an empty share ({}). The batch has fewer rows than there are replicas, "
    "and Shoal can make a stand-in row only for tensors. Pass `drop_last=True` to the loader; or "
    "call `strategy.weigh(len(share))`, and skip the forward and backward where that length is 0; "
    "or use `shoal.distribute(model)` in place of `prepare`."
)


def with_a_row(tensor: Tensor) -> Tensor:
    if tensor.numel() > 0:
        return tensor
    axis = tuple(tensor.shape).index(0)
    # Ones pass for token ids, masks and lengths. Joining keeps an upstream model in the graph.
    row = torch.ones(
        [*tensor.shape[:axis], 1, *tensor.shape[axis + 1 :]],
        dtype=tensor.dtype,
        device=tensor.device,
    )
    return torch.cat([tensor, row.to_sparse() if tensor.is_sparse else row], axis)


def without_the_row(tensor: Tensor, input_shape: tuple[int, ...]) -> Tensor:
    for axis in (input_shape.index(0), 0):
        if tensor.ndim > axis and tensor.shape[axis] == 1:
            return tensor.narrow(axis, 0, 0)
    if tensor.ndim == 2 and (0, len(tensor)) == input_shape:  # Rows and tokens, flattened.
        return tensor[:0]
    return tensor


def guard(reference: weakref.ref[nn.Module], loop: PerReplicaLoop) -> compat.hooks.Handle:
    """Do what no hook can: name the cause when `forward` fails, and give `generate` a stand-in.

    This ties the module into a reference cycle, so it waits until a share is empty.
    """
    if (module := reference()) is None:
        return compat.hooks.Undo(lambda: None)
    others = {}
    if callable(generate := getattr(module, "generate", None)):
        others["generate"] = partial(_generate, generate)
    forward = partial(_forward, compat.hooks.own_forward(module), loop)
    return compat.hooks.replace_forward(module, forward, **others)


def _forward(
    forward: Callable[..., Any], loop: PerReplicaLoop, /, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_compiling() or not loop.weights.has_no_rows:
        return forward(*args, **kwargs)
    try:
        return forward(*args, **kwargs)
    except ShoalError:
        raise
    except Exception as error:
        account = _FAILED.format(f"{type(error).__name__}: {error}")
        if not loop.is_asynchronous:
            with suppress(ShoalError):  # The others' next collective meets this, and quotes it.
                loop.group.all_gather_bytes(named(account))
        raise ShoalError(account) from error


def _generate(generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tensors = tensors_in((args, kwargs))
    if not tensors or tensors[0].shape[:1] != (0,):
        return generate(*args, **kwargs)
    args, kwargs = map_tensors(with_a_row, (args, kwargs))
    return map_tensors(lambda each: each[:0] if each.ndim else each, generate(*args, **kwargs))
