"""Updates: the ways to get averaged gradients applied to the weights.

`Update` is the plain one, and also the interface. To add another, subclass it in a file of its own,
as `host/update.py` does, and return it from `choose_update` in `optimizers.py`.
"""

from torch.optim import Optimizer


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
