"""What any way of dividing a module's call needs to know about that module."""

from collections.abc import Callable
from typing import Any, NamedTuple

from shoal.whole.boundary import Observer
from shoal.whole.context import Context
from shoal.whole.report import Report


class Site(NamedTuple):
    """A module of a distributed model."""

    name: str
    forward: Callable[[Any, Any], Any]  # On this replica's rows, given arguments and keywords.
    context: Context
    report: Report
    observer: Observer
