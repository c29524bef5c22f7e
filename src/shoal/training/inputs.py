"""Watching a model's inputs: to learn which batch it runs on, and get it past an empty one."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal.base import compat
from shoal.base.nests import map_tensors, tensors_in
from shoal.data.shares import Shares, tags_of
from shoal.training.loss_weights import LossWeights
from shoal.training.model_watch import ModelWatch
from shoal.training.prepared import PreparedModel
from shoal.training.replica import Replica


def watch_inputs(model: nn.Module, record: PreparedModel, replica: Replica) -> list[compat.Handle]:
    if type(model).forward is nn.Module.forward:  # A container: its children are what gets called.
        return [h for child in model.children() for h in watch_inputs(child, record, replica)]
    watcher = _Watcher(model, record, replica)
    return [*compat.hook_forward(model, watcher.before, watcher.after)]


class _Watcher:
    """Many models fail on no rows, so an empty share runs on a stand-in row, later cut off.

    The hooks can be traced by `torch.compile`, where they forgo recognising the batch.
    """

    def __init__(self, module: nn.Module, record: PreparedModel, replica: Replica) -> None:
        self._watch = ModelWatch(module)
        self._record = record
        self._replica = replica
        self._weights = replica.loss_weights
        self._batches: list[Shares] = []
        self._empty_shape: tuple[int, ...] | None = None

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        weights = self._weights
        tensors = tensors_in(args) + tensors_in(kwargs) if kwargs else tensors_in(args)
        no_rows = weights.has_no_rows
        if not torch.compiler.is_compiling():
            self._replica.use(self._record)
            self._follow(module)
            self._batches = tags_of(tensors)
            weights.on_forward(self._batches)
            shape = tensors[0].shape if tensors else ()
            weights.input_rows = shape[0] if shape else 0
            if self._batches:
                no_rows = any(not shares.parts[weights.rank] for shares in self._batches)

        # One empty tensor among others, such as a graph's edges, need not mean an empty share.
        empty = [tensor for tensor in tensors if tensor.numel() == 0]
        stand_in = bool(empty) and (no_rows or weights.has_declined or len(empty) == len(tensors))
        weights.is_sitting_out = stand_in or weights.has_declined
        self._empty_shape = tuple(empty[0].shape) if stand_in else None
        return map_tensors(_with_a_row, (args, kwargs)) if stand_in else None

    def _follow(self, module: nn.Module) -> None:
        if self._watch.has_changed():
            for follow in self._record.on_change:
                follow()
            self._watch.look(module)
        if module.training and torch.is_grad_enabled():  # Then every replica is here.
            self._replica.step.tracker.share_new_parameters()

    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        weights = self._weights
        if self._empty_shape is not None:
            output = map_tensors(partial(_without_the_row, input_shape=self._empty_shape), output)
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            for tensor in tensors_in(output):
                if (node := tensor.grad_fn) is not None:
                    compat.keep_with(node, self._record.gradients)  # Even if the model is dropped.
                    if self._batches:
                        node.register_prehook(partial(_on_output_gradient, weights, self._batches))
        return output


@compat.uncompiled
def _on_output_gradient(weights: LossWeights, batches: list[Shares], gradients: object) -> None:
    weights.on_output_gradient(batches)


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
