"""The job's seed, from which the first strategy seeds each stream that the script has not.

So an unseeded script draws the same `random_split` each time that one `shoal run` starts it. A
checkpoint keeps the seed. A new job learns it only at `restore`, when the script may have drawn
its split already. In that case the script must start once more.
"""

import logging
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np
import torch

from shoal import compat
from shoal.base import environment
from shoal.base.errors import CheckpointError
from shoal.cluster import preemption
from shoal.cluster.mailbox import Mailbox
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.groups.messages import broadcast_value
from shoal.state.streams import GLOBAL, State, Streams, mix
from shoal.tensors.digests import digest

log = logging.getLogger("shoal")

_WORDS = 624  # In a Mersenne Twister. Its place among them is at the end once it is seeded.


@dataclass
class JobSeed:
    number: int
    is_settled: bool  # It was given, or the job has resumed with it. No checkpoint changes it now.
    start: State  # Of the streams that it has seeded.
    torch_seed: int  # `torch.initial_seed()` then.
    marks: dict[str, int] | None = None  # Digests of them as the first Checkpointer was made.
    drawn: list[str] | None = None  # Those that the script drew from, before it loaded any.

    def end_set_up(self, workers: Group, devices: Sequence[torch.device]) -> None:
        """Every process calls this as it makes a Checkpointer."""
        if self.marks is None:
            state = Streams.of_process(devices).get_state()
            marks = {name: digest(state.get(name)) for name in self.start}
            self.marks = broadcast_value(workers, named("Checkpointer()"), marks, 0, devices[0])

    @contextmanager
    def drawing_for_shoal(self) -> Iterator[None]:
        """What is drawn here does not count as the script's, since checkpoints hold its result."""
        is_untouched = self.start.get("torch") == GLOBAL["torch"].get()
        yield
        if is_untouched:
            self.start["torch"] = GLOBAL["torch"].get()

    def about(self) -> dict[str, Any]:
        return {"seed": self.number, "marks": self.marks} if self.marks else {}

    def note_draws(self, devices: Sequence[torch.device]) -> list[str]:
        """Call this before a checkpoint replaces the streams."""
        if self.drawn is None:
            now = Streams.of_process(devices).get_state()
            moved = (name for name, state in self.start.items() if now.get(name, state) != state)
            self.drawn = [name for name in moved if not self._is_seeded_again(name, now[name])]
        return self.drawn

    def wanted_by(self, about: dict[str, Any], devices: Sequence[torch.device]) -> int | None:
        """The seed of the job that saved `about`, if the script has drawn otherwise than there."""
        if self.is_settled or (seed := about.get("seed", self.number)) == self.number:
            return None
        mine, theirs = self.marks or {}, about.get("marks", {})
        unlike = {name for name in mine.keys() & theirs if mine[name] != theirs[name]}
        return int(seed) if unlike.intersection(self.note_draws(devices)) else None

    def _is_seeded_again(self, name: str, state: Any) -> bool:
        """If the script has drawn from NumPy's or Python's since, only the marks can tell."""
        if name in ("numpy", "python"):
            return bool((state[2] if name == "numpy" else state[1][-1]) == _WORDS)
        return torch.initial_seed() != self.torch_seed


_of_process: list[JobSeed] = []


def of_job() -> JobSeed:
    return _of_process[0]


def share_streams(workers: Group, devices: Sequence[torch.device]) -> None:
    """Give every process the chief's random state. Each calls this as it creates a strategy."""
    streams, (number, is_given), unseeded = Streams.of_process(devices), _choose(), []
    if not _of_process:
        own = streams.get_state()
        unseeded = [name for name in own if _is_unseeded(name, own[name])]
        streams.seed(number)
        streams.set_state({name: own[name] for name in own if name not in unseeded})
    mine = number, is_given, unseeded, streams.get_state()
    call = named("creating the strategy")
    number, is_given, unseeded, state = broadcast_value(workers, call, mine, 0, devices[0])
    streams.set_state(state)
    if not _of_process:
        start = {name: state[name] for name in unseeded}
        _of_process.append(JobSeed(number, is_given, start, torch.initial_seed()))


def start_again_with(seed: int, workers: Group) -> NoReturn:
    """Every process calls this. It leaves for the launcher to start it again, or else raises."""
    if (mailbox := Mailbox.of_launcher()) is None:
        raise CheckpointError(
            "The script has drawn random numbers with no seed of its own, and they are not those "
            "of the job that it is to resume. So a `random_split` would now differ, and validation "
            f"rows be trained on. Nothing was changed. Start it again with SHOAL_SEED={seed}, "
            "which was that job's seed; or with `shoal run`, which does that by itself."
        )
    mailbox.tell_seed(seed)
    if workers.rank == 0:
        log.warning("shoal: starting the script again, with the seed of the job that it resumes.")
    workers.all_gather_bytes(named("Checkpointer.restore()"), b"")  # Every host's launcher knows.
    raise SystemExit(preemption.EXIT_CODE)


def _choose() -> tuple[int, bool]:
    """A seed, and whether the user or the launcher has asked for that one."""
    given, mailbox = environment.seed(), Mailbox.of_launcher()
    if given is None and mailbox:
        given = mailbox.seed()
    if given is not None:
        return given, True
    run, _ = environment.launched_generation()
    if run:  # By rank, since processes that train apart are each a chief.
        key: object = run, environment.variable("RANK")
    else:
        key = secrets.token_hex() if _is_torch_seeded() else torch.initial_seed()
    return mix(key) % 10**12, False


def _is_torch_seeded() -> bool:
    return torch.initial_seed() < 1 << 32 or compat.has_manual_seed()  # It begins with 64 bits.


def _is_unseeded(name: str, state: Any) -> bool:
    if name == "numpy":  # Its state is text if the script has given it another generator.
        return isinstance(state, tuple) and _is_from_the_system(memoryview(state[1]).cast("I"))
    return _is_from_the_system(state[1]) if name == "python" else not _is_torch_seeded()


def _is_from_the_system(words: Sequence[int]) -> bool:
    """Whether a Mersenne Twister is as the system seeded it, with nothing drawn since.

    Nothing records that. But a seed is stirred into the words in two passes, which can be undone.
    The system's seed is as long as the words, while a script's is short, and so is repeated.
    """
    if words[0] != 1 << 31:  # Those passes end by setting it, and the first draw changes it.
        return False

    def stirred(word: int, factor: int) -> int:
        return (word ^ word >> 30) * factor % 2**32

    blank = np.random.RandomState(19650218).get_state()[1].tolist()  # type: ignore[index]
    first = [(words[i] + i) % 2**32 ^ stirred(words[i - 1], 1566083941) for i in range(3, _WORDS)]
    pairs = zip(pairwise(first), blank[4:], strict=True)
    seed = {(word - (was ^ stirred(before, 1664525))) % 2**32 for (before, word), was in pairs}
    return len(seed) > _WORDS - 16
