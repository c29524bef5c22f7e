"""Skipping padding unasked, for a trainer that takes nothing from a model but its loss.

Nobody can then tell, unless the loss depends on a skipped position. Labels say where they need one.
For all else there is a *probe*: a batch is run again with noise in those positions, for the zeros.
Each call that takes a new course from the skipped positions to the loss is probed.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar, final

import torch
from torch import Tensor, nn

from shoal import compat
from shoal.groups.calls import named
from shoal.groups.messages import all_gather_json
from shoal.state.sandbox import Change
from shoal.state.streams import Streams
from shoal.whole.arguments import flatten_call
from shoal.whole.context import Context
from shoal.whole.graphs import nodes_behind
from shoal.whole.padding.batch import MASK
from shoal.whole.padding.head import UnseenUse
from shoal.whole.padding.skipping import Course, Filler, Padding, Skipping
from shoal.whole.plan import Plan
from shoal.whole.split.storage import pick_rows
from shoal.whole.trial.evidence import inner_hook
from shoal.whole.trial.refusals import NotRowWise
from shoal.whole.trial.runs import Roles, Subject
from shoal.whole.trial.together import try_together

T = TypeVar("T")

_IGNORED = -100
_ATTEMPTS = 2  # A model may note something in its first call, such as what kind of loss it has.
_MOST_PROBES = 64
_EVERYTHING = Skipping(padding=True, logits=True, is_all_dropped=True)
_TRYING = named("trying whether the loss depends on padding")


@dataclass
class _Findings:
    """About calls with the same arguments, in one of the model's modes."""

    allowed: Skipping | None = None  # Until the model is known to keep state, or not to.
    attempts: int = 0
    probes: int = 0
    harmless: set[Hashable] = field(default_factory=set)  # Courses that a probe has passed.


