"""Reading the environment. Every `SHOAL_*` variable is read here, anew at each call."""

import math
import os

from shoal.base.arguments import parse_whole_number

DEFAULT_TIMEOUT = 1800.0


def variable(name: str) -> str:
    """Any variable's text. One that is blank counts as unset, and gives ""."""
    return os.environ.get(name, "").strip()


def number(name: str, default: int) -> int:
    return parse_whole_number(name, variable(name)) if variable(name) else default


def timeout(given: float | None = None) -> float:
    """Seconds that a replica waits for another: `given`, else `SHOAL_TIMEOUT`, else 1800."""
    name = "SHOAL_TIMEOUT" if given is None else "timeout"
    text = (variable(name) or str(DEFAULT_TIMEOUT)) if given is None else str(given)
    if not 0 < _seconds(text) < 1e9:
        raise ValueError(f"{name} must be a positive number of seconds, such as 600, not {text}.")
    return float(text)


def grace(given: float | None = None) -> float:
    """Seconds that workers have to save after SIGTERM: `given`, else `SHOAL_GRACE`, else 30."""
    name = "SHOAL_GRACE" if given is None else "--grace"
    text = (variable(name) or "30") if given is None else str(given)
    if not 0 <= _seconds(text) < 1e9:
        raise ValueError(f"{name} must be a number of seconds, such as 30, not {text}.")
    return float(text)


def transport() -> str:
    return variable("SHOAL_TRANSPORT") or "auto"


def host() -> str:
    """The name that this host goes by in its job, or "". Only equal names share memory."""
    return variable("SHOAL_HOST")


def secret() -> bytes:
    """What the user or a launcher has set as the job's secret, or b""."""
    return os.fsencode(variable("SHOAL_SECRET"))


def generation_key() -> bytes:
    """A key that `shoal run` gives only to the processes that it starts together; or b""."""
    return bytes.fromhex(variable("SHOAL_GENERATION_KEY"))


def max_lost() -> int:
    """How many replicas may die while the rest go on."""
    return number("SHOAL_MAX_LOST", 0)


def seed() -> int | None:
    """What seeds the random streams that the script has not."""
    return number("SHOAL_SEED", 0) if variable("SHOAL_SEED") else None


def may_train_alone() -> bool:
    """Whether the user means a process to train apart from others that were started with it."""
    return number("SHOAL_TRAIN_ALONE", 0) != 0


def is_under_shoal_run() -> bool:
    """As opposed to `shoal.launch`, `shoal check` or another launcher."""
    return bool(variable("SHOAL_RUN"))


def launcher_reports_lost() -> bool:
    """Whether a launcher tells the user of lost replicas, so that the chief need not."""
    return bool(variable("SHOAL_LAUNCHER_REPORTS_LOST"))


def launched_generation() -> tuple[str, str]:
    """What tells this `shoal run` from others, and these workers from its earlier ones; or ""s."""
    if not launcher_reports_lost():  # Under torchrun, any two jobs may have the same id.
        return "", ""
    return variable("TORCHELASTIC_RUN_ID"), f"{variable('MASTER_ADDR')} {variable('MASTER_PORT')}"


def watched_pipe() -> str:
    """The pipe whose output is to be dropped once it repeats the chief's, or ""."""
    return variable("SHOAL_WATCHED_PIPE")


def pause_file() -> str:
    """A file that `shoal run` keeps touching while the chief is in the debugger, or ""."""
    return variable("SHOAL_PAUSE_FILE")


def profile_folder() -> str:
    """Where this process leaves a record of its time, or "" if it keeps none."""
    return os.environ.get("SHOAL_PROFILE", "")


def _seconds(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
