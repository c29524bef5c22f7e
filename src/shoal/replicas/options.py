"""The rules that a variable can be given."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, TypeVar

E = TypeVar("E", bound=StrEnum)


class Aggregation(StrEnum):
    """How the replicas' writes (mirrored) or components (sync-on-read) become one value."""

    NONE = "none"
    SUM = "sum"
    MEAN = "mean"
    ONLY_FIRST_REPLICA = "only_first_replica"


class Synchronization(StrEnum):
    """When components are combined: at each write, which is what AUTO means, or when read."""

    AUTO = "auto"
    NONE = "none"
    ON_WRITE = "on_write"
    ON_READ = "on_read"


def parse_options(name: str, how: Any, when: Any) -> tuple[Aggregation, Synchronization]:
    def parse(options: Sequence[E], given: Any, setting: str) -> E:
        for option in options:
            if given is None or given == option:
                return option
        raise ValueError(
            f"`{name}` cannot have the {setting} {given!r}. Use one of "
            f"{', '.join(repr(str(option)) for option in options)}."
        )

    usable = [option for option in Synchronization if option is not Synchronization.NONE]
    return parse(list(Aggregation), how, "aggregation"), parse(usable, when, "synchronization")
