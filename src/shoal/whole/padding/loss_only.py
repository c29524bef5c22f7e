"""Skipping padding unasked, for a trainer that takes nothing from a model but its loss.

Nobody can then tell, unless the loss depends on a skipped position. Labels say where they need one.
For all else, the first padded batch is run twice, with noise and with zeros in those positions.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, final

import torch
from torch import Tensor

from shoal import compat
from shoal.groups.calls import named
from shoal.groups.messages import all_gather_json
from shoal.state.streams import Streams
from shoal.whole.arguments import flatten_call
from shoal.whole.context import Context
from shoal.whole.padding.batch import MASK
from shoal.whole.padding.head import UnseenUse
from shoal.whole.padding.skipping import Padding, Skipping
from shoal.whole.split.storage import pick_rows
from shoal.whole.trial.evidence import inner_hook
from shoal.whole.trial.refusals import NotRowWise
from shoal.whole.trial.runs import Roles, Subject

_IGNORED = -100
_ATTEMPTS = 2  # A model may note something in its first call, such as what kind of loss it has.
_TRYING = named("trying whether the loss depends on padding")


@final
class LossOnly:
    def __init__(self, padding: Padding, context: Context) -> None:
        self._padding = padding
        self._context = context
        self._roles = Roles(False, context.is_averaged, lambda _: False)
        self._allowed: dict[Hashable, Skipping] = {}
        self._attempts: dict[Hashable, int] = {}

    def compute(self, inputs: Mapping[str, Any], loss: Callable[[], Tensor]) -> Tensor:
        """Returns `loss()`, which calls `model(**inputs)`. Every replica calls this."""
        padding, model = self._padding, self._padding.model
        masks = [x for name, x in inputs.items() if name.endswith(MASK) and torch.is_tensor(x)]
        everything = Skipping(True, True, is_all_dropped=True, needed=_needed_by_labels(inputs))
        if padding.is_asked:
            return self._run(everything, loss)
        if inner_hook(model) or any(compat.tracing.call_hooks(model)) or not masks:
            return self._run(Skipping(), loss)
        key = model.training, torch.is_grad_enabled(), *inputs, all(mask.all() for mask in masks)
        if (allowed := self._allowed.get(key)) is not None:
            return self._run(replace(allowed, needed=everything.needed), loss)

        if reason := self._why_not_twice(inputs, len(masks[0])):
            self._attempts[key] = self._attempts.get(key, 0) + 1
            if self._attempts[key] == _ATTEMPTS:
                self._allowed[key], padding.reasons["the model"] = Skipping(), reason
            return self._run(Skipping(), loss)
        self._allowed[key] = allowed = self._probe(everything, loss)
        return self._run(allowed, loss)

    def _run(self, skipping: Skipping, loss: Callable[[], Tensor]) -> Tensor:
        padding, usual = self._padding, self._padding.skipping
        padding.skipping = padding.in_backward = skipping
        try:
            return loss()
        finally:
            padding.skipping = usual

    def _probe(self, everything: Skipping, loss: Callable[[], Tensor]) -> Skipping:
        """What may be skipped."""
        streams, found = Streams.of_process([self._context.replica.device]), []
        try:
            for is_probe in True, False:
                with streams.set_aside():
                    found.append(self._run(replace(everything, is_probe=is_probe), loss).detach())
        except UnseenUse:
            return Skipping()
        if all(all_gather_json(self._context.replica.group, _TRYING, torch.equal(*found))):
            return everything
        self._padding.reasons["the model"] = "has a loss that depends on it"
        return replace(everything, padding=False)

    def _why_not_twice(self, inputs: Mapping[str, Any], rows: int) -> str | None:
        """Only a model that keeps no state can be run an extra time."""
        context, scope, reason = self._context, self._context.scope, None
        _, leaves = flatten_call((), dict(inputs))
        axes = tuple(0 if getattr(x, "shape", ())[:1] == (rows,) else None for x in leaves)
        two = [
            x if a is None else pick_rows(x, a, [0, rows - 1], None)
            for x, a in zip(leaves, axes, strict=True)
        ]
        subject = _AnyResult(self._padding.model, ((), dict(inputs)), two, axes, self._roles)
        context.scope = "trial"
        try:
            with compat.tracing.without_modes(), compat.tracing.unobserved():
                subject.run([0, 1])
            reason = "keeps state" if subject.has_effects else None
        except NotRowWise as refusal:
            reason = str(refusal)
        finally:
            context.scope = scope
            subject.close()
        return next(filter(None, all_gather_json(context.replica.group, _TRYING, reason)), None)


@final
class _AnyResult(Subject):
    """A trial that is only about what the module does besides returning."""

    def _note_output(self, *_: Any) -> None:
        pass

    def _inspect_graph(self, *_: Any) -> bool:
        return False


def _needed_by_labels(inputs: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """Each position that has a label, and the one before, from which a causal model predicts it."""
    found = []
    for name, labels in inputs.items():
        if name.endswith("labels") and isinstance(labels, Tensor) and labels.ndim == 2:
            needed = labels != _IGNORED
            needed[:, :-1] |= labels[:, 1:] != _IGNORED
            found.append(needed)
    return tuple(found)
