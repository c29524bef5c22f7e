"""What the step asks of the loop in which a model trains. Each loop supplies a subclass."""

from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

from torch import Tensor

from shoal.step.gradients import GradientTable, Rows


class Scene(NamedTuple):
    """Where a loop is at a backward or a step. Replicas compare it, and their errors quote it."""

    places: tuple[Hashable, ...] = ()  # The batch that each running loop over data has come to.
    batch: Hashable = None  # The one that the latest loss came from, if that is known.
    factors: tuple[float, ...] = ()  # What each replica counted for in that loss.
    rows: float = 1  # This replica's part in it.
    input_rows: int = 0  # Of the latest forward.
    is_guess: bool = False  # The factors are right only if replicas' `input_rows` are equal.
    is_idle: bool = False  # This replica has no part in the batch, and may skip the backward.
    advice: str = ""  # For replicas that are at different `places`.

    def __str__(self) -> str:
        places = self.places or ([self.batch] if self.batch else [])
        return f"on {' and '.join(map(str, places))}" if places else "outside any batch loop"


class TrainingLoop:
    """One replica's. As it stands, it takes gradients as they come, and replicas count equally.

    The step calls these methods in the order in which they are written.
    """

    # Whether each replica has a loss of its own. If a backward or an optimizer reaches models of
    # both kinds, the step goes by this one.
    is_weighted = False
    scene = Scene()

    # ---- loss.backward() ----

    def begin_backward(self) -> None:
        pass

    def on_reached(self, table: GradientTable) -> bool:
        """A backward has come to a model. Returns whether its plain gradients can skip `weigh`."""
        return True

    def weigh(self, table: GradientTable, row: int | None, grad: Tensor) -> Tensor | None:
        """This replica's contribution, such that the plain mean over replicas is the gradient."""
        return grad

    def end_backward(self, tables: Collection[GradientTable]) -> Scene:
        """These hold gradients that are still this replica's own."""
        return self.scene

    def on_divergence(self, table: GradientTable) -> None:
        """Replicas' backwards have reached different parameters of this model."""

    def on_averaged(self, rows: Rows) -> None:
        """Every replica has just averaged these gradients."""

    # ---- optimizer.step() ----

    def wrap_closure(self, closure: Callable[[], Any], rows: Rows) -> Callable[[], Any]:
        """An optimizer's closure, made to return the whole batch's loss."""
        return closure

    def before_step(self) -> Scene:
        return self.scene

    def join_backward(self, is_counting: bool) -> None:
        """This replica is idle, and has met the others at their backward's beginning or end."""

    def weigh_by_hand(self, rows: Rows, are_different: bool) -> bool:
        """The user has set these gradients. Returns whether any replica's count for anything."""
        return True

    def before_update(self, rows: Rows) -> None:
        """These gradients are the same on every replica, and are about to be applied."""

    def after_step(self) -> None:
        pass
