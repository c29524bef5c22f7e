"""When gradients are weighted and exchanged: at the end of a backward, or else before a step."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

from torch import Tensor, nn

from shoal.algorithms.algorithm import Replica
from shoal.algorithms.synchronous.gradients import (
    STATE_BITS,
    STATE_MASK,
    Gradient,
    Marks,
    State,
    TrackedModel,
    average,
    common_layout,
)
from shoal.algorithms.synchronous.monitor import GradientMonitor
from shoal.algorithms.synchronous.overlap import Due, Overlap
from shoal.algorithms.synchronous.probe import Probe
from shoal.algorithms.synchronous.report import Report, by_model, of_model
from shoal.algorithms.synchronous.routine import Routine, is_routine
from shoal.base import compat
from shoal.base.digests import digest
from shoal.base.errors import MismatchError, ShoalError
from shoal.data.shares import Shares
from shoal.groups.group import Call, Route, named

# One key for both, so that a replica with no weight and no real backward can join in from its step.
BACKWARD = named("backward()")
STEP = Call(BACKWARD.key, "optimizer.step()")


class GradientExchange:
    """Exchanges the gradients of all of a replica's models together, once a backward."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._group = replica.group
        self._ledger = replica.ledger
        self._models: dict[int, weakref.ref[TrackedModel]] = {}
        self._numbers = itertools.count()
        self._backward: int | None = None  # The engine's id for the one under way.
        self._shares = Shares((1,))
        self._factor = 1.0
        self._postponed = 0  # A hash of the batches that are in pending gradients.
        self._overlap = Overlap(self._group) if self._group.overlaps else None
        self._probes: list[Probe] = []
        self._routine: Routine | None = None
        self.before_exchange: list[Callable[[], None]] = []

    @property
    def models(self) -> list[tuple[int, TrackedModel]]:
        return [(n, model) for n, ref in self._models.copy().items() if (model := ref())]

    def track(
        self, model: nn.Module, summed: bool, route: Route, monitor: GradientMonitor | None
    ) -> list[compat.Handle]:
        tracked, number = TrackedModel(model, summed, route), next(self._numbers)
        probes = [] if monitor is None else [Probe(monitor, tracked, self._replica)]
        self._probes += probes
        for name, parameter in model.named_parameters():
            if self.find(parameter) is None and _is_differentiable(parameter):
                self.add(tracked, name, parameter)
        self._models[number] = weakref.ref(tracked, lambda _: self._drop(number))
        return [compat.keep_alive_with(model, tracked), *probes]

    def add(self, tracked: TrackedModel, name: str, parameter: Tensor) -> Gradient:
        self._end_routine()
        marks = Marks(tracked.summed, tracked.route)
        gradient = Gradient(name, parameter, marks, partial(self._on_gradient, marks))
        if self._overlap:
            gradient.after_accumulating(partial(self._on_accumulated, marks))
        tracked.gradients.append(gradient)
        tracked.by_parameter[id(parameter)] = gradient
        return gradient

    def find(self, parameter: Tensor) -> Gradient | None:
        found = (model.by_parameter.get(id(parameter)) for _, model in self.models)
        return next(filter(None, found), None)

    def start_afresh(self) -> None:
        self._backward, self._postponed = None, 0

    def factor(self, shares: Shares, summed: bool) -> float:
        factor = shares.factors[self._group.rank]
        return self._group.size if summed and factor else factor

    def _drop(self, number: int) -> None:
        del self._models[number]
        self._end_routine()  # It would keep the model's parameters alive.

    def _end_routine(self) -> None:
        routine, self._routine = self._routine, None
        if routine is not None:
            routine.hand_back()

    # ---- During a backward ----

    @compat.uncompiled
    def _on_gradient(
        self, marks: Marks, grads: tuple[Tensor | None]
    ) -> tuple[Tensor | None] | None:
        """Weight a contribution just before autograd adds it to `.grad`."""
        if compat.backward_id() != self._backward:
            self._begin()
        if not self._factor or grads[0] is None:
            return (None,)  # Left out, not multiplied by 0: it may be NaN.
        marks.pending = True
        factor = self._group.size if marks.summed else self._factor
        return None if factor == 1 else (grads[0] * factor,)

    @compat.uncompiled
    def _on_accumulated(self, marks: Marks, *gradients: object) -> None:
        if self._overlap and not self._replica.postponing:
            self._overlap.on_accumulated(marks)

    def _begin(self) -> None:
        shares = self._ledger.for_backward()
        self._shares, self._factor = shares, shares.factors[self._group.rank]
        uneven = not shares.is_even and any(shares.parts)
        if self._postponed or uneven:
            self._end_routine()
            for _, model in self.models:
                for gradient in model.gradients:
                    gradient.refuse_if_edited_while_pending()
                    if gradient.marks.pending:
                        gradient.forget()  # This backward may add to it.
                    elif uneven and not model.summed and gradient.is_new():
                        gradient.weigh(self._factor)  # It may be a local one, made by hand.
        self._backward = compat.backward_id()
        compat.at_end_of_backward(self._end)

    @compat.uncompiled
    def _end(self) -> None:
        if (outer := compat.running_node()) is not None:
            # Reentrant checkpointing runs a backward inside a backward. Wait for the outermost.
            outer.register_hook(self._end_later)
            return
        if self._backward is None:
            return
        self._backward = None
        shares = self._ledger.for_backward()
        if shares.factors != self._shares.factors:
            self._ledger.refuse_to_guess(shares, self._shares)
        for prepare in self.before_exchange:
            prepare()
        self._ledger.settled(shares)
        for probe in self._probes:
            probe.count(shares)

        if self._replica.postponing:
            return self._postpone()

        routine = self._routine
        grads = None if routine is None else routine.repeats()
        codes = self._pending_codes() if routine is None or grads is None else routine.codes
        weights = hash((shares.factors, self._ledger.rows_in_doubt(shares)))
        batch = hash(shares.place) if shares.place else 0
        spoiled, sent = (self._overlap.is_spoiled, self._overlap.sent) if self._overlap else (0, 0)
        report = Report(False, False, spoiled, self._progress(), batch, weights, 0, sent, codes)
        reports = self._compare(BACKWARD, report)
        if routine and grads and len(reports) == 1:
            # The garbage collector may end the routine at any moment, by dropping another model.
            is_done = routine.average(self._group, BACKWARD, grads)
            if not is_done or routine is not self._routine:
                routine.hand_back()
            if not is_done:
                self._exchange_after_backward(BACKWARD, reports)
            return
        self._end_routine()
        due = self._exchange_after_backward(BACKWARD, reports)
        if len(reports) == 1 and not self._overlap and not self._probes and is_routine(due):
            tracked = [gradient for _, model in self.models for gradient in model.gradients]
            self._routine = Routine(tracked, [gradient for gradient, _ in due], codes)

    def _postpone(self) -> None:
        self._end_routine()
        self._postponed = hash((self._postponed, self._ledger.places)) or 1
        for _, model in self.models:
            for gradient in model.gradients:
                if gradient.marks.pending:
                    gradient.remember(State.PENDING)

    def _pending_codes(self) -> bytes:
        codes = b""
        for number, model in self.models:
            pending = [g.code() if g.marks.pending else State.ABSENT for g in model.gradients]
            if any(pending):
                codes += of_model(number, bytes(pending))
        return codes

    @compat.uncompiled
    def _end_later(self, *gradients: object) -> None:
        compat.at_end_of_backward(self._end)

    def _exchange_after_backward(self, call: Call, reports: list[Report]) -> Due:
        if any(report.stepping and not report.idle for report in reports):
            self._group.raise_mismatch(
                f"{call.text} {self._whereabouts()}",
                "Some replicas stepped without a backward through a prepared model",
                "All must call `backward` equally often. To sit one out, call `strategy.weigh(0)` "
                "first; to cut a share into micro-batches, use `tensor_split`.",
            )
        reports = [report for report in reports if not report.stepping]
        batches = {report.batch for report in reports} - {0}
        if len(batches) > 1:
            self._out_of_step(call)
        if len({report.settings for report in reports}) > 1:
            self._group.raise_mismatch(
                f"{call.text} after a forward on {self._ledger.input_rows} rows",
                "Cannot tell which batch this loss came from, and the shares are uneven",
                "Call `strategy.weigh(len(batch))` before `backward` when you reuse batches.",
            )

        columns: dict[int, list[bytes]] = {}
        for report in reports:
            for number, codes in by_model(report.codes):
                columns.setdefault(number, []).append(codes)
        models, due = dict(self.models), []
        for number, rows in sorted(columns.items()):
            gradients = models[number].gradients
            if len(rows) == 1 and len(rows[0]) == len(gradients):
                due += [
                    (g, code >> STATE_BITS)
                    for g, code in zip(gradients, rows[0], strict=True)
                    if code
                ]
            else:
                everyone = zip(gradients, zip(*rows, strict=False), strict=False)
                due += [(g, common_layout(codes)) for g, codes in everyone if any(codes)]
        probing = [probe for probe in self._probes if probe.measure_own(due)]
        if self._overlap:
            spoiled = any(report.changes for report in reports)
            due = self._overlap.finish(due, max(report.sent for report in reports), spoiled)
        average(self._group, BACKWARD, due)
        for probe in probing:
            probe.measure_all()
        self._postponed = 0
        return due

    # ---- Before a step ----

    def settle(self, gradients: Sequence[Gradient], settings: int, changes: int) -> list[Report]:
        """Exchange whatever of `gradients` is not global yet. Returns the distinct reports."""
        idle = self._ledger.has_declined or self._ledger.has_no_rows
        routine = self._routine
        known = None if routine is None else routine.codes_before_step(gradients)
        while True:
            codes, edits = self._look_closely(gradients) if known is None else (known, 0)
            report = Report(True, idle, changes, self._progress(), 0, settings, edits, 0, codes)
            reports = self._compare(STEP, report)
            if routine is not None:
                if known is not None and len(reports) == 1:
                    self._ledger.stepped()
                    routine.stepped()
                    return reports
                routine.hand_back()
            if all(report.stepping for report in reports):
                break
            self._exchange_after_backward(STEP, reports)
            self._ledger.settled(self._ledger.for_backward())
            known = None
            for gradient in gradients:
                gradient.forget()  # The others may have clipped theirs since.

        if len({(report.settings, len(report.codes)) for report in reports}) > 1:
            return reports
        edits_differ = len({report.edits for report in reports}) > 1
        if self._postponed or edits_differ or any(report.codes != codes for report in reports):
            self._exchange_before_step(gradients, reports, edits_differ)
        self._ledger.stepped()
        for probe in self._probes:
            probe.stepped(gradients)
        for gradient in gradients:
            gradient.marks.pending = False
            gradient.remember(None)  # Unless a backward comes first, the next step looks closely.
        return reports

    def _look_closely(self, gradients: Sequence[Gradient]) -> tuple[bytes, int]:
        """Each gradient's code, and a digest of those that were edited."""
        if self._routine is not None:
            self._routine.hand_back()
        if self._postponed:
            for gradient in gradients:
                gradient.refuse_if_edited_while_pending()
        codes = bytes([gradient.code() for gradient in gradients])
        return codes, 0 if self._group.size == 1 else _digest_edits(gradients, codes)

    def _exchange_before_step(
        self, gradients: Sequence[Gradient], reports: list[Report], edits_differ: bool
    ) -> None:
        due, shares, anyone_idle = [], None, any(report.idle for report in reports)
        everyone = zip(*(report.codes for report in reports), strict=True)
        for gradient, codes in zip(gradients, everyone, strict=True):
            states = {code & STATE_MASK for code in codes}
            if State.PENDING not in states:
                differs = State.EDITED in states and edits_differ
                if not differs and not (State.ABSENT in states and len(states) > 1):
                    continue
                if State.SETTLED in states and State.EDITED in states and not anyone_idle:
                    raise MismatchError(
                        f"Only some replicas changed the gradient of `{gradient.name}`. Clip it on "
                        "all; inside `run`, take the parameters from the prepared model each time."
                    )
                if gradient.marks.summed:
                    raise ShoalError(
                        f"The gradient of `{gradient.name}` was set or changed differently on each "
                        "replica, and with `reduction='sum'` it is unclear what to add up. Call "
                        "`strategy.all_reduce(parameter.grad)` on gradients that you make by hand."
                    )
                shares = shares or self._ledger.for_gradients_set_by_hand()
                gradient.weigh(shares.factors[self._group.rank])
                if not any(shares.parts):
                    continue
            due.append((gradient, common_layout(codes)))
        average(self._group, STEP, due)
        if shares is not None:
            self._ledger.settled(shares)
        if not any(g.marks.pending for _, model in self.models for g in model.gradients):
            self._postponed = 0

    # ---- Both ----

    def _progress(self) -> int:
        return hash((self._postponed, self._ledger.places))

    def _compare(self, call: Call, report: Report) -> list[Report]:
        """The distinct reports of all replicas, in the same order on each."""
        note = report.pack()
        notes = self._group.all_gather_bytes(call, note)
        if notes.count(note) == len(notes):
            return [report]
        reports = [Report.unpack(other) for other in dict.fromkeys(notes)]
        if len({other.progress for other in reports}) > 1:
            self._out_of_step(call)
        return reports

    def _out_of_step(self, call: Call) -> NoReturn:
        self._group.raise_mismatch(
            f"{call.text} {self._whereabouts()}",
            "Replicas are not training on the same batches",
            "No replica may skip a batch or leave the loop alone. To sit a batch out, call "
            "`strategy.weigh(0)`; to stop early, agree on it with `strategy.any(flag)`.",
        )

    def _whereabouts(self) -> str:
        places = self._ledger.places or ([self._shares.place] if self._shares.place else [])
        return f"on {' and '.join(map(str, places))}" if places else "outside any batch loop"


def _is_differentiable(parameter: Tensor) -> bool:
    return parameter.is_floating_point() or parameter.is_complex()


def _digest_edits(gradients: Sequence[Gradient], codes: bytes) -> int:
    """Clipping leaves gradients equal and must cost no exchange; setting them by hand does not."""
    if State.EDITED not in [code & STATE_MASK for code in set(codes)]:
        return 0
    pairs = zip(gradients, codes, strict=True)
    return digest([g.parameter.grad for g, code in pairs if code & STATE_MASK == State.EDITED])
