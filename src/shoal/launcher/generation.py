"""One generation of this host's workers and `ps` tasks, and the variables that they start with.

A generation is the processes that start together. A restart, or a change of hosts, begins another.
"""

import json
import os
import signal
import socket
import sys
import time
from collections.abc import Collection
from contextlib import ExitStack, closing
from typing import NamedTuple

from shoal.base import environment
from shoal.base.errors import name_replicas
from shoal.cluster.addresses import LOOPBACK, join_address
from shoal.cluster.mailbox import Mailbox, Saves
from shoal.launcher.failures import Failure
from shoal.launcher.memory_file import MemoryFile
from shoal.launcher.plan import Plan
from shoal.launcher.processes import WorkerProcesses
from shoal.launcher.starter import Starter
from shoal.launcher.status_bus import Roster

_CLEAN_UP_SECONDS = 3.0


class Placement(NamedTuple):
    """Where this host's workers stand in a generation."""

    roster: Roster
    ranks: range
    world_size: int
    slots: int | None  # The most replicas that these hosts take, if a list says.
    store_address: str
    can_debug: bool  # The chief's launcher has a terminal.
    secret: bytes


class Generation:
    def __init__(self, plan: Plan, placement: Placement, starter: Starter) -> None:
        self.placement = placement
        self.starter = starter
        self._files = ExitStack()
        self.workers = WorkerProcesses(starter, self._new_file, all_output=plan.all_output)
        self._servers = WorkerProcesses(starter, self._new_file, is_ps=True) if plan.ps else None
        self._plan = plan
        self._cluster = LocalCluster(placement.world_size, plan.ps) if plan.ps else None
        self._is_stopped = False
        self._first_seed: int | None = None
        self._pause_file = self._new_file()
        self._mailbox = Mailbox(self._new_file().path)
        self._mailbox.tell_slots(placement.slots)

    def start(self, earlier_saves: Saves, seed: int | None) -> None:
        self._mailbox.tell_seed(seed)
        self._first_seed = seed
        self._mailbox.tell_earlier_saves(earlier_saves)
        self.starter.expect(len(self.placement.ranks) + self._plan.ps)
        tasks: list[tuple[WorkerProcesses, int, dict[str, str]]] = []
        if self._servers is not None:
            for index in range(self._plan.ps):
                variables = self._variables("ps", index)
                for name in self._torchrun_variables(0):  # It has no rank, even if we had one.
                    variables.pop(name, None)
                tasks.append((self._servers, index, _as_text(variables)))
        for rank in self.placement.ranks:
            variables = self._variables("worker", rank) | self._torchrun_variables(rank)
            tasks.append((self.workers, rank, _as_text(variables)))
        self.starter.rehearse({owner.name(rank): texts for owner, rank, texts in tasks})
        for owner, rank, texts in tasks:
            more = self._plan.arguments_of(rank) if owner is self.workers else []
            owner.start(rank, [*self._plan.command, *more], texts)

    def failures(self) -> list[Failure]:
        return self.workers.failures() + (self._servers.failures() if self._servers else [])

    def next_size(self) -> int:
        """The replicas that the workers had asked for when they left or died; or 0."""
        return max((self._mailbox.next_size(f.rank) for f in self.workers.failures()), default=0)

    def saves(self) -> Saves:
        return self._mailbox.saves(self.placement.ranks)

    def seed(self) -> int | None:
        return self._mailbox.seed()

    def wants_another_seed(self) -> bool:
        return self.seed() != self._first_seed

    def has_checkpointer(self) -> bool:
        return self._mailbox.has_checkpointer()

    def await_rescue(self, lost: Collection[int], has_stalled: bool) -> str:
        """Let the survivors save their last step, within the grace period. Returns how that went.

        All have the same step, so once one has saved it, only a write is waited for: the rest may
        hang. If the job `has_stalled`, one has tried, though perhaps on another host.
        """
        mailbox, grace = self._mailbox, self._plan.grace_seconds
        mailbox.tell_lost(lost)
        deadline = time.monotonic() + grace
        while True:
            codes = self.workers.exit_codes()
            reports = {rank: mailbox.rescue(rank) for rank in codes}
            is_settled = has_stalled or any(report.step >= 0 for report in reports.values())
            late = [
                rank
                for rank, report in reports.items()
                if codes[rank] is None  # One that has raised saves on its way out.
                if report.is_writing or (report.is_pending and not is_settled)
            ]
            if not late or time.monotonic() > deadline:
                break
            time.sleep(0.005)
        best = max(reports.values(), key=lambda each: (each.step, each.text), default=None)
        if late and (best is None or best.step < 0):
            return (
                f"{name_replicas(late)} had not saved the last step after {grace:g} s, so the job "
                "falls back to its last checkpoint. If a step and a save take so long, raise "
                "--grace."
            )
        if best and best.text:
            return best.text
        has_lost_steps = any(report.is_pending or report.is_writing for report in reports.values())
        if has_lost_steps and not self._plan.spans_hosts:  # Another host's may have saved it.
            return "no replica lived to save the last step, so the job falls back to a checkpoint."
        return ""

    def pause_deadlines(self) -> None:
        """Have this host's processes count their waits from now."""
        self._pause_file.touch()

    def let_servers_finish(self) -> None:
        if self._servers is not None:
            self._servers.wait(_CLEAN_UP_SECONDS)  # They leave by themselves, as a rule.

    def stop(self, how: signal.Signals) -> None:
        """Send this signal, allow a moment to clean up, and kill what is left. Acts only once."""
        if self._is_stopped:
            return
        self._is_stopped = True
        with ExitStack() as stack:  # Workers first: they may need the servers as they clean up.
            if self._cluster is not None:
                stack.callback(self._cluster.close)
            if self._servers is not None:  # After SIGTERM they would serve out the grace period.
                ending = signal.SIGKILL if how == signal.SIGTERM else how
                stack.callback(self._servers.stop, ending, _CLEAN_UP_SECONDS)
            stack.callback(self.workers.stop, how, _CLEAN_UP_SECONDS)

    def close(self) -> None:
        """End the processes, and drop the files that they have left."""
        with self._files:
            self.stop(signal.SIGTERM)

    def _new_file(self) -> MemoryFile:
        return self._files.enter_context(closing(MemoryFile()))

    def _torchrun_variables(self, rank: int) -> dict[str, object]:
        roster, ranks, world_size, _, store_address, *_ = self.placement
        return {
            "RANK": rank,
            "WORLD_SIZE": world_size,
            "LOCAL_RANK": rank - ranks.start,
            "LOCAL_WORLD_SIZE": len(ranks),
            "GROUP_RANK": roster.hosts.index(self._plan.host_rank),
            "GROUP_WORLD_SIZE": len(roster.hosts),
            "ROLE_NAME": "default",
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": world_size,
            "MASTER_ADDR": store_address,
            "MASTER_PORT": roster.port,
            "TORCHELASTIC_RUN_ID": roster.run_id,
            "TORCHELASTIC_RESTART_COUNT": roster.restarts,
            "TORCHELASTIC_MAX_RESTARTS": self._plan.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": True,
        }

    def _variables(self, job: str, index: int) -> dict[str, object]:
        """The user's variables, over our defaults and under those that describe the job."""
        plan = self._plan
        defaults: dict[str, object] = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}
        fixed: dict[str, object] = {
            "SHOAL_TIMEOUT": environment.timeout(plan.timeout),
            "SHOAL_GRACE": plan.grace_seconds,
            "SHOAL_MAILBOX": self._mailbox.path,
            "SHOAL_GENERATION_KEY": self.placement.roster.key(self.placement.secret).hex(),
            "SHOAL_RUN": "1" * plan.is_shoal_run,
            "SHOAL_MAX_LOST": plan.max_lost,
            "SHOAL_LAUNCHER_REPORTS_LOST": 1,
        }
        if self._cluster is not None:
            fixed["TF_CONFIG"] = self._cluster.tf_config(job, index)
        if plan.spans_hosts:
            fixed["SHOAL_HOST"] = plan.hosts[plan.host_rank].name
        else:  # The secret of the user's file stays out of the environment, which gets logged.
            fixed["SHOAL_SECRET"] = os.fsdecode(self.placement.secret)
            defaults["GLOO_SOCKET_IFNAME"] = loopback_interface()  # For the user's process group.
        if self.placement.can_debug:
            fixed["SHOAL_PAUSE_FILE"] = self._pause_file.path
        if plan.interface:
            fixed["GLOO_SOCKET_IFNAME"] = plan.interface
            fixed["NCCL_SOCKET_IFNAME"] = f"={plan.interface}"  # Without "=" it is a prefix.
        return {**defaults, **self.starter.variables, **fixed}


def _as_text(variables: dict[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in variables.items()}


class LocalCluster:
    """The cluster that `--ps` makes up: workers and `ps` tasks on free loopback ports."""

    def __init__(self, workers: int, ps: int) -> None:
        self._reservations = [socket.socket() for _ in range(workers + ps)]
        for reservation in self._reservations:
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind((LOOPBACK, 0))
        addresses = [join_address(*each.getsockname()) for each in self._reservations]
        self._jobs = {"worker": addresses[:workers], "ps": addresses[workers:]}
        # A task takes seconds to start, in which its port could go to another. Only Linux lets it
        # listen on one that we still hold.
        if sys.platform != "linux":
            self.close()

    def tf_config(self, job: str, index: int) -> str:
        return json.dumps({"cluster": self._jobs, "task": {"type": job, "index": index}})

    def close(self) -> None:
        for reservation in self._reservations:
            reservation.close()


def loopback_interface() -> str:
    return "lo0" if any(name == "lo0" for _, name in socket.if_nameindex()) else "lo"
