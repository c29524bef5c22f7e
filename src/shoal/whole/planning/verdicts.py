"""What trials have found of one module, and when it must have another."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import le
from typing import Any, final

from shoal.base.errors import ShoalError
from shoal.whole.context import Context
from shoal.whole.form import FormWatch
from shoal.whole.plan import Plan
from shoal.whole.trial import lengths
from shoal.whole.trial.refusals import DoesNotFit, Inconclusive, MixesRows, NotRowWise
from shoal.whole.trial.runs import Subject
from shoal.whole.trial.together import try_together

Key = tuple[Hashable, ...]  # The name of a way to divide, and then all that a verdict rests on.
Extent = Callable[[], tuple[Sequence[int], Sequence[int]]]  # A call's least and greatest lengths.

_ALWAYS_CHANGING = Plan("has attributes or arguments that change too often to try each")
_MIXES_NOW = (
    "Shoal has divided {} among replicas, but now finds that it {}. So recent steps may not have "
    "been one process's. Put what turns this on in an attribute or an argument of the module, and "
    "resume from an earlier checkpoint."
)
_FIRST_TRIALS, _CALLS_A_TRIAL = 16, 32
_FIRST_RETRIAL, _NEVER = 16, 1 << 62  # In uses of a verdict.


@dataclass
class Verdict:
    """A plan, and what says when to try the module again."""

    plan: Plan
    next_trial: int = _NEVER
    is_misfit: bool = False  # The module raised, so perhaps its arguments were cut wrongly.
    uses: int = 0
    least: tuple[int, ...] = ()  # Of each of the lengths that it was tried with.
    most: tuple[int, ...] = ()

    def covers(self, least: Sequence[int], most: Sequence[int]) -> bool:
        return bool(self.most) and all(map(le, self.least, least)) and all(map(le, most, self.most))

    def extend(self, least: Sequence[int], most: Sequence[int]) -> None:
        self.least = (*map(min, self.least or least, least),)
        self.most = (*map(max, self.most or most, most),)

    def allow_growth(self, lengths: Sequence[int]) -> None:
        """Those that have grown may double before the next trial. A cache grows at every call."""
        self.most = tuple(
            2 * new if new > old else old for old, new in zip(self.most, lengths, strict=False)
        )


@final
class Verdicts:
    """One module's. Trials are collective, so every replica must ask for the same verdicts.

    Each way has its own budget of trials, so that none starves another.
    """

    def __init__(self, name: str, context: Context, form: FormWatch) -> None:
        self.calls = 0  # The module's, which earn it more trials.
        self._name = name
        self._context = context
        self._form = form
        self._known: dict[Key, list[Verdict]] = {}  # Several, if code goes by shapes.
        self._trials = Counter[Hashable]()
        self._untried: dict[Hashable, Plan] = {}  # A way's plan once it has had all its trials.

    def recall(self, key: Key, values: Sequence[Any] = ()) -> Verdict | None:
        """Given the arguments' `values`, it is one whose code took the same branches."""
        for verdict in self._known.get(key, ()):
            if not values or lengths.holds(verdict.plan.conditions, lengths.TWICE, values):
                return verdict
        return None

    def settle(
        self,
        key: Key,
        verdict: Verdict | None,
        trial: Callable[[], Plan],
        is_replay: bool,
        extent: Extent | None = None,
        is_free: bool = False,
    ) -> Verdict:
        """The verdict for this call, given the one that was recalled.

        The `trial` is held if there was none, on lengths beyond those tried, and now and then in
        case a kernel has changed. Unless it `is_free`, the way must have a trial left.
        """
        is_beyond = verdict is None
        if verdict and extent and verdict.plan.goes_by_shape and not verdict.plan.is_vouched:
            is_beyond = not verdict.covers(*extent())
        if is_due := verdict is not None and verdict.uses >= verdict.next_trial and not is_replay:
            verdict.next_trial += min(7 * verdict.next_trial, 4096)
        way, budget = key[0], _FIRST_TRIALS + self.calls // _CALLS_A_TRIAL
        if (is_beyond or is_due) and (is_free or self._trials[way] < budget):
            self._trials[way] += 1
            try:
                verdict = self._try(key, verdict, trial, is_beyond)
            except Inconclusive as refusal:  # As when the optimizer's state has taken the room.
                if is_beyond:
                    self._untried[way] = refusal.plan()
                    return Verdict(self._untried[way], next_trial=0)
        elif is_beyond:
            return Verdict(self._untried.get(way, _ALWAYS_CHANGING))
        assert verdict is not None
        if extent and verdict.plan.goes_by_shape:
            verdict.extend(*extent())
        verdict.uses += not is_replay
        return verdict

    def agree(self, judge: Callable[[], Plan], subjects: Sequence[Subject]) -> Plan:
        """A plan holds only if every replica's `judge` finds it. Raises `NotRowWise`."""
        plan = try_together(self._context, self._name, judge)
        for subject in subjects:
            self._form.learn(subject.variables, subject.objects)
        return plan

    def _try(
        self, key: Key, old: Verdict | None, trial: Callable[[], Plan], is_beyond: bool
    ) -> Verdict:
        try:
            plan, is_misfit = trial(), False
            if old and (plan.outputs, plan.results) != (old.plan.outputs, old.plan.results):
                raise NotRowWise("returns other things for other shapes")
        except Inconclusive:
            raise
        except NotRowWise as refusal:
            # Other rows or shapes may give no evidence for it, yet none against the earlier steps.
            if (
                old
                and type(refusal) is MixesRows
                and not (is_beyond or old.plan.has_dynamic_shapes)
            ):
                raise ShoalError(_MIXES_NOW.format(self._name, refusal)) from None
            plan, is_misfit = refusal.plan(), type(refusal) is DoesNotFit
        verdict = old or Verdict(plan, _FIRST_RETRIAL, is_misfit)
        if old is None:
            self._known.setdefault(key, []).append(verdict)
        verdict.plan = plan
        if plan.reason or plan.is_vouched:
            verdict.next_trial = _NEVER
        return verdict
