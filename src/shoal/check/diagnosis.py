"""The likely cause of a difference, from what the runs saw at the step where it arose."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from shoal.check.comparison import Difference
from shoal.check.records import RATES, Batch, Log, Step

_ONE_LINE = "use `model = shoal.distribute(model)` in place of `prepare` and `distribute_dataset`"


@dataclass(frozen=True)
class Evidence:
    """One step, at which the replicas differ from the reference."""

    difference: Difference
    reference: Step
    replicas: Sequence[Step]
    log: Log  # The chief's.

    @property
    def batches(self) -> list[Batch]:
        """Each replica's, if every process has shown one."""
        found = [step.batch for step in self.replicas if step.batch and step.batch.shape]
        is_known = self.reference.batch and self.reference.batch.shape and self.log.is_prepared
        return found if is_known and len(found) == len(self.replicas) else []

    @property
    def ratio(self) -> float | None:
        """Of the replicas' gradients to the reference's, if most are multiples of those."""
        gradients = [each for each in self.replicas[0].differences if each.kind == "gradient"]
        ratios = [each.ratio for each in gradients if each.ratio is not None]
        return median(ratios) if 2 * len(ratios) > len(gradients) else None


def trained_on_other_rows(evidence: Evidence) -> bool:
    """Whether shares that have the shape of the reference's batch hold other values than it."""
    batches, whole = evidence.batches, evidence.reference.batch
    if not batches or whole is None or _have_same_rows(evidence):
        return False
    if any(batch.shape[1:] != whole.shape[1:] for batch in batches):
        return False
    is_as_many = sum(batch.shape[0] for batch in batches) == whole.shape[0]
    magnitude = sum(batch.magnitude for batch in batches)
    tolerance = 1e-3 if evidence.reference.precision in ("bfloat16", "float16") else 1e-5
    return is_as_many and not math.isclose(magnitude, whole.magnitude, rel_tol=tolerance)


def diagnose(evidence: Evidence) -> str:
    """The cause and its repair. Causes that leave the surest traces come first."""
    causes = (_never_given, _local_batch_norm, _vouched, _update, _data, _scale, _uneven_counts)
    return next(filter(None, (cause(evidence) for cause in causes)), None) or _fallback(evidence)


def _never_given(evidence: Evidence) -> str | None:
    if evidence.difference.name not in evidence.replicas[0].unmanaged:
        return None
    return (
        "its model was never given to Shoal, so each replica trains its own. Pass every model that "
        "trains to `shoal.distribute`, or in the per-replica loop to `strategy.prepare`."
    )


def _local_batch_norm(evidence: Evidence) -> str | None:
    if not evidence.log.has_local_batch_norm:
        return None
    return (
        "with `global_batch_norm=False`, BatchNorm sees only a replica's own rows. Leave that "
        "option out."
    )


def _vouched(evidence: Evidence) -> str | None:
    if not evidence.log.vouched:
        return None
    return (
        f"`row_wise` names {' and '.join(evidence.log.vouched)}, and Shoal took that on trust. If "
        "such a module mixes rows, or keeps anything of them, leave its class out."
    )


def _update(evidence: Evidence) -> str | None:
    ours, theirs = evidence.replicas[0].learning_rates, evidence.reference.learning_rates
    if evidence.difference.kind == "gradient":
        return None
    if (
        evidence.difference.kind == "weight" or evidence.difference.name == RATES
    ) and ours != theirs:
        return (
            f"the learning rate is {_listed(ours)} on the replicas and {_listed(theirs)} on one "
            "process. The batch is the same in both, so do not scale the rate by the replicas."
        )
    if not evidence.log.is_prepared:
        return None
    return (
        "the gradients agree, so the script or a layer sets it from a replica's own rows, as a "
        f"moving average or a codebook does. To let that code see the whole batch, {_ONE_LINE}."
    )


def _have_same_rows(evidence: Evidence) -> bool:
    return len({batch.digest for batch in evidence.batches}) == 1


def _data(evidence: Evidence) -> str | None:
    batches, whole = evidence.batches, evidence.reference.batch
    if not batches or whole is None:
        return None
    repair = (
        "Give one loader of the whole batch to `strategy.distribute_dataset`, or use "
        "`model = shoal.distribute(model)` in place of `prepare`."
    )
    if _have_same_rows(evidence):
        is_whole = batches[0].digest == whole.digest  # Then it is slow, but need not be wrong.
        if is_whole and not evidence.log.sums_loss:
            return None
        return f"all replicas train on the same rows. {repair}"
    if all(batch.shape == whole.shape for batch in batches):
        return (
            f"each replica takes a batch as large as one process's, so a step has {len(batches)} "
            f"times the rows. {repair}"
        )
    return None


def _scale(evidence: Evidence) -> str | None:
    ratio, size = evidence.ratio, len(evidence.replicas)
    if ratio is None or not evidence.log.is_prepared:
        return None
    if math.isclose(ratio, 1 / size, rel_tol=0.2):  # Uneven shares move it a little.
        return (
            f"the gradients are about 1/{size} of one process's, so the loss is a sum over rows, "
            "or is divided by a fixed number. Give `prepare` "
            f'`algorithm=shoal.SynchronousSGD(reduction="sum")`, or {_ONE_LINE}.'
        )
    if math.isclose(ratio, size, rel_tol=0.2):
        return (
            f"the gradients are about {size} times one process's. Shoal averages them, so do not "
            'multiply the loss by the replicas, and use `reduction="sum"` only for a summed loss.'
        )
    return None


def _uneven_counts(evidence: Evidence) -> str | None:
    """A mean whose denominators add up to the reference's, but are not in proportion to rows."""
    steps, batches = evidence.replicas, evidence.batches
    if not batches or steps[0].is_weighed:
        return None
    rows = [batch.shape[0] for batch in batches]
    columns = zip(evidence.reference.denominators, *(s.denominators for s in steps), strict=False)
    for total, *counts in columns:
        is_even = all(
            math.isclose(count * sum(rows), total * own, rel_tol=1e-4)
            for count, own in zip(counts, rows, strict=True)
        )
        if math.isclose(sum(counts), total, rel_tol=1e-2) and not is_even:
            return (
                f"the loss is a mean over tokens or weighted targets, of which replicas have "
                f"{_listed(counts)}, but they are weighted by their rows. Call "
                f"`strategy.weigh(count)` before `backward`, or {_ONE_LINE}."
            )
    return None


def _fallback(evidence: Evidence) -> str:
    if evidence.log.is_prepared:
        return (
            "the loss or the model couples rows, as a contrastive loss, a batch statistic or a "
            "recurrence over padding does, and each replica sees only its own. No weight can mend "
            f"that: {_ONE_LINE}."
        )
    return (
        "in the whole-batch loop every replica must run the one-process script. Look for code that "
        "depends on the rank or the number of replicas, such as a `DistributedSampler`. If there "
        "is none, `strategy.explain(model)` shows what was divided, and the fault is Shoal's."
    )


def _listed(numbers: Sequence[float]) -> str:
    return ", ".join(f"{number:g}" for number in numbers)
