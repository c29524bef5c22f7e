"""What a launcher tells the others about itself."""

import json
from dataclasses import asdict, dataclass, field
from typing import Self

from shoal.launcher.failures import Failure


@dataclass(frozen=True)
class Roster:
    """The hosts that run one generation of workers. The first serves that generation's store."""

    hosts: list[int]  # Positions in the job's list, in order.
    tickets: list[str]  # Each host's `ticket`, by which it knows that this roster is for it.
    generation: int
    restarts: int
    run_id: str
    port: int


@dataclass(frozen=True)
class HostStatus:
    """A launcher's whole state, never a change to it: only the latest status matters."""

    host: int
    launcher_id: str  # Random, so that a host that returns is told from its earlier launcher.
    options: str  # The options that all launchers must share.
    hears: int = 0  # Bit h is set while this launcher hears host h.

    # While it waits for the next generation:
    ticket: str = ""  # Random, and new for each wait. Empty while its workers run.
    restarts: int = 0
    leader: int = -1  # The host that it votes for.
    leader_addresses: list[str] = field(default_factory=list)  # That host's, as resolved here.

    # Of its latest generation:
    roster: Roster | None = None
    exited: list[int] = field(default_factory=list)  # With code 0, or lost under `--max-lost`.
    failures: list[Failure] = field(default_factory=list)
    is_idle: bool = False  # None of its workers is left.
    wants_save: bool = False  # It has sent its workers SIGTERM.

    # As it leaves:
    signal: int = 0
    ending: str = ""  # FINISHED or FAILED, if the job ends with it.

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        fields = json.loads(data)
        fields["roster"] = fields["roster"] and Roster(**fields["roster"])
        fields["failures"] = [Failure(**failure) for failure in fields["failures"]]
        return cls(**fields)

    def is_in_touch(self, other: Self) -> bool:
        return bool(self.hears >> other.host & 1 and other.hears >> self.host & 1)


FINISHED, FAILED = "finished", "failed"
