"""What every way of dividing a module's call is given, and what it answers."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import nn

from shoal.data.splitting import share_sizes
from shoal.whole.boundary import Observer
from shoal.whole.context import Context
from shoal.whole.divisions.batch import Level, level_of_rows, shares_by_work
from shoal.whole.form import FormWatch
from shoal.whole.plan import Plan
from shoal.whole.planning.verdicts import Verdicts
from shoal.whole.report import Report
from shoal.whole.split.communicator import Sizes
from shoal.whole.trial.runs import Roles

_MOST_REMEMBERED = 256


class Site(NamedTuple):
    """A module of a distributed model."""

    name: str
    module: nn.Module
    forward: Callable[[Any, Any], Any]  # On this replica's rows, given arguments and keywords.
    form: FormWatch
    roles: Roles
    verdicts: Verdicts
    context: Context
    report: Report
    observer: Observer

    def shares(self, rows: int, work: Sequence[Level] = (), least: int = 1) -> Sizes:
        """How many of the `rows` each replica takes, in order: equal numbers, or equal `work`."""
        if not work:
            return share_sizes(rows, self.context.communicator.size)
        return shares_by_work([level_of_rows(rows), *work], self.context.communicator.size, least)


class Request(NamedTuple):
    """One call of it."""

    call: Any  # The arguments and the keywords.
    leaves: list[Any]  # All that those contain.
    arguments: tuple[Hashable, ...]  # A description of their containers, and then of each leaf.
    # What else any plan rests on: the module's form, the generation of plans, whether autocast is
    # on, and which arguments require a gradient (or False, if none is computed).
    basis: tuple[Hashable, int, bool, Hashable]
    is_root: bool
    is_replay: bool  # Activation checkpointing runs a forward again, and it must go as it did.


# A plan, and unless that is to open the module, what runs it, given whether it may gather results.
Choice = tuple[Plan, Callable[[bool], Any] | None]


def remember(memory: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    """For what is kept by a call's exact shapes, of which there may be any number."""
    if len(memory) > _MOST_REMEMBERED:
        del memory[next(iter(memory))]
    memory[key] = value
