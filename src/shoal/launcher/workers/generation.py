"""One generation of this host's workers and `ps` tasks, none of which can outlive the launcher.

A generation is the processes that start together. A restart, or a change of hosts, begins another.
"""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing, suppress

from shoal.base import duplicate_output
from shoal.base.errors import name_replicas
from shoal.cluster.mailbox import Mailbox
from shoal.launcher.failures import Failure
from shoal.launcher.hosts.membership import Placement
from shoal.launcher.options import LaunchOptions
from shoal.launcher.terminal.keyboard import Keyboard, has_terminal
from shoal.launcher.terminal.output import relay
from shoal.launcher.workers.memory_file import memory_file
from shoal.launcher.workers.preamble import read_preamble
from shoal.launcher.workers.template import Child, Start, Starter, import_variables
from shoal.launcher.workers.variables import LocalCluster, job_variables, torchrun_variables
from shoal.launcher.workers.worker import LATER_MODULES
from shoal.launcher.workers.worker_debugger import DESCRIPTOR_VARIABLE

_CLEAN_UP_SECONDS = 3.0
_DYING_SECONDS = 5.0  # For killed processes to be gone, and their last output to be read.

# The keeper leads the workers' process group, which their children inherit. Its input closes when
# the launcher ends, however that happens, and it then kills the whole group.
_KEEPER = "trap '' HUP INT QUIT TERM USR1 TTIN TTOU; read -r _; kill -s KILL 0"


