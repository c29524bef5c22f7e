"""Watching a model's inputs: to learn which batch it runs on, and get it past an empty one."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shoal.base import compat
from shoal.base.nests import map_tensors, tensors_in
from shoal.data.ledger import Ledger
from shoal.data.shares import Shares, tags_of


def watch_inputs(model: nn.Module, ledger: Ledger) -> list[RemovableHandle]:
    if type(model).forward is nn.Module.forward:  # A container: its children are what gets called.
        return [handle for child in model.children() for handle in watch_inputs(child, ledger)]
    watcher = _Watcher(ledger)
    return compat.hook_forward(model, watcher.before, watcher.after)


class _Watcher:
    """Many models fail on no rows, so an empty share runs on a stand-in row, later cut off.

    The hooks can be traced by `torch.compile`, where they forgo recognising the batch.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._batches: list[Shares] = []
        self._empty_shape: tuple[int, ...] | None = None

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        ledger = self._ledger
        tensors = tensors_in(args) + tensors_in(kwargs) if kwargs else tensors_in(args)
        no_rows = ledger.has_no_rows
        if not torch.compiler.is_compiling():
            self._batches = tags_of(tensors)
            ledger.entered(self._batches)
            shape = tensors[0].shape if tensors else ()
            ledger.input_rows = shape[0] if shape else 0
            if self._batches:
                no_rows = any(not shares.parts[ledger.rank] for shares in self._batches)

        # One empty tensor among others, such as a graph's edges, need not mean an empty share.
        empty = [tensor for tensor in tensors if tensor.numel() == 0]
        stand_in = bool(empty) and (no_rows or ledger.has_declined or len(empty) == len(tensors))
        ledger.is_sitting_out = stand_in or ledger.has_declined
        self._empty_shape = tuple(empty[0].shape) if stand_in else None
        return map_tensors(_with_a_row, (args, kwargs)) if stand_in else None

    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self._empty_shape is not None:
            output = map_tensors(partial(_without_the_row, input_shape=self._empty_shape), output)
        if not torch.compiler.is_compiling() and self._batches:
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(partial(_reached, self._ledger, self._batches))
        return output


@compat.uncompiled
def _reached(ledger: Ledger, batches: list[Shares], gradients: object) -> None:
    ledger.reached(batches)


def _with_a_row(tensor: Tensor) -> Tensor:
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


def _without_the_row(tensor: Tensor, input_shape: tuple[int, ...]) -> Tensor:
    for axis in (input_shape.index(0), 0):
        if tensor.ndim > axis and tensor.shape[axis] == 1:
            return tensor.narrow(axis, 0, 0)
    if tensor.ndim == 2 and (0, len(tensor)) == input_shape:  # Rows and tokens, flattened.
        return tensor[:0]
    return tensor
