"""Updates: the ways to get averaged gradients applied to the weights.

`Update` is the plain one, and also the interface. To add another, subclass it in a file of its own,
as `host/update.py` does, and return it from `choose_update` in `optimizers.py`.
"""

from typing import final

from torch.optim import Optimizer

from shoal.base.allocator import release_freed_memory
from shoal.compat.sharding import laid_out_like
from shoal.state.optimizers import parameters_of

# So many bytes of sharded weights are worth giving freed memory back to the system for. That also
# gives back the activations' pages, and to fault those in anew can double a step's time.
TRIM_BYTES = 48 << 20


class Update:
    """Every replica runs the user's optimizer on all of the weights.

    Each step calls `is_stale`, `target`, `begin`, torch's own step function, and `finish`. With a
    closure, `target` comes first, and the step function calls `is_stale` and `begin` through it.
    """

    def is_stale(self, optimizer: Optimizer) -> bool:
        """Whether the user has changed something that this update had planned on.

        If any replica says so, all compare their weights before `begin`.
        """
        return False

    def target(self, optimizer: Optimizer) -> Optimizer:
        """The object that torch's step function is to run on."""
        return optimizer

    def begin(self, optimizer: Optimizer, is_stale: bool) -> None:
        """Gradients are now the same on every replica, and so is `is_stale`."""

    def finish(self, optimizer: Optimizer) -> None:
        """Leave every replica with all of the new weights."""

    def invalidate(self) -> None:
        """The optimizer's parameters are no longer the ones that they were."""

    def stop(self, optimizer: Optimizer) -> None:
        """Act as the plain update from now on. Every replica calls this."""

    def release(self, optimizer: Optimizer) -> None:
        """Leave the optimizer whole and on its own, with no help from other replicas."""


@final
class ShardedUpdate(Update):
    """For a sharded model. Its work is divided already, and its memory is scarce."""

    def begin(self, optimizer: Optimizer, is_stale: bool) -> None:
        """Whole state, as from before sharding or from a file, would be right but take memory.

        Only torch's own optimizers are known to hold theirs nowhere else.
        """
        if type(optimizer).__module__.startswith("torch.optim."):
            for parameter, state in optimizer.state.items():
                state.update({name: laid_out_like(parameter, each) for name, each in state.items()})

    def finish(self, optimizer: Optimizer) -> None:
        # Gathered weights come and go, and glibc would keep more than the shards take.
        if sum(each.nbytes for each in parameters_of(optimizer) if each.is_cpu) >= TRIM_BYTES:
            release_freed_memory()
