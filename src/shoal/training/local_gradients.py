"""What takes the synchronous step's place when each replica applies its own gradient."""

from collections.abc import Sequence
from functools import partial

from torch import nn
from torch.optim import Optimizer

from shoal.base import compat
from shoal.training.gradients import accumulator, is_differentiable
from shoal.training.optimizer_finder import optimizer_finder
from shoal.training.replica import Replica


def keep_gradients_local(
    replica: Replica, model: nn.Module, optimizers: Sequence[Optimizer], is_asynchronous: bool
) -> list[compat.Handle]:
    """A replica with no rows, or of weight 0, adds nothing to its gradient: it might add NaN."""
    nodes = [accumulator(p) for p in model.parameters() if is_differentiable(p)]
    screen = partial(_screen, replica, is_asynchronous)
    handles: list[compat.Handle] = [node.register_prehook(screen) for node in nodes]
    handles.append(compat.attach(model, nodes))  # A node's hooks last only as long as it does.
    after_step = compat.eager(lambda *_: replica.loss_weights.on_step())
    for optimizer in optimizers:
        optimizer_finder.expect(optimizer)
        handles.append(optimizer.register_step_post_hook(after_step))
    return handles


@compat.uncompiled
def _screen(replica: Replica, is_asynchronous: bool, gradients: object) -> tuple[None] | None:
    replica.progress.is_accumulating, replica.is_asynchronous = True, is_asynchronous
    weights = replica.loss_weights
    return (None,) if weights.is_sitting_out or weights.is_idle else None
