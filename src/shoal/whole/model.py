"""A model in the whole-batch loop: its modules' stand-ins, and the checks around each call."""

from collections import deque
from collections.abc import Callable, Hashable
from functools import partial, reduce
from operator import attrgetter, or_
from typing import Any

import torch
from torch import Tensor, nn

from shoal import compat
from shoal.compat.sharding import require_whole_model
from shoal.groups.background import Handle
from shoal.groups.calls import named
from shoal.step import comparing
from shoal.step.batch_norm.layer import GlobalStatistics, diverted
from shoal.step.gradients import GradientTable
from shoal.step.model_watch import ModelWatch
from shoal.whole import agreement
from shoal.whole.calls import DividedModule
from shoal.whole.context import Context
from shoal.whole.form import Outside
from shoal.whole.gradients import EarlyMeans
from shoal.whole.plan import lead_of
from shoal.whole.report import Report
from shoal.whole.trial.runs import Roles
from shoal.whole.weights import WeightWatch

_CALL = named("calling a distributed model (to do so on one replica, use `with strategy.alone():`)")
_MOST_FORMS = 4096
_shape = attrgetter("shape")
# A replica's news at a call. On GPUs, one that has none goes ahead, and hears the others' later.
_IS_NEW, _DIFFERS, _WAS_ALONE, _IS_AHEAD = 1, 2, 4, 8  # The first two are of the model's form.
_OTHER_WEIGHTS = 16  # Nobody sends this: it comes of comparing their fingerprints.
_LASTING = _DIFFERS | _WAS_ALONE | _OTHER_WEIGHTS  # What still matters when it is heard late.
_WEIGHTS, _BATCH = slice(1, 9), slice(9, None)  # The fingerprints, which follow the news.
_CALLS_AHEAD = 4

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
    ) -> None:
        self.table = table
        self.keeps_plans = False  # For this call, as the others have gone on and can join no trial.
        self.context = context
        self.communicator = context.communicator.for_model()
        self.row_wise = row_wise  # The classes that the user vouches for.
        self.roles = Roles(context.is_averaged, _is_our_batch_norm)
        self.outside: Outside = {}  # What any of its modules has read.
        self.report = Report(model, self.communicator)
        self.gradients = EarlyMeans(context, table.parameters)
        self._model = model
        self._samples = context.replica.step.samples
        self._weights = WeightWatch(model, context.replica.group, self._samples, global_batch_norm)
        self._batch_dim = batch_dim
        self._global_batch_norm = global_batch_norm
        self._modules: list[DividedModule] = []
        self._handles: list[compat.hooks.Handle] = [
            compat.hooks.attach(model, self),
            self.gradients,
        ]
        self._forms: set[Hashable] = set()  # That roots have had.
        self._calls = 0
        self._unheard = deque[Handle]()
        context.models.add(self)
        self._wrap_modules()
        self._watch = ModelWatch(model)

    def remove(self) -> None:
        compat.hooks.remove_all(reversed(self._handles))
        self.context.models.discard(self)

    def follow(self) -> None:
        """Catch up with layers, parameters and hooks that the user has added or replaced."""
        if self._watch.has_changed():
            require_whole_model(self._model)
            self.context.replica.step.tracker.follow_model(self.table)
            self._wrap_modules()
            self._watch.look(self._model)
        self.gradients.follow()
        self._weights.is_stale = True

    def _wrap_modules(self) -> None:
        modules = dict(self._model.named_modules())
        scripts = [each for each in modules.values() if isinstance(each, torch.jit.ScriptModule)]
        inside = {child for script in scripts for child in script.children()}  # Python calls none.
        for name, module in modules.items():
            if isinstance(module, tuple(PART_OF_THE_SCRIPT)) or module in inside:
                continue
            is_compiled = compat.uncompiled_module(module) is not module
            if not is_compiled and compat.hooks.attached(module, DividedModule) is None:
                divided = DividedModule(compat.plain_key(name), module, self)
                self._modules.append(divided)
                self._handles += [divided.handle, compat.hooks.attach(module, divided)]

    # ---- What its modules ask and tell it ----

    def forward_of(self, name: str, module: nn.Module) -> Callable[..., Any]:
        """A module's own forward. BatchNorm's must know that it may have only some of the rows."""
        forward = compat.hooks.own_forward(module)
        if not isinstance(module, compat.BatchNorm):
            return forward
        context = self.context
        statistics = GlobalStatistics(f"BatchNorm `{name}`", context.replica)
        together = diverted(module, statistics.normalise)

        def batch_norm_forward(*args: Any, **kwargs: Any) -> Any:
            is_learning = module.training or module.running_mean is None
            if is_learning and context.scope == "own rows" and self._global_batch_norm:
                return together(*args, **kwargs)
            return forward(*args, **kwargs)

        return batch_norm_forward

    def batch_dim_for(self, module: DividedModule, leaves: list[Any]) -> int | None:
        lead, axis = lead_of(leaves), self._batch_dim
        if axis is None or lead is None:
            return None
        if axis < lead.ndim:
            return axis
        if module.module is self._model:
            raise ValueError(
                f"`batch_dim={axis}` does not fit the model's first tensor, of shape "
                f"{tuple(lead.shape)}. Give the axis of its rows, or leave `batch_dim` out."
            )
        return None

    def require_stated_axis(self, module: DividedModule, axis: int) -> None:
        if module.module is self._model and self._batch_dim not in (None, axis):
            raise ValueError(
                f"`batch_dim={self._batch_dim}` does not fit: the model fails on a part of that "
                f"axis. Its rows are along axis {axis}. Say so, or leave `batch_dim` out."
            )

    def begin_call(self, root: DividedModule, form: Hashable, leaves: list[Any]) -> None:
        """Check that every replica is making this call, with this batch and this model."""
        context, group = self.context, self.context.replica.group
        self._samples.turn = self._calls = self._calls + 1
        if self._calls == 1:  # By now it has been moved, if it is going to be.
            self.report.say_if_gpus_are_idle(context.replica.device)
        is_due = comparing.is_due(self._calls)
        compared = [
            leaf
            for leaf in leaves
            if type(leaf) is Tensor and leaf.layout is torch.strided and not leaf.is_nested
            if leaf.is_cpu or is_due  # Reading a GPU's tensors would make the host wait for it.
        ]
        if len(compared) < len(leaves):
            known = set(map(id, compared))
            subject = agreement.DIFFERENT_BATCHES, f"an argument of {root.name}"
            self._samples.add_among(subject, [leaf for leaf in leaves if id(leaf) not in known])
        weights = self._weights.fingerprint(self.table.has_optimizer and torch.is_grad_enabled())
        self._samples.seal()
        shapes = hash((self.table.number, *map(_shape, compared))) % (1 << 64)
        news = _IS_NEW * (form not in self._forms) | _WAS_ALONE * context.was_alone
        if len(self._unheard) == _CALLS_AHEAD:
            news |= self._unheard.popleft().wait() & _LASTING
        is_ahead = group.on_nccl and not (news or compared or is_due)
        batch = agreement.fingerprint(compared, shapes, self._calls)
        payload = b"%c%b%b" % (news | _IS_AHEAD * is_ahead, weights, batch)
        handle = group.post(partial(self._compare_calls, root, payload, [])) if is_ahead else None
        news = _IS_AHEAD if is_ahead else self._compare_calls(root, payload, compared)
        self.keeps_plans = bool(news & _IS_AHEAD and payload[0] & _IS_NEW)
        if news & _IS_AHEAD:  # Then what some have to tell must wait until all have heard it.
            self._unheard.append(handle or Handle.of(news))
            return
        while self._unheard:
            news |= self._unheard.pop().wait() & _LASTING
        if news & _DIFFERS:
            self._forget()  # It has changed on some replicas only. All must try it again.
        if len(self._forms) > _MOST_FORMS:
            self._forms.clear()
        self._forms.add(form)
        context.replica.step.tracker.share_new_parameters()
        if is_due or news & (_WAS_ALONE | _OTHER_WEIGHTS):
            context.was_alone = False
            self._weights.require_same(in_full=bool(news & _OTHER_WEIGHTS))

    def _compare_calls(self, root: DividedModule, payload: bytes, compared: list[Tensor]) -> int:
        """Returns the news of all replicas together."""
        payloads = self._samples.exchange(_CALL, payload)
        if payloads.count(payload) == len(payloads):
            return payload[0]
        if len({theirs[_BATCH] for theirs in payloads}) > 1:
            arguments = {f"tensor {i} given to {root.name}": t for i, t in enumerate(compared)}
            group = self.communicator.group
            agreement.require_close(group, arguments, agreement.DIFFERENT_BATCHES, self._calls)
        news = [theirs[0] for theirs in payloads]
        differs = _DIFFERS * (len({each & _IS_NEW for each in news}) > 1)
        other_weights = _OTHER_WEIGHTS * (len({theirs[_WEIGHTS] for theirs in payloads}) > 1)
        return reduce(or_, news) | differs | other_weights

    def _forget(self) -> None:
        self._forms.clear()
        for module in self._modules:
            module.forget()


def _is_our_batch_norm(layer: Any) -> bool:
    return (
        isinstance(layer, compat.BatchNorm)
        and compat.hooks.attached(layer, DividedModule) is not None
    )
