"""Whether an optimizer holds gradients that its next step is to use."""

import weakref
from typing import final

from torch import Tensor
from torch.optim import Optimizer

from shoal import compat
from shoal.compat.sharding import is_shard
from shoal.state.optimizers import parameters_of

_WATCHED = 4  # Parameters of each optimizer. They stand for all.

_Mark = tuple[weakref.ref[Tensor], int] | None


@final
class Accumulation:
    """One optimizer's. Gradients that are newer than its last step are *fresh*.

    Fresh ones need not be meant for it: a GAN's generator leaves some in the critic after every
    step. So the loop is taken to accumulate only if the optimizer has sat out a whole `save`.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._has_stepped = self._has_sat_out = False  # Since the last `save`; and up to it.
        self._is_new = True
        self._watched: list[Tensor] = []
        self._used: list[_Mark] = []  # As the last step left them.
        self._at_save: list[_Mark] = []  # If they were fresh then.
        self._clears = False  # Whether the loop has been seen to drop fresh ones unused.
        self._zeroing_changes = 0  # How many changes in place have been seen to leave only zeros.
        self._choose()
        self._found = self.marks()  # Perhaps left by a step that came before the checkpointer.

    def on_step(self) -> None:
        self._has_stepped, self._has_sat_out = True, False
        if self._at_save:
            pairs = zip(self._at_save, self._watched, strict=True)
            self._clears = all(mark is None or mark[0]() is not p.grad for mark, p in pairs)
        if self._is_new or any(each.grad is None for each in self._watched):
            self._choose()
        self._used, self._at_save, self._is_new = self.marks(), [], False

    def on_save(self) -> None:
        self._has_sat_out, self._has_stepped = not self._has_stepped, False
        marks = self.marks()
        self._at_save = marks if any(marks) and marks != self._used else []

    def is_under_way(self) -> bool:
        return self._has_sat_out and self.marks() != self._found and self.has_fresh_gradients()

    def marks(self) -> list[_Mark]:
        """They change with every backward that reaches it."""
        gradients = [each.grad for each in self._watched]
        return [None if g is None else (_Reference(g), compat.version(g)) for g in gradients]

    def has_fresh_gradients(self) -> bool:
        """This may wait for a GPU, since gradients that were zeroed in place do not count."""
        if self._clears and not self._has_sat_out:
            return False
        zeroed = 0
        for now, used, parameter in zip(self.marks(), self._used, self._watched, strict=True):
            changes = now[1] - used[1] if now and used and now[0] == used[0] else -1
            if now and changes not in (0, self._zeroing_changes):
                if _is_nonzero(parameter.grad):
                    return True
                zeroed = max(zeroed, changes)
        self._zeroing_changes = zeroed or self._zeroing_changes
        return False

    def _choose(self) -> None:
        parameters = [each for each in parameters_of(self.optimizer) if each.requires_grad]
        parameters = [each for each in parameters if each.grad is not None] or parameters
        self._watched = parameters[:: -max(1, len(parameters) // _WATCHED)]
        self._used = [None] * len(self._watched)


class _Reference(weakref.ref[Tensor]):
    """It compares by identity, where a plain one would compare the tensors' values."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Reference) and self() is other() is not None

    __hash__ = None  # type: ignore[assignment]


def _is_nonzero(gradient: Tensor | None) -> bool:
    if gradient is None or gradient.is_sparse or is_shard(gradient):  # One shard says too little.
        return gradient is not None
    return bool(gradient.any())
