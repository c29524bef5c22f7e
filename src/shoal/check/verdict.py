"""The runs of a check, in order, and what their logs amount to."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from shoal.check.comparison import AS_LARGE, Difference, coarsest
from shoal.check.diagnosis import Evidence, diagnose, trained_on_other_rows
from shoal.check.records import RATES, Log, Role, Run, read_logs

AGREES, DIFFERS, NOT_JUDGED = 0, 1, 2


class Judgement(NamedTuple):
    exit_code: int
    paragraphs: Sequence[str]

    def with_remark(self, remark: str) -> "Judgement":
        return Judgement(self.exit_code, [*self.paragraphs, remark])


def judge(
    execute: Callable[[Run], str], folder: Path, size: int, steps: int, run_on: float = 0.0
) -> Judgement:
    """`execute` runs the script with a `Probe` in each process, and returns its failure or ""."""
    first = Run(folder, "reference", 1, steps, batch_factor=size)
    verdict = _compare(execute, first, size)
    if read_logs(first)[0].has_batch_per_replica:
        verdict = verdict.with_remark(_WHOLE_BATCH.format(size))
        # A script that divides its batch size by the replicas already has the same in both runs.
        if verdict.exit_code == DIFFERS:
            again = _compare(execute, _afresh(first, "own-batch")._replace(batch_factor=1), size)
            verdict = again if again.exit_code == AGREES else verdict
    if verdict.exit_code != AGREES:
        return verdict

    # The seeds that make runs comparable also hide what a real job would stop at.
    failure = execute(last := Run(folder, "unchanged", size, steps, run_on=run_on))
    logs = read_logs(last)
    if failure and not all(log.is_done for log in logs):  # Or it came from their being stopped.
        return not_judged(_REFUSED.format(size, failure))
    if obstacle := _obstacle(logs):
        return not_judged(obstacle)
    if not any(log.is_done for log in logs):
        return verdict
    later = f" and {run_on:g} s more" * (run_on > 0)
    return verdict.with_remark(_STOPPED.format(_steps(steps), later))


def _afresh(reference: Run, name: str) -> Run:
    for path in reference.folder.rglob("*.safetensors"):
        path.unlink()
    (reference.folder / name).mkdir()
    return reference._replace(folder=reference.folder / name)


def _compare(execute: Callable[[Run], str], first: Run, size: int) -> Judgement:
    steps = first.steps

    def run(role: Role, processes: int, steps: int, where: str) -> tuple[list[Log], str]:
        """Its logs; and why it cannot be judged, or ""."""
        factor = first.batch_factor if processes == 1 else 1
        run = first._replace(role=role, size=processes, steps=steps, batch_factor=factor)
        failure, logs = execute(run), read_logs(run)
        return logs, _obstacle(logs) or (failure and f"On {where} the script {failure}")

    (reference,), problem = run("reference", 1, steps, "one process")
    if problem := problem or _emptiness(reference):
        return not_judged(problem)
    count = len(reference.steps)
    logs, problem = run("replicas", size, max(steps, count), f"{size} replicas")
    if (found := _first_difference(reference, logs)) is None:
        if problem:
            return not_judged(problem)
        if (taken := min(len(log.steps) for log in logs)) != count:
            return Judgement(DIFFERS, [_OTHER_STEPS.format(size, _steps(taken), _steps(count))])
        precision = coarsest(*(step.precision for step in reference.steps))
        agreement = (
            f"Same: over {_steps(count)}{', which is all that it takes' if count < steps else ''}, "
            f"{size} replicas have one process's gradients, weights and buffers, to {precision} "
            "rounding."
        )
        agreement += _IDLE * bool(reference.idle_optimizers and reference.is_done)
        return Judgement(AGREES, [agreement, _division(reference, logs)])

    number, evidence = found
    if first.allows_autocast and reference.uses_autocast:
        # In half precision, a deep network's rounding can be as large as a fault.
        exact = _compare(execute, _afresh(first, "exact")._replace(allows_autocast=False), size)
        return exact.with_remark(_WITHOUT_AUTOCAST.format(_describe(evidence.difference)))
    (control,), problem = run("control", 1, number, "one process, the second time,")
    if problem:
        return not_judged(problem)
    own = [each for step in control.steps for each in step.differences]
    if alike := [each for each in own if _is_as_large(each, evidence.difference)]:
        return not_judged(_UNSTEADY.format(_describe(alike[0])))
    if trained_on_other_rows(evidence):
        return not_judged(_OTHER_ROWS.format(number))
    headline = (
        f"Different: at step {number} on {size} replicas, {_describe(evidence.difference)}. "
        f"{_others(evidence)}"
    )
    cause = f"Likely cause: {diagnose(evidence)}"
    return Judgement(DIFFERS, [headline.rstrip(), cause, _division(reference, logs)])


def _obstacle(logs: Sequence[Log]) -> str:
    return next((log.obstacle for log in logs if log.obstacle), "")


def _divided_share(reference: Log, logs: Sequence[Log]) -> float:
    """From 0, if every replica does all that one process does, to 1, if each does only its part."""
    count, size = min(len(log.steps) for log in (reference, *logs)), len(logs)
    whole, *parts = (sum(step.work for step in log.steps[:count]) for log in (reference, *logs))
    done = min(sum(parts) / size / whole, 1.0) if whole else 0.0  # By one, of the whole.
    if (distributed := logs[0].divided_share) is not None:
        return distributed * (1 - done)
    return min((1 - done) * size / (size - 1), 1.0) if whole else 0.0


def _division(reference: Log, logs: Sequence[Log]) -> str:
    share, chief = _divided_share(reference, logs), logs[0]
    if chief.divided_share is not None:
        advice = "Distribute every model, and see `strategy.explain(model)` for the rest."
    elif chief.is_prepared:
        advice = (
            "Take the batches from `strategy.distribute_dataset(loader)`, or use "
            "`model = shoal.distribute(model)` in place of `prepare`."
        )
    else:
        advice = "No model was given to Shoal. Add `model = shoal.distribute(model)`."
    if share < 0.005:
        return f"None of the work is divided: every replica does all of it. {advice}"
    return f"{share:.0%} of the work is divided among the replicas.{f' {advice}' * (share < 0.75)}"


def _emptiness(reference: Log) -> str:
    if not reference.steps:
        return (
            "The script ended without an optimizer step. Give it the arguments with which it "
            "trains. A step is a call of `step()` on a `torch.optim.Optimizer`, or a change of a "
            "module's weights after a backward."
        )
    if not any(step.has_gradient for step in reference.steps):
        return (
            f"On one process every gradient is zero or missing for {_steps(len(reference.steps))}, "
            "so agreeing would prove nothing. See that `backward` reaches the optimizer's weights."
        )
    return ""


def _first_difference(reference: Log, logs: Sequence[Log]) -> tuple[int, Evidence] | None:
    columns = zip(reference.steps, *(log.steps for log in logs), strict=False)
    for number, (expected, *steps) in enumerate(columns, 1):
        if differences := [each for step in steps for each in step.differences]:
            # Gradients come before the weights and buffers of the same step.
            first = min(differences, key=lambda each: each.kind != "gradient")
            return number, Evidence(first, expected, steps, logs[0])
    return None


def _is_as_large(own: Difference, found: Difference) -> bool:
    """One that is within the tolerance explains only one that is not far outside it."""
    is_notable = own.excess >= min(AS_LARGE * found.excess, 1)
    return is_notable and own.size >= AS_LARGE * min(found.size, 1)


def _describe(difference: Difference) -> str:
    subject = f"{'the gradient of ' * (difference.kind == 'gradient')}`{difference.name}`"
    size = difference.size
    percentage = f"{size:.0%}" if size >= 0.1 else f"{100 * size:.2g}%"
    return f"{subject} {difference.remark or f'is off by {percentage} of its norm'}"


def _others(evidence: Evidence) -> str:
    names = {each.name for step in evidence.replicas for each in step.differences}
    count = len(names - {evidence.difference.name, RATES})
    return f"{count} more {'tensor differs' if count == 1 else 'tensors differ'}." if count else ""


def _steps(count: int) -> str:
    return f"{count} step{'s' * (count != 1)}"


def not_judged(problem: str) -> Judgement:
    return Judgement(NOT_JUDGED, [f"Could not judge. {problem}"])


_OTHER_STEPS = (
    "Different: on {} replicas the script ends after {}, and one process takes {}. Likely cause: "
    "the data is cut up twice, as by a `DistributedSampler`. Give every replica the whole loader."
)
_WHOLE_BATCH = (
    "One process was given the replicas' whole batch: {} times the per-device batch size."
)
_IDLE = " An optimizer had not stepped by then. To cover what it trains, raise --steps."
_STOPPED = "As under `shoal run`, it ran for {}{} with no error. The rest of it was not run."
_REFUSED = (
    "The compared steps agree, but `shoal run -n {}` would fail.\nRun that way, the script {}"
)
_WITHOUT_AUTOCAST = "That is with autocast off, since under it {}, which rounding alone can cause."
_UNSTEADY = (
    "Two runs on one process differ too: {}. Either the script draws from a source that the check "
    "cannot seed, such as the clock, so give it a fixed seed; or it blows up rounding, so check it "
    "in float64."
)
_OTHER_ROWS = (
    "At step {} the replicas' shares do not add up to the batch that one process gave its model. "
    "Each may shuffle its own data, draw from a generator of its own, or scale its rows by their "
    "statistics. Turn that off for the check, or use `model = shoal.distribute(model)`."
)
