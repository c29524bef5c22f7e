"""What each of a job's launchers tells the others."""

import json
import signal
from dataclasses import asdict, dataclass, field, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Self, get_args, get_origin, get_type_hints

from shoal.cluster.secret import sign
from shoal.launcher.failures import Failure

FINISHED, FAILED = "finished", "failed"

_field_types = cache(get_type_hints)


@dataclass(frozen=True)
class Roster:
    """The hosts that run one generation of workers. The first serves that generation's store."""

    hosts: list[int]  # Positions in the job's list, in order.
    tickets: list[str]  # Each host's `ticket`, by which it knows that this roster is for it.
    generation: int
    restarts: int
    size: int  # The replicas that the script last asked for; or 0.
    run_id: str
    port: int

    def key(self, secret: bytes) -> bytes:
        """No other generation of any job has it, so what is signed with it cannot be reused."""
        return sign(secret, "generation", self.run_id, self.generation)


@dataclass(frozen=True)
class HostStatus:
    """A launcher's whole state, never a change to it: only the latest status matters."""

    host: int
    launcher_id: str  # Random, so that a host that returns is told from its earlier launcher.
    options: dict[str, str]  # Those that all launchers must share.
    advised_options: dict[str, str] = field(default_factory=dict)  # And those that they should.
    has_terminal: bool = False
    hears: int = 0  # Bit h is set while this launcher hears host h.

    # While it waits for the next generation:
    ticket: str = ""  # Random, and new for each wait. Empty while its workers run.
    restarts: int = 0
    leader: int = -1  # The host that it votes for.
    store_address: str = ""  # Where it serves the store, if it is the first host of `roster`.

    # Of its latest generation:
    roster: Roster | None = None
    exited: list[int] = field(default_factory=list)  # With code 0, or lost under `--max-lost`.
    failures: list[Failure] = field(default_factory=list)
    is_idle: bool = False  # None of its workers is left.
    wants_save: bool = False  # It has sent its workers SIGTERM.
    next_size: int = 0  # What its workers asked for as they left; or 0.
    is_debugging: bool = False  # The chief is here, at its debugger's prompt.

    # As it leaves:
    signal: int = 0
    ending: str = ""  # FINISHED or FAILED, if the job ends with it.

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Raises `ValueError` unless it has the form of a status."""
        try:
            status: Self = _rebuild(cls, json.loads(data))
        except RecursionError:
            raise ValueError("It is nested too deeply.") from None
        return status

    def fits(self, hosts: int) -> bool:
        """Whether a launcher could have said this, in a job of so many hosts."""
        listed = self.roster.hosts if self.roster else [self.host]
        return (
            self.host in listed
            and listed == sorted(set(listed) & set(range(hosts)))
            and (not self.roster or len(self.roster.tickets) == len(listed))
            and min(self.next_size, self.roster.size if self.roster else 0) >= 0
            and self.signal in (0, *signal.Signals)
            and self.ending in ("", FINISHED, FAILED)
        )

    def contrast(self, other: Self) -> str:
        """Word how the other's options differ: "--grace is 5 here but 9 on host 1"."""
        own, theirs = self.options | self.advised_options, other.options | other.advised_options
        return "; ".join(
            f"{name} is {value} here but {theirs.get(name)} on host {other.host}"
            for name, value in own.items()
            if value != theirs.get(name)
        )

    def is_in_touch(self, other: Self) -> bool:
        return bool(self.hears >> other.host & 1 and other.hears >> self.host & 1)


def _rebuild(kind: Any, value: object) -> Any:
    """`value` as a `kind`, with every field of its declared type. Raises `ValueError` otherwise."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType and parts[1:] == (NoneType,):
        return None if value is None else _rebuild(parts[0], value)
    if origin is list and isinstance(value, list):
        return [_rebuild(parts[0], item) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: _rebuild(parts[1], item) for key, item in value.items()}
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        types = _field_types(kind)
        if value.keys() == types.keys():
            return kind(**{name: _rebuild(types[name], value[name]) for name in types})
    elif type(value) is kind or (kind is float and type(value) is int):
        return value
    raise ValueError(f"A {type(value).__name__} is not a {kind}.")