class Generation:
    def __init__(self, options: LaunchOptions, placement: Placement, starter: Starter) -> None:
        self.placement = placement
        self._options = options
        self._starter = starter
        self._workers: dict[int, Child] = {}  # By rank.
        self._servers: dict[int, Child] = {}  # By their seats in the mailbox, after the ranks.
        self._relays: list[threading.Thread] = []
        self._ending = threading.Event()
        self._keyboard: Keyboard | None = None
        self._resources = ExitStack()
        self._pause_file = self._resources.enter_context(memory_file())
        self.mailbox = Mailbox(self._resources.enter_context(memory_file()))
        self._keeper = subprocess.Popen(
            ["/bin/sh", "-c", _KEEPER],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )

    @property
    def is_debugging(self) -> bool:
        """Whether the chief is here, and waits at its debugger's prompt."""
        return self._keyboard is not None and self._keyboard.is_asked

    def start(self, notes: Mapping[str, object]) -> None:
        """Start the processes, with these notes in their mailbox."""
        options, placement = self._options, self.placement
        self._first_seed = notes.get("seed")
        for name, value in {**notes, "slots": placement.slots}.items():
            self.mailbox.write(name, value)
        users = import_variables(len(placement.ranks) + options.ps, options.profile)
        preamble = options.preamble or read_preamble(options.command)
        self._starter.prepare(options.command, preamble, users)
        shared = job_variables(options, placement, users) | {"SHOAL_MAILBOX": self.mailbox.path}
        if placement.can_debug:
            shared["SHOAL_PAUSE_FILE"] = self._pause_file
        if options.ps:
            cluster = LocalCluster(placement.world_size, options.ps)
            self._resources.enter_context(closing(cluster))
        for index in range(options.ps):  # It has no rank, even if the launcher had one.
            rankless = shared.keys() - torchrun_variables(options, placement, 0)
            variables = {name: shared[name] for name in rankless}
            variables["TF_CONFIG"] = cluster.tf_config("ps", index)
            seat = placement.world_size + index
            self._servers[seat] = self._start(seat, f"[ps {index}] ", [], variables)
        for rank in placement.ranks:
            variables = shared | torchrun_variables(options, placement, rank)
            if options.ps:
                variables["TF_CONFIG"] = cluster.tf_config("worker", rank)
            more = options.arguments_of(rank)
            self._workers[rank] = self._start(rank, f"[{rank}] ", more, variables)

    def _start(self, seat: int, label: str, more: list[str], variables: dict[str, object]) -> Child:
        is_chief, keyboard, inherited = seat == 0, None, {}
        if is_chief and has_terminal():
            keyboard = self._keyboard = Keyboard()
            inherited = {DESCRIPTOR_VARIABLE: keyboard.workers_end}
        stdout, first = relay("stdout", label, is_chief, self._ending, keyboard)
        stderr, second = relay("stderr", label, is_chief, self._ending)
        self._relays += first, second
        may_repeat = 0 < seat < self.placement.world_size and not self._options.all_output
        variables["SHOAL_WATCHED_PIPE"] = duplicate_output.identify(stdout) if may_repeat else ""
        texts = {name: str(value) for name, value in variables.items()}
        arguments = [str(seat), *self._options.command, *more]
        start = Start(arguments, texts, [stdout, stderr], inherited, self._keeper.pid)
        try:
            return self._starter.start(start)
        finally:
            for descriptor in (stdout, stderr, *inherited.values()):
                os.close(descriptor)

    def exit_codes(self) -> dict[int, int | None]:
        return {rank: worker.poll() for rank, worker in self._workers.items()}

    def failures(self) -> list[Failure]:
        """Who has raised or ended badly so far. One that raised may still be on its way out."""
        found = []
        for seat, process in (self._workers | self._servers).items():
            code, raised = process.poll(), self.mailbox.read("failure", seat) or ()
            if raised or code:
                is_ps = seat in self._servers
                index = seat - self.placement.world_size if is_ps else seat
                found.append(Failure(index, 1 if raised else code or 1, is_ps, *raised))
        return found

    def next_size(self, failures: Collection[Failure]) -> int:
        """The replicas that these workers had asked for when they left or died; or 0."""
        sizes = (self.mailbox.read("size", each.rank) for each in failures if not each.is_ps)
        return max(filter(None, sizes), default=0)

    def wants_another_seed(self) -> bool:
        return self.mailbox.seed() != self._first_seed

    def prepare_successors(self) -> None:
        """Get the template ready for the next generation, if one may come.

        Torch's compiler is nearly half of a start, since every optimizer imports it. But it and
        Shoal read variables and make loggers, which a script may set up after its preamble. So the
        template imports each only once all the workers have done so with nothing changed.
        """
        options, template = self._options, self._starter.template
        if not template or not self._workers or template.modules.issuperset(LATER_MODULES):
            return
        if options.max_restarts or options.is_elastic or self.mailbox.read("checkpointer"):
            plain = [self.mailbox.read("imports", rank) or () for rank in self._workers]
            template.preload(*(name for name in plain[0] if all(name in each for each in plain)))

    def await_rescue(self, lost: Collection[int], has_stalled: bool) -> str:
        """Let the survivors save their last step, within the grace period. Returns how that went.

        All have the same step, so once one has saved it, only a write is waited for: the rest may
        hang. If the job `has_stalled`, one has tried, though perhaps on another host.
        """
        mailbox, grace = self.mailbox, self._options.grace_seconds
        mailbox.tell_lost(lost)
        deadline = time.monotonic() + grace
        while True:
            codes = self.exit_codes()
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
        if has_lost_steps and not self._options.spans_hosts:  # Another host's may have saved it.
            return "no replica lived to save the last step, so the job falls back to a checkpoint."
        return ""

    def pause_deadlines(self) -> None:
        """Have this host's processes count their waits from now."""
        with suppress(OSError):
            os.utime(self._pause_file)

    def kill(self, rank: int) -> None:
        if rank in self._workers:
            self._workers[rank].send_signal(signal.SIGKILL)

    def signal_workers(self, how: signal.Signals) -> None:
        self._end(self._workers.values(), how, 0)

    def let_servers_finish(self) -> None:
        _await_exits(self._servers.values(), _CLEAN_UP_SECONDS)  # As a rule they leave unasked.

    def stop(self, how: signal.Signals) -> None:
        """Send this signal, allow a moment to clean up, and kill what is left. Acts only once."""
        if self._keeper.stdin is None or self._keeper.stdin.closed:
            return
        try:  # Workers first: they may need the servers as they clean up.
            self._end(self._workers.values(), how, _CLEAN_UP_SECONDS)
            if how != signal.SIGTERM:  # After which servers would serve out the grace period.
                self._end(self._servers.values(), how, _CLEAN_UP_SECONDS)
        finally:
            self._keeper.stdin.close()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._keeper.pid, signal.SIGKILL)
            everyone = [*self._workers.values(), *self._servers.values(), self._keeper]
            self._end(everyone, signal.SIGKILL, _DYING_SECONDS)  # In case one has left the group.
            deadline = time.monotonic() + _DYING_SECONDS
            for thread in self._relays:
                thread.join(max(0, deadline - time.monotonic()))

    def close(self) -> None:
        """End the processes, and drop the files that they have left."""
        with self._resources:
            self.stop(signal.SIGTERM)

    def _end(self, processes: Collection[Child], how: signal.Signals, seconds: float) -> None:
        self._ending.set()
        for process in processes:
            process.send_signal(how)
            process.send_signal(signal.SIGCONT)  # A stopped process handles no other signal.
        _await_exits(processes, seconds)


def _await_exits(processes: Collection[Child], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while None in [process.poll() for process in processes] and time.monotonic() < deadline:
        time.sleep(0.002)
