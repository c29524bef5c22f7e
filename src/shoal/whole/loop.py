"""The whole-batch loop's part in the step."""

from typing import final

from torch import Tensor

from shoal.base.refusals import is_allowed, refuse
from shoal.groups.group import Group
from shoal.step.comparing import COMPARING, differing_tensors, who_differs
from shoal.step.gradients import GradientTable, Rows
from shoal.step.loop import Scene, TrainingLoop
from shoal.step.samples import DIFFERENT_LOSSES, Samples
from shoal.whole.boundary import as_plain

_EDITED = (
    "The gradient of `{}` was set or changed by hand, and now differs between {}. Their mean is "
    "not one process's gradient: noise in it would shrink. Change gradients in the same way on "
    "every replica, and seed any generator alike."
)


@final
class WholeBatchLoop(TrainingLoop):
    """Gradients need no weights: each was scaled as it entered a row-wise module."""

    def __init__(self, group: Group, samples: Samples) -> None:
        self._group = group
        self._samples = samples

    def on_rows(self, rows: int) -> None:
        """A module is about to run on this replica's `rows` of a batch."""
        if rows != self.scene.rows:
            self.scene = Scene(rows=rows)

    def on_reached(self, table: GradientTable) -> bool:
        return not self._samples.wants_gradient

    def weigh(self, table: GradientTable, row: int | None, grad: Tensor) -> Tensor:
        if self._samples.wants_gradient and row is not None:
            self._samples.wants_gradient = False
            if grad.is_cpu:  # A GPU's kernels need not give the same sums twice.
                subject = DIFFERENT_LOSSES, f"the gradient of `{table.names[row]}`"
                self._samples.add_among(subject, [grad])
        return grad if type(grad) is Tensor else as_plain(grad, "a parameter's gradient")

    def weigh_by_hand(self, rows: Rows, are_different: bool) -> bool:
        """They are averaged, which is right only if they differ by rounding."""
        if are_different and not is_allowed("local_gradients"):
            for table in rows:
                grads = {(table.names[row], row): table.parameters[row].grad for row in rows[table]}
                present = {key: grad for key, grad in grads.items() if grad is not None}
                for key, who, forms in differing_tensors(self._group, COMPARING, present):
                    if forms or who_differs(self._group, present[key]):
                        refuse("local_gradients", _EDITED.format(key[0], who))
        return True
