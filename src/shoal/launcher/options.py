"""What a launcher was asked to run, checked before any process starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from shoal.base import environment
from shoal.base.arguments import require_whole_number
from shoal.cluster.hosts import Host, fill
from shoal.launcher.workers.preamble import Preamble


@dataclass(frozen=True)
class LaunchOptions:
    command: Sequence[str]  # A script or `-m module`, with its arguments.
    replicas: int  # In the whole job. They fill the slots of `hosts` in order.
    timeout: float | None = None
    port: int = 0
    hosts: Sequence[Host] = ()  # All of the job's, where it has several; or all that may join it.
    host_rank: int = 0
    interface: str | None = None
    ps: int = 0  # Parameter servers, which run the same command.
    max_lost: int = 0  # Replicas other than the chief that may die while the rest go on.
    max_restarts: int = 0
    min_hosts: int | None = None
    max_hosts: int | None = None
    allows_split: bool = False  # Whether half of the hosts may go on without the other half.
    grace: float | None = None  # Seconds that workers get to save, after SIGTERM or a death.
    profile: Path | None = None  # Where workers leave a record of their time.
    all_output: bool = True  # Otherwise, after `distribute`, only the chief's standard output.
    is_shoal_run: bool = False  # Its script is to join the job, and to say so.
    arguments_of: Callable[[int], list[str]] = lambda rank: []  # More, as that worker starts.
    preamble: Preamble | None = None  # In place of that of the command.

    @property
    def spans_hosts(self) -> bool:
        return len(self.hosts) > 1

    @property
    def timeout_seconds(self) -> float:
        return environment.timeout(self.timeout)

    @property
    def grace_seconds(self) -> float:
        return environment.grace(self.grace)

    @property
    def is_elastic(self) -> bool:
        """Whether hosts may come and go."""
        return self.min_hosts is not None or self.max_hosts is not None

    @property
    def most_hosts(self) -> int:
        return self.max_hosts or len(self.hosts) or 1

    @property
    def fewest_hosts(self) -> int:
        return self.min_hosts or self.most_hosts

    @property
    def shared_options(self) -> dict[str, str]:
        """Launchers that differ in one of these cannot form a job."""
        return {
            "--hosts": ",".join(map(str, self.hosts and fill(self.hosts, self.replicas))),
            "--max-lost": str(self.max_lost),
            "--max-restarts": str(self.max_restarts),
            "--min-hosts": str(self.fewest_hosts) if self.is_elastic else "not given",
            "--max-hosts": str(self.most_hosts) if self.is_elastic else "not given",
        }

    @property
    def advised_options(self) -> dict[str, str]:
        """Launchers that differ in one of these form a job, but are not equally patient."""
        return {"--timeout": f"{self.timeout_seconds:g}", "--grace": f"{self.grace_seconds:g}"}

    def __post_init__(self) -> None:
        if self.replicas == 0:
            raise ValueError("A job needs at least 1 replica, not 0. Try 2.")
        require_whole_number("The number of replicas", self.replicas, 1)
        require_whole_number("The number of ps tasks", self.ps, 0)
        require_whole_number("--max-lost", self.max_lost, 0)
        require_whole_number("The number of restarts", self.max_restarts, 0)
        if self.ps and self.spans_hosts:
            raise ValueError(
                f"--ps starts parameter servers on one host, but this job has {len(self.hosts)}. "
                "Describe the cluster in TF_CONFIG, and start each task with `python train.py`."
            )
        self._check_host_limits()
        environment.timeout(self.timeout)
        environment.grace(self.grace)

    def _check_host_limits(self) -> None:
        for option, count in (("--min-hosts", self.min_hosts), ("--max-hosts", self.max_hosts)):
            if count is not None and not self.hosts:
                raise ValueError(
                    f"{option} needs the hosts that may take part. Add --hosts or --hostfile."
                )
            if count is not None and not 1 <= count <= len(self.hosts):
                raise ValueError(
                    f"{option} must be from 1 to the {len(self.hosts)} listed, not {count}. "
                    "Change it, or list every host that may take part."
                )
        if self.fewest_hosts > self.most_hosts:
            raise ValueError(
                f"--min-hosts {self.min_hosts} is more than --max-hosts {self.max_hosts}. Try "
                f"--min-hosts {self.max_hosts} --max-hosts {self.min_hosts}."
            )
        if 2 * self.fewest_hosts <= len(self.hosts) and not self.allows_split:
            raise ValueError(
                f"The job would run on {self.fewest_hosts} of its {len(self.hosts)} hosts, so if "
                "the network split, each side could run it and save other weights. Give "
                f"--min-hosts {len(self.hosts) // 2 + 1} or more, or accept that with "
                "--allow-split."
            )
