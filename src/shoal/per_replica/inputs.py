"""Watching a model's inputs: to learn which batch it runs on, and get it past an empty one."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal import compat
from shoal.base.nests import map_tensors, tensors_in
from shoal.data.shares import Shares, tags_of
from shoal.per_replica import mistakes
from shoal.per_replica.empty_shares import guard, with_a_row, without_the_row
from shoal.per_replica.loop import PerReplicaLoop
from shoal.per_replica.loss_weights import LossWeights
from shoal.step.comparing import is_due
from shoal.step.model_watch import ModelWatch
from shoal.step.prepared import PreparedModel


def watch_inputs(model: nn.Module, record: PreparedModel, loop: PerReplicaLoop) -> None:
    if type(model).forward is nn.Module.forward:  # A container: its children are what gets called.
        for child in model.children():
            watch_inputs(child, record, loop)
        return
    guarded = [each for each in model.modules() if each is model or hasattr(each, "generate")]
    loop.watch(record, [partial(guard, weakref.ref(module), loop) for module in guarded])
    watcher = _Watcher(model, record, loop)
    record.own(compat.hooks.hook_forward(model, watcher.before, watcher.after))


class _Watcher:
    """Many models fail on no rows, so an empty share runs on a stand-in row, later cut off.

    The hooks can be traced by `torch.compile`, where they forgo recognising the batch.
    """

    def __init__(self, module: nn.Module, record: PreparedModel, loop: PerReplicaLoop) -> None:
        self._watch = ModelWatch(module)
        self._record = record
        self._loop = loop
        self._weights = loop.weights
        self._batches: list[Shares] = []
        self._time_hooks: list[compat.hooks.Handle] | None = None  # For the first batch only.
        self._empty_shape: tuple[int, ...] | None = None
        self._calls = 0

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        weights = self._weights
        tensors = tensors_in(args) + tensors_in(kwargs) if kwargs else tensors_in(args)
        no_rows = weights.has_no_rows
        if not torch.compiler.is_compiling():
            self._observe(module, tensors)
            if self._batches:
                no_rows = any(not shares.parts[weights.rank] for shares in self._batches)

        # One empty tensor among others, such as a graph's edges, need not mean an empty share.
        empty = [tensor for tensor in tensors if tensor.numel() == 0]
        stand_in = bool(empty) and (no_rows or weights.has_declined or len(empty) == len(tensors))
        weights.is_sitting_out = stand_in or weights.has_declined
        self._empty_shape = tuple(empty[0].shape) if stand_in else None
        return map_tensors(with_a_row, (args, kwargs)) if stand_in else None

    def _observe(self, module: nn.Module, tensors: list[Tensor]) -> None:
        loop, weights, audit, record = self._loop, self._weights, self._loop.audit, self._record
        loop.use(record)
        self._batches = batches = tags_of(tensors)
        if not compat.tracing.is_under_torch_func() and self._watch.has_changed():
            for follow in record.on_change:
                follow()
            self._watch.look(module)
        if (module.training or batches) and torch.is_grad_enabled():  # All are here, then.
            loop.step.tracker.share_new_parameters()
        weights.on_forward(batches)
        weights.input_rows = tensors[0].shape[0] if tensors and tensors[0].ndim else 0
        if loop.group.size == 1:
            return

        self._calls += 1
        if is_due(self._calls):
            mistakes.refuse_stock_trainer()
        audit.streams = None  # Its dropout is no noise in a gradient.
        if audit.is_collecting and not compat.tracing.is_being_transformed():
            audit.on_forward(record.gradients, tensors)
        if batches and self._time_hooks is None:
            rows = batches[0].parts[weights.rank]
            self._time_hooks = mistakes.watch_time_first_layers(module, tensors[0], rows)
            record.own(self._time_hooks)
        if not (audit.suspects and module.training and torch.is_grad_enabled()):
            return
        if (
            weights.progress.in_pass
            and (table := record.gradients)
            and table.number in audit.suspects
        ):
            audit.suspects.remove(table.number)
            if not loop.is_concurrent:  # Other threads' draws would be taken for its own.
                mistakes.watch_single_draws(module, weights.input_rows)

    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        weights = self._weights
        while self._time_hooks:
            self._time_hooks.pop().remove()
        if self._empty_shape is not None:
            output = map_tensors(partial(without_the_row, input_shape=self._empty_shape), output)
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
