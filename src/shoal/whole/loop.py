"""The whole-batch loop's part in the step."""

from typing import final

from torch import Tensor

from shoal.step.dropped_gradients import DroppedGradients
from shoal.step.gradients import GradientTable
from shoal.step.loop import Scene, TrainingLoop
from shoal.step.samples import DIFFERENT_LOSSES, Samples
from shoal.whole.boundary import as_plain


@final
class WholeBatchLoop(TrainingLoop):
    """Gradients need no weights: each was scaled as it entered a row-wise module."""

    def __init__(self, samples: Samples, dropped_gradients: DroppedGradients) -> None:
        self._samples = samples
        self._dropped_gradients = dropped_gradients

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

    def after_step(self) -> None:
        self._dropped_gradients.begin_step()