@final
class LossOnly:
    def __init__(self, padding: Padding, context: Context) -> None:
        self._padding = padding
        self._context = context
        self._roles = Roles(False, context.is_averaged, lambda _: False)
        self._findings = defaultdict[Hashable, _Findings](_Findings)

    def compute(
        self, inputs: Mapping[str, Any], loss: Callable[[], Tensor], caller: nn.Module | None = None
    ) -> Tensor:
        """Returns `loss()`, which calls `caller(**inputs)`. Every replica calls this.

        The `caller` is the model, or a module that holds it.
        """
        model, needed = self._padding.model, _needed_by_labels(inputs)
        caller = model if caller is None else caller
        masks = [x for name, x in inputs.items() if name.endswith(MASK) and torch.is_tensor(x)]
        if self._padding.is_asked:
            return self._run(replace(_EVERYTHING, needed=needed), loss)
        if _has_hooks(model) or not masks:
            return self._run(Skipping(), loss)
        findings = self._findings[caller, model.training, torch.is_grad_enabled(), *inputs]
        why_not_twice = partial(self._why_not_twice, caller, inputs, len(masks[0]))
        if findings.allowed is None:
            findings.attempts += 1
            if not (reason := why_not_twice()):
                findings.allowed = _EVERYTHING
            elif findings.attempts == _ATTEMPTS:
                findings.allowed, self._padding.reasons["the model"] = Skipping(), reason

        skipping = replace(findings.allowed or Skipping(), needed=needed)
        streams = Streams.of_process([self._context.replica.device])
        start, course = streams.get_state(), Course()
        try:
            # Without gradients, no backward would notice a loss that has read a skipped position.
            filler: Filler = "zeros" if torch.is_grad_enabled() else "nan"
            result = self._run(replace(skipping, filler=filler), loss, course)
            if not course.cut:
                return result
            taken = self._describe(course, result)
            is_spoilt = filler == "nan" and result.isnan().any()
            if self._everywhere(taken in findings.harmless and not is_spoilt):
                return result
            if reason := why_not_twice():  # It has begun to keep state.
                findings.allowed, self._padding.reasons["the model"] = Skipping(), reason
                if not is_spoilt:
                    return result
            result = result.detach()  # This frees its activations.
            streams.set_state(start)
            noisy = self._run(replace(skipping, filler="noise"), loss).detach()
            is_harmless = self._judge(caller, findings, course, torch.equal(result, noisy))
            findings.harmless |= {taken} if is_harmless else set()
            skipping = replace(skipping, padding=is_harmless)
        except UnseenUse:
            findings.allowed = skipping = Skipping()
        streams.set_state(start)
        return self._run(skipping, loss)

    def at_labels(self, inputs: Mapping[str, Any], call: Callable[[], T]) -> T:
        """Returns `call()`, which is known to read only positions with a label: no probe is due."""
        skipping = replace(_EVERYTHING, needed=_needed_by_labels(inputs))
        return call() if _has_hooks(self._padding.model) else self._run(skipping, call)

    def _run(self, skipping: Skipping, loss: Callable[[], T], course: Course | None = None) -> T:
        padding, usual = self._padding, self._padding.skipping
        padding.skipping = replace(skipping, course=course or Course())
        if torch.is_grad_enabled():  # A call without gradients may come before this one's backward.
            padding.in_backward = padding.skipping
        try:
            return loss()
        finally:
            padding.skipping = usual

    def _describe(self, course: Course, loss: Tensor) -> Hashable:
        """All that shows of how the loss was made from the skipped modules' results."""
        operations = frozenset(node.name() for node in nodes_behind([loss], course.first_node))
        return self._context.form, frozenset(course.cut), frozenset(course.called), operations

    def _judge(self, caller: nn.Module, findings: _Findings, course: Course, is_same: bool) -> bool:
        """Whether a probe has shown that the loss is independent of the skipped positions."""
        findings.probes += 1
        is_same = self._everywhere(is_same)
        if not is_same or findings.probes > _MOST_PROBES:
            findings.allowed = replace(_EVERYTHING, padding=False)
            reason = "changes too often to try" if is_same else "has a loss that depends on it"
            self._padding.reasons["the model"] = reason
            return False
        # A weight that starts at zero hides what it multiplies, until it has been trained.
        inside = {id(weight) for module, _ in course.cut for weight in module.parameters()}
        return self._everywhere(
            all(
                weight.any()
                for name, weight in caller.named_parameters()
                if weight.requires_grad and id(weight) not in inside and not name.endswith("bias")
            )
        )

    def _everywhere(self, is_so: bool) -> bool:
        return all(all_gather_json(self._context.replica.group, _TRYING, is_so))

    def _why_not_twice(self, caller: nn.Module, inputs: Mapping[str, Any], rows: int) -> str | None:
        """Only a model that keeps no state can be run an extra time."""
        _, leaves = flatten_call((), dict(inputs))
        axes = tuple(0 if torch.is_tensor(x) and x.shape[:1] == (rows,) else None for x in leaves)
        two = [
            x if a is None else pick_rows(x, a, [0, rows - 1], None)
            for x, a in zip(leaves, axes, strict=True)
        ]
        subject = _AnyResult(caller, ((), dict(inputs)), two, axes, self._roles)

        def judge() -> Plan:
            with closing(subject), compat.tracing.without_modes(), compat.tracing.unobserved():
                subject.run([0, 1])
            if subject.has_effects:
                raise NotRowWise("keeps state")
            return Plan()

        try:
            try_together(self._context, "the model", judge)
        except NotRowWise as refusal:
            return str(refusal)
        return None


@final
class _AnyResult(Subject):
    """A trial that is only about what the module does besides returning."""

    def _note_output(self, *_: Any) -> None:
        pass

    def _judge_changes(self, changes: list[Change], *rest: Any) -> bool:
        """With mixed precision, Accelerate wraps the model in an `autocast`, which makes notes."""
        changes = [each for each in changes if not isinstance(each.holder, torch.autocast)]
        return super()._judge_changes(changes, *rest)

    def _inspect_graph(self, *_: Any) -> bool:
        return False


def _has_hooks(model: nn.Module) -> bool:
    """They would see the skipped positions."""
    return bool(inner_hook(model)) or any(compat.tracing.call_hooks(model))


def _needed_by_labels(inputs: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """Each position that has a label, and the one before, from which a causal model predicts it."""
    found = []
    for name, labels in inputs.items():
        if name.endswith("labels") and isinstance(labels, Tensor) and labels.ndim == 2:
            needed = labels != _IGNORED
            needed[:, :-1] |= labels[:, 1:] != _IGNORED
            found.append(needed)
    return tuple(found)
