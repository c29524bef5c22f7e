"""Stopping a job whose result Shoal has seen to be wrong, unless its author says it is meant."""

from typing import Literal, get_args

from shoal.base.errors import ShoalError

Kind = Literal[
    # In the data
    "different_items",
    "dropped_rows",
    "time_first",
    # In training
    "drift",
    "dropped_gradients",
    "local_gradients",
    "overwritten_updates",
    "own_draws",
    "repeated_rollouts",
    "same_rows",
    "stock_trainer",
    "unprepared_parameters",
    # In resuming
    "changed_batch",
    "lost_state",
    "restarted_loop",
]

_allowed: set[str] = set()


def allow(*kinds: Kind) -> None:
    """Say that the script means to do what Shoal would refuse, as in `shoal.allow("drift")`.

    Each such error names its kind. Every replica calls this, before the code concerned. It holds
    for the rest of the process, and the job then goes on with no message.
    """
    if unknown := [kind for kind in kinds if kind not in get_args(Kind)]:
        known = ", ".join(map(repr, get_args(Kind)))
        raise ValueError(f"There is no kind {unknown[0]!r} to allow. The kinds are {known}.")
    _allowed.update(kinds)


def is_allowed(kind: Kind) -> bool:
    return kind in _allowed


def refuse(kind: Kind, message: str, error: type[ShoalError] = ShoalError) -> None:
    """Raise `error` with `message`, which ends with the repair, unless `kind` is allowed.

    Where only some replicas see the fault, the others raise `ReplicaLostError` when those end.
    """
    if not is_allowed(kind):
        raise error(f'{message} If this is meant, call `shoal.allow("{kind}")` first.')
