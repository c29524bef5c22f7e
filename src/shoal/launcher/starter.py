"""How a job's processes start, in every generation: forked from the template, or afresh."""

import subprocess
from collections.abc import Callable, Mapping
from typing import Any

from shoal.launcher import head_start
from shoal.launcher.memory_file import MemoryFile
from shoal.launcher.plan import Plan
from shoal.launcher.template import (
    CAN_FORK,
    ForkedProcess,
    Start,
    Template,
    import_variables,
    rehearse,
)
from shoal.launcher.worker_template import LATER_MODULES


class Starter:
    """For each generation call `expect`, `rehearse`, `start` for each process, and `tend` often."""

    def __init__(self, plan: Plan, is_stopping: Callable[[], bool]) -> None:
        self.variables = import_variables(plan.replicas + plan.ps, plan.profile)
        self._plan = plan
        self._is_stopping = is_stopping
        self._may_restart = plan.max_restarts > 0 or plan.is_elastic
        self._template = head_start.take(self.variables)
        self._rehearsals: dict[str, Any] = {}
        self._notes = MemoryFile()  # Of the modules that the latest workers have imported.
        self._ranks: list[str] = []
        self._awaited_modules = list(LATER_MODULES)

    def expect(self, processes: int) -> None:
        """Divide the cores among this many, which a resize may have changed."""
        self.variables = import_variables(max(1, processes), self._plan.profile)

    def rehearse(self, variables: Mapping[str, dict[str, str]]) -> None:
        """Find out which of these processes, given by name, can be forked."""
        self._rehearsals, self._ranks = {}, []
        self._notes.close()
        self._notes = MemoryFile()
        if CAN_FORK:
            reports = rehearse(self._plan.command, list(variables.values()))
            self._rehearsals = dict(zip(variables, reports, strict=True))
        is_needed = any(self._rehearsals.values()) or not variables  # This host may get some yet.
        if self._template and (self._template.was_killed or not is_needed):
            self._close_template()
        if is_needed and self._template is None:
            self._template = Template(self.variables, self._plan.command)
            self._awaited_modules = list(LATER_MODULES)
        firsts = {rehearsal["first"] for rehearsal in self._rehearsals.values() if rehearsal}
        if self._template and firsts == {"shoal"}:  # Then the rehearsals have covered its import.
            self._template.preload("shoal")

    def start(self, name: str, start: Start) -> "subprocess.Popen[bytes] | ForkedProcess":
        process = None
        if self._template and (rehearsal := self._rehearsals.get(name)):
            notes = str(self._notes.path)
            process = self._template.fork(start, rehearsal, self._is_stopping, notes)
        if process and "RANK" in start.variables:  # A `ps` task may never need the compiler.
            self._ranks.append(start.variables["RANK"])
        return process or start.afresh()

    def tend(self, may_resize: Callable[[], bool]) -> None:
        """While the workers run, get the template ready for the next generation, if one may come.

        Torch's compiler is nearly half of a start, since every optimizer imports it. But it and
        Shoal read variables and make loggers, which a script may set up after `import torch`,
        beyond a rehearsal's reach. So the template imports each only once all the workers have
        done so with nothing changed.
        """
        is_wanted = self._ranks and self._awaited_modules and (self._may_restart or may_resize())
        if is_wanted and self._template:
            notes = set(self._notes.read().decode().splitlines())
            for module in self._awaited_modules[:]:
                if all(f"{module} {rank}" in notes for rank in self._ranks):
                    self._awaited_modules.remove(module)
                    self._template.preload(module)

    def close(self) -> None:
        self._notes.close()
        self._close_template()

    def _close_template(self) -> None:
        if self._template is not None:
            self._template.close()
        self._template = None
