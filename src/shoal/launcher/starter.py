"""How a job's processes start, in every generation: forked from the template, or afresh."""

import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from shoal.launcher import head_start
from shoal.launcher.plan import Plan
from shoal.launcher.template import (
    CAN_FORK,
    ForkedProcess,
    Start,
    Template,
    import_variables,
    rehearse,
)
from shoal.launcher.worker_template import COMPILER, compiler_note


class Starter:
    """For each generation call `expect`, `rehearse`, `start` for each process, and `tend` often."""

    def __init__(self, plan: Plan, is_stopping: Callable[[], bool]) -> None:
        self.variables = import_variables(plan.replicas + plan.ps, plan.profile)
        self._plan = plan
        self._is_stopping = is_stopping
        self._may_restart = plan.max_restarts > 0 or plan.is_elastic
        self._template = head_start.take(self.variables)
        self._rehearsals: dict[str, Any] = {}
        self._awaited_notes: list[Path] = []

    def expect(self, processes: int) -> None:
        """Divide the cores among this many, which a resize may have changed."""
        self.variables = import_variables(max(1, processes), self._plan.profile)

    def rehearse(self, variables: Mapping[str, dict[str, str]]) -> None:
        """Find out which of these processes, given by name, can be forked."""
        self._rehearsals, self._awaited_notes = {}, []
        if CAN_FORK:
            reports = rehearse(self._plan.command, list(variables.values()))
            self._rehearsals = dict(zip(variables, reports, strict=True))
        is_needed = any(self._rehearsals.values()) or not variables  # This host may get some yet.
        if self._template and (self._template.was_killed or not is_needed):
            self.close()
        if is_needed and self._template is None:
            self._template = Template(self.variables, self._plan.command)

    def start(self, name: str, start: Start) -> "subprocess.Popen[bytes] | ForkedProcess":
        note = compiler_note(start.arguments[0])
        note.unlink(missing_ok=True)
        process = None
        if self._template and (rehearsal := self._rehearsals.get(name)):
            process = self._template.fork(start, rehearsal, self._is_stopping)
        if process and "RANK" in start.variables:  # A `ps` task may never need the compiler.
            self._awaited_notes.append(note)
        return process or start.afresh()

    def tend(self, may_resize: Callable[[], bool]) -> None:
        """While the workers run, get the template ready for the next generation, if one may come.

        The compiler is nearly half of a start, since every optimizer imports it. But it reads many
        variables, which a script may set after `import torch`, beyond a rehearsal's reach. So the
        template imports it only once the workers have done so under the variables that they got.
        """
        is_wanted = self._awaited_notes and (self._may_restart or may_resize())
        if is_wanted and self._template and all(map(Path.exists, self._awaited_notes)):
            self._awaited_notes = []
            self._template.preload(COMPILER)

    def close(self) -> None:
        if self._template is not None:
            self._template.close()
        self._template = None
