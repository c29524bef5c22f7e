"""Shoal's exceptions, and the wording that their messages share."""

import inspect
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

_LIBRARIES = ("shoal.", "torch.", "contextlib")


class ShoalError(RuntimeError):
    """The base of every failure of a job. Bad arguments raise `ValueError` or `TypeError`."""


class MismatchError(ShoalError):
    """Replicas disagree about something that they must agree on."""


class ReplicaLostError(ShoalError):
    """A replica died, failed or left while it was needed."""


class StallError(ShoalError):
    """A replica did not arrive within the timeout."""


class LoadingError(ShoalError):
    """Another replica could not load its rows of a batch."""


class CheckpointError(ShoalError):
    """A checkpoint cannot be written, is damaged, or does not fit what it is to be loaded into."""


class FolderTakenError(CheckpointError):
    """The folder is another run's. A restart would resume from that run, so none is made."""


class NotResumedError(CheckpointError):
    """The script has started again without what it had saved. Another restart would do the same."""


class StoreError(ShoalError):
    """The peer store cannot give what was asked for."""


class ShoalWarning(UserWarning):
    """The category of all of Shoal's warnings."""


def warn(message: str) -> None:
    """Give a `ShoalWarning` that points at the innermost line outside Shoal and torch."""
    level, frame = 2, inspect.currentframe().f_back  # type: ignore[union-attr]
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, ShoalWarning, stacklevel=level)


def warn_on_chief(message: str, rank: int) -> None:
    """Every replica warns, so that a filter acts on all alike, but only the chief's is shown."""
    if rank:
        warnings.filterwarnings("ignore", re.escape(message), ShoalWarning, append=True)
    warn(message)


def name_replicas(ids: Iterable[int]) -> str:
    """Word a set of ids: "replica 3", or "replicas 0-2, 5"."""
    ordered = sorted(set(ids))
    runs = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in pairs)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"replica{'' if len(ordered) == 1 else 's'} {', '.join(runs)}"


def holders(values: Mapping[int, object] | list[Any]) -> dict[str, str]:
    """Map each distinct value, as text, to the wording of the replicas that hold it."""
    ids: dict[str, list[int]] = {}
    for replica, value in values.items() if isinstance(values, Mapping) else enumerate(values):
        ids.setdefault(str(value), []).append(replica)
    return {value: name_replicas(replicas) for value, replicas in ids.items()}


def contrast(values: Iterable[object]) -> str:
    """Word one value a replica: "100 on replicas 0-2 and 99 on replica 3"."""
    return " and ".join(f"{value} on {who}" for value, who in holders(list(values)).items())


def first_difference(everyone: Sequence[Mapping[str, object]]) -> str | None:
    """Given each replica's facts by name, word the first that differs: "`lr` is 1 on ..."."""
    for name in {name: None for facts in everyone for name in facts}:
        values = [str(facts.get(name, "missing")) for facts in everyone]
        if len(set(values)) > 1:
            return f"{name} is {contrast(values)}"
    return None
