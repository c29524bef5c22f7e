"""Watching a model's inputs: to learn which batch it runs on, and get it past an empty one."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import nn

from shoal import compat
from shoal.base.nests import map_tensors, tensors_in
from shoal.data.shares import Shares, tags_of
from shoal.per_replica import single_draws, stock_trainer
from shoal.per_replica.empty_shares import guard, with_a_row, without_the_row
from shoal.per_replica.loss_weights import LossWeights
from shoal.per_replica.time_axis import watch_time_first_layers
from shoal.step import comparing
from shoal.step.model_watch import ModelWatch
from shoal.step.prepared import PreparedModel
from shoal.step.replica import Replica


def watch_inputs(
    model: nn.Module, record: PreparedModel, replica: Replica
) -> list[compat.hooks.Handle]:
    if type(model).forward is nn.Module.forward:  # A container: its children are what gets called.
        return [h for child in model.children() for h in watch_inputs(child, record, replica)]
    for module in model.modules():
        if module is model or hasattr(module, "generate"):
            record.guards.append(partial(guard, weakref.ref(module), replica))
    if replica.has_had_no_rows:
        record.expect_empty_shares()
    replica.dropped_gradients.begin_step()
    replica.step.denominators.watch()
    watcher = _Watcher(model, record, replica)
    return [*compat.hooks.hook_forward(model, watcher.before, watcher.after)]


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
        self._time_hooks: list[compat.hooks.Handle] | None = None  # For the first batch only.
        self._empty_shape: tuple[int, ...] | None = None
        self._calls = 0

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        weights = self._weights
        tensors = tensors_in(args) + tensors_in(kwargs) if kwargs else tensors_in(args)
        no_rows = weights.has_no_rows
        if not torch.compiler.is_compiling():
            self._replica.use(self._record)
            self._batches = tags_of(tensors)
            self._follow(module)
            self._calls += 1
            if comparing.is_due(self._calls) and self._replica.num_replicas > 1:
                stock_trainer.refuse_if_calling()
            weights.on_forward(self._batches)
            self._replica.audit.streams = None  # Its dropout is no noise in a gradient.
            if self._replica.audit.is_collecting and not compat.tracing.is_being_transformed():
                self._replica.audit.on_forward(self._record.gradients, tensors)
            if self._batches and self._time_hooks is None:
                rows = self._batches[0].parts[weights.rank]
                self._time_hooks = watch_time_first_layers(module, tensors[0], rows, self._replica)
                self._record.own(self._time_hooks)
            shape = tensors[0].shape if tensors else ()
            weights.input_rows = shape[0] if shape else 0
            if self._replica.audit.suspects:
                self._watch_draws(module)
            if self._batches:
                no_rows = any(not shares.parts[weights.rank] for shares in self._batches)

        # One empty tensor among others, such as a graph's edges, need not mean an empty share.
        empty = [tensor for tensor in tensors if tensor.numel() == 0]
        stand_in = bool(empty) and (no_rows or weights.has_declined or len(empty) == len(tensors))
        weights.is_sitting_out = stand_in or weights.has_declined
        self._empty_shape = tuple(empty[0].shape) if stand_in else None
        return map_tensors(with_a_row, (args, kwargs)) if stand_in else None

    def _follow(self, module: nn.Module) -> None:
        if not compat.tracing.is_under_torch_func() and self._watch.has_changed():
            for follow in self._record.on_change:
                follow()
            self._watch.look(module)
        if (module.training or self._batches) and torch.is_grad_enabled():  # All are here, then.
            self._replica.step.tracker.share_new_parameters()

    def _watch_draws(self, module: nn.Module) -> None:
        replica, table = self._replica, self._record.gradients
        is_training = module.training and torch.is_grad_enabled() and replica.progress.in_pass
        if is_training and table is not None and table.number in replica.audit.suspects:
            replica.audit.suspects.remove(table.number)
            if not replica.is_concurrent:  # Other threads' draws would be taken for its own.
                single_draws.watch_this_call(module, self._weights.input_rows)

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
