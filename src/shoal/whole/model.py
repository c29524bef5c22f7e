"""A model in the whole-batch loop: a stand-in for each of its modules' `forward`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shoal import compat
from shoal.compat.generation import has_stock_generate
from shoal.compat.sharding import require_whole_model
from shoal.step.batch_norm.layer import GlobalStatistics, diverted
from shoal.step.gradients import GradientTable
from shoal.step.model_watch import ModelWatch
from shoal.whole.agreement import CallCheck
from shoal.whole.calls import DividedModule, ModelContext
from shoal.whole.context import Context
from shoal.whole.generation import DividedGenerate
from shoal.whole.gradients import EarlyMeans
from shoal.whole.padding.loss_only import LossOnly
from shoal.whole.padding.skipping import Padding
from shoal.whole.report import Report

# Classes of modules that hold a trainer, whose state changes at every step and is too much to
# watch. Their `forward` counts as part of the script, and their children are divided.
PART_OF_THE_SCRIPT: set[type[nn.Module]] = set()


class DistributedModel:
    def __init__(
        self,
        model: nn.Module,
        table: GradientTable,
        context: Context,
        batch_dim: int | None,
        global_batch_norm: bool,
        row_wise: tuple[type[nn.Module], ...],
        skip_padding: bool,
    ) -> None:
        self.table = table
        self.context = context
        self.row_wise = row_wise  # The classes that the user vouches for.
        self.report = Report(model, context)
        self._model = model
        self._global_batch_norm = global_batch_norm
        self._gradients = EarlyMeans(context, table.parameters)
        self.on_gradient = self._gradients.observe  # For any other way into its own rows.
        self._check = CallCheck(model, table, context, global_batch_norm)
        self.padding = Padding(model, skip_padding)
        self.loss_only = LossOnly(self.padding, context)
        self._shared = ModelContext(
            *(context, self._check, self.report, self.on_gradient, self.follow),
            *(batch_dim, {}, self.padding),
        )
        self._handles = [compat.hooks.attach(model, self), self._gradients]
        context.models.add(table)
        self._wrap_modules()
        self._watch = ModelWatch(model)

    def remove(self) -> None:
        compat.hooks.remove_all(reversed(self._handles))
        self.context.models.discard(self.table)

    def follow(self) -> None:
        """Catch up with layers, parameters and hooks that the user has added or replaced."""
        if self._watch.has_changed():
            require_whole_model(self._model)
            self.context.replica.step.tracker.follow_model(self.table)
            self._wrap_modules()
            self._watch.look(self._model)
            self.padding.forget_layers()
        self._gradients.follow()
        self._check.weights.is_stale = True

    def _wrap_modules(self) -> None:
        modules = dict(self._model.named_modules())
        scripts = [each for each in modules.values() if isinstance(each, torch.jit.ScriptModule)]
        inside = {child for script in scripts for child in script.children()}  # Python calls none.
        for key, module in modules.items():
            if isinstance(module, tuple(PART_OF_THE_SCRIPT)) or module in inside:
                continue
            is_compiled = compat.uncompiled_module(module) is not module
            if not is_compiled and compat.hooks.attached(module, DividedModule) is None:
                name, is_vouched = compat.plain_key(key), isinstance(module, self.row_wise)
                forward = self._forward_of(name, module)
                divided = DividedModule(name, module, forward, is_vouched, self._shared)
                self._handles += [divided.handle, compat.hooks.attach(module, divided)]
                if has_stock_generate(module) and "generate" not in vars(module):
                    self._handles.append(DividedGenerate(module, self._shared).handle)

    def _forward_of(self, name: str, module: nn.Module) -> Callable[..., Any]:
        """A module's own forward. BatchNorm's must know that it may have only some of the rows."""
        forward, context = compat.hooks.own_forward(module), self.context
        if not (isinstance(module, compat.BatchNorm) and self._global_batch_norm):
            return forward
        statistics = GlobalStatistics(f"BatchNorm `{name}`", context.replica)
        together = diverted(module, statistics.normalise)

        def batch_norm_forward(*args: Any, **kwargs: Any) -> Any:
            is_learning = module.training or module.running_mean is None
            if is_learning and context.scope == "own rows":
                return together(*args, **kwargs)
            return forward(*args, **kwargs)

        return batch_norm_forward
