"""The likely cause of a difference, from what the runs saw at the step where it arose."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from shoal.check.comparison import Difference
from shoal.check.records import RATES, Batch, Log, Step

_ONE_LINE = "use `model = shoal.distribute(model)` in place of `prepare` and `distribute_dataset`"
_ONE_LOADER = (
    "Give one loader of the whole batch to `strategy.distribute_dataset`, or use "
    "`model = shoal.distribute(model)` in place of `prepare`."
)
_COUPLED = (
    "the loss or the model couples rows, as a contrastive loss, a batch statistic or a recurrence "
    f"over padding does, and each replica sees only its own. No weight can mend that: {_ONE_LINE}."
)


@dataclass(frozen=True)
class Evidence:
    """One step, at which the replicas differ from the reference."""

    difference: Difference
    reference: Step
    replicas: Sequence[Step]
    log: Log  # The chief's.

    @property
    def batches(self) -> list[Batch]:
        """The reference's and then each replica's, if every process has shown one."""
        found = [s.batch for s in (self.reference, *self.replicas) if s.batch and s.batch.shape]
        return found if self.log.is_prepared and len(found) > len(self.replicas) else []


def trained_on_other_rows(evidence: Evidence) -> bool:
    """Whether shares that have the shape of the reference's batch hold other values than it."""
    if not evidence.batches:
        return False
    whole, *shares = evidence.batches
    if _are_same(shares) or any(share.shape[1:] != whole.shape[1:] for share in shares):
        return False
    is_as_many = sum(share.shape[0] for share in shares) == whole.shape[0]
    magnitude = sum(share.magnitude for share in shares)
    tolerance = 1e-3 if evidence.reference.precision in ("bfloat16", "float16") else 1e-5
    return is_as_many and not math.isclose(magnitude, whole.magnitude, rel_tol=tolerance)


def diagnose(evidence: Evidence) -> str:
    """The cause and its repair. Causes that leave the surest traces come first."""
    difference, chief, log = evidence.difference, evidence.replicas[0], evidence.log
    if difference.name in chief.unmanaged:
        return (
            "its model was never given to Shoal, so each replica trains its own. Pass every model "
            "that trains to `shoal.distribute`, or in the per-replica loop to `strategy.prepare`."
        )
    if log.has_local_batch_norm:
        return (
            "with `global_batch_norm=False`, BatchNorm sees only a replica's own rows. Leave that "
            "option out."
        )
    if log.vouched:
        return (
            f"`row_wise` names {' and '.join(log.vouched)}, and Shoal took that on trust. If such "
            "a module mixes rows, or keeps anything of them, leave its class out."
        )
    ours, theirs = chief.learning_rates, evidence.reference.learning_rates
    if (difference.kind == "weight" or difference.name == RATES) and ours != theirs:
        return (
            f"the learning rate is {_listed(ours)} on the replicas and {_listed(theirs)} on one "
            "process. The batch is the same in both, so do not scale the rate by the replicas."
        )
    if not log.is_prepared:
        return (
            "in the whole-batch loop every replica must run the one-process script. Look for code "
            "that depends on the rank or the number of replicas, such as a `DistributedSampler`. "
            "If there is none, `strategy.explain(model)` shows what was divided, and the fault is "
            "Shoal's."
        )
    if difference.kind != "gradient":
        return (
            "the gradients agree, so the script or a layer sets it from a replica's own rows, as a "
            f"moving average or a codebook does. To let that code see the whole batch, {_ONE_LINE}."
        )
    return _data(evidence) or _scale(evidence) or _uneven_counts(evidence) or _COUPLED


def _data(evidence: Evidence) -> str | None:
    if not evidence.batches:
        return None
    whole, *shares = evidence.batches
    if _are_same(shares):
        is_only_slow = shares[0].digest == whole.digest and not evidence.log.sums_loss
        return None if is_only_slow else f"all replicas train on the same rows. {_ONE_LOADER}"
    if all(share.shape == whole.shape for share in shares):
        return (
            f"each replica takes a batch as large as one process's, so a step has {len(shares)} "
            f"times the rows. {_ONE_LOADER}"
        )
    return None


def _scale(evidence: Evidence) -> str | None:
    """Most gradients may be multiples of the reference's."""
    gradients = [each for each in evidence.replicas[0].differences if each.kind == "gradient"]
    ratios = [each.ratio for each in gradients if each.ratio is not None]
    ratio, size = median(ratios) if 2 * len(ratios) > len(gradients) else 0, len(evidence.replicas)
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
    steps, rows = evidence.replicas, [share.shape[0] for share in evidence.batches[1:]]
    if not rows or steps[0].is_weighed:
        return None
    columns = zip(evidence.reference.denominators, *(s.denominators for s in steps), strict=False)
    for total, *counts in columns:
        pairs = zip(counts, rows, strict=True)
        is_even = all(math.isclose(n * sum(rows), total * own, rel_tol=1e-4) for n, own in pairs)
        if math.isclose(sum(counts), total, rel_tol=1e-2) and not is_even:
            return (
                f"the loss is a mean over tokens or weighted targets, of which replicas have "
                f"{_listed(counts)}, but they are weighted by their rows. Call "
                f"`strategy.weigh(count)` before `backward`, or {_ONE_LINE}."
            )
    return None


def _are_same(batches: Sequence[Batch]) -> bool:
    return len({batch.digest for batch in batches}) == 1


def _listed(numbers: Sequence[float]) -> str:
    return ", ".join(f"{number:g}" for number in numbers)
