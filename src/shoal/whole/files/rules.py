"""Who makes a change to a file, and when a file may be read."""

import os
import re
import shutil
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import psutil

from shoal.base.errors import ShoalError
from shoal.groups.calls import named
from shoal.groups.messages import all_gather_json
from shoal.tensors.digests import digest_text
from shoal.whole.context import Context
from shoal.whole.files import names
from shoal.whole.files.journal import ANY_ROUND, Journal, JournalEntry

T = TypeVar("T")

# So many files of a kind, read while none changes, are a data set. It takes more of a kind that
# the job writes, since scripts look through their checkpoints.
_DATA_FILES, _WRITTEN_DATA_FILES = 32, 1024
_EMPTY_EVENTS_BYTES = 88  # TensorBoard's header.
_WRITES = ("open", "save")
_LOGS = (".csv", ".json", ".jsonl", ".log", ".tsv", ".txt")
_CLASH = (
    "Threads of several replicas have written {}, too far apart for Shoal to make that happen "
    "once. Write it in the main thread, or under `if shoal.get_strategy().is_chief:`."
)
_BEYOND_REACH = (
    "Several replicas have written {path} through {writer}, which Shoal cannot make happen once. "
    "Write it under `if shoal.get_strategy().is_chief:`."
)
_NO_PATH = re.compile("(?!)")


def kind_of(path: str) -> tuple[str, str]:
    """Its folder and its extension."""
    folder, _, name = path.rpartition("/")
    return folder, name.rpartition(".")[2] if "." in name else ""


def sink(copy_of: Any = "", flags: int = 0) -> int:
    """A descriptor for what is not to be kept. Unlike `os.devnull`, it can seek, sync and map."""
    with tempfile.TemporaryFile() as file:
        if copy_of and os.path.isfile(copy_of):
            with suppress(FileNotFoundError, PermissionError), open(copy_of, "rb") as original:
                shutil.copyfileobj(original, file)
            file.seek(0)
        if flags & os.O_APPEND:
            import fcntl  # Windows has none, and must be able to import this module.

            fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        return os.dup(file.fileno())


class _Thread(threading.local):
    is_busy = False


class _ReadPaths:
    """What a writer has read in one round."""

    def __init__(self, round: int) -> None:
        self.round, self._paths, self._folders = round, set[str](), set[str]()

    def add(self, path: str) -> None:
        self._paths.add(path)
        self._folders.update(_lineage(path))

    def depend_on(self, path: str) -> bool:
        return path in self._folders or not self._paths.isdisjoint(_lineage(path))


class Files:
    def __init__(self, context: Context, journal: Journal) -> None:
        self.data: set[tuple[str, str]] = set()  # Kinds that are read at once, as they are spelt.
        self.is_latest_data = _NO_PATH  # Matches the latest of those, sooner than `kind_of` tells.
        self._context, self._journal, self._rank = context, journal, journal.rank
        self._script, self._thread = threading.get_ident(), _Thread()
        self._unchanged = defaultdict[tuple[str, str], set[str]](set)  # What was read, by kind.
        self._written: set[tuple[str, str]] = set()  # Kinds.
        self._read = _ReadPaths(0)
        self._aliases: dict[str, str] = {}  # The writer's names for paths with the time in them.
        self._left_to_writer: set[str] = set()
        # What threads have done here, by key, with the path if the writer's might do it too.
        self._by_threads: dict[str, str] = {}
        self._clash = ""
        self._versions: dict[str, str] = {}  # The last change of each path that was asked for here.
        self._chiefs: set[str] = set()  # The paths that the chief has changed.
        journal.on_change = self._note_change

    def adopt_open_files(self) -> None:
        """Leave logs that are open already to their writers. Every replica calls this."""
        logs = [
            each
            for each in psutil.Process().open_files()
            if each.fd > 2 and (mode := getattr(each, "mode", "r")) != "r"
            if mode != "r+" or each.path.endswith(_LOGS)  # Others may be databases or arrays.
            if not (names.is_system(each.path) or ".tfevents." in each.path)
        ]
        disks = [self._journal.sharers(log.path) or [] for log in logs]
        spares = [self.stand_in(log.path if "+" in log.mode else "", log.flags) for log in logs]
        mine = {names.timeless(log.path): log.path for log in logs}
        everyone = all_gather_json(self._journal.group, named("the first `distribute`"), mine)
        for log, spare, (writer, *_) in zip(logs, spares, disks, strict=True):
            if writer != self._rank and (theirs := everyone[writer].get(names.timeless(log.path))):
                with suppress(OSError):  # Another thread may have closed it.
                    if os.path.samestat(os.fstat(log.fd), os.stat(log.path)):
                        os.lseek(spare, log.position, os.SEEK_SET)
                        os.dup2(spare, log.fd, os.get_inheritable(log.fd))
                        self._follow(log.path, theirs)
            os.close(spare)

    def stand_in(self, path: Any, flags: int) -> int:
        """A scratch copy of a file that may be read as well as written. The chief needs none."""
        return sink(path if self._rank else "", flags)

    def read(self, given: Any, do: Callable[[Any], T], needs_content: bool = False) -> T:
        """`do(path)`, once the chief and this disk's writer have come as far in the script."""
        with self._watching(given) as (given, path):
            if path and self._is_script and (caller := names.caller()):
                self._count_read(os.fsdecode(given), path)
                if not (caller.is_rotating or caller.is_loading):
                    given = self._before_reading(given, path, caller.site, needs_content)
            return do(given)

    def change(
        self,
        action: str,
        given: Any,
        do: Callable[[Any], Any],
        instead: Callable[[JournalEntry], Any] = lambda theirs: None,
        source: str = "",
    ) -> Any:
        """`do(path)`; or, if the writer has done the same, its error or `instead(its entry)`."""
        with self._watching(given) as (given, path):
            if not path or (caller := names.caller()) is None or caller.is_loading:
                return do(given)
            if self._clash:
                raise ShoalError(_CLASH.format(self._clash))
            if caller.is_rotating:  # Each replica's handler would choose its own moment.
                is_writers = path.startswith(tuple(self._left_to_writer))
                return instead(JournalEntry("", 0, path)) if is_writers else do(given)
            entry = self._enter(caller.site, action, path, source)
            if entry.key in self._by_threads:
                return do(given)
            sharers = self._journal.sharers(path) or []
            theirs, is_writer = self._find(sharers, entry)
            if theirs is not None:
                self._defer(entry, theirs)
                return instead(theirs)
            if is_writer and entry.round != ANY_ROUND:
                readers = sharers if self._disturbs_readers(entry) else []
                result = self._do_for_all(entry, readers, lambda: do(given))
            else:
                result = do(given)
            if entry.round == ANY_ROUND:
                self._by_threads[entry.key] = "" if is_writer or action not in _WRITES else path
            if is_writer:
                self._journal.publish(entry)
            return result

    def finish(self, given: Any) -> None:
        """Having closed a scratch file, wait until the writer has closed the real one.

        Then it is whole for readers that Shoal does not see, and if this replica fails next.
        """
        with self._watching(given) as (_, path):
            caller = path and self._is_script and names.caller()
            if caller and not (caller.is_rotating or caller.is_loading):
                key, journal = f"{caller.site} close {names.timeless(path)}", self._journal
                entry = JournalEntry(key, self._round, path, is_change=True)
                if path in self._left_to_writer:
                    self._find(journal.sharers(path, may_probe=False) or [self._rank], entry)
                else:
                    journal.publish(entry)

    def run(self, command: str, do: Callable[[], Any]) -> Any:
        """`do()`, which runs a program and returns JSON; or the outcome of this host's writer."""
        with self._watching(os.curdir) as (_, folder):
            caller = command and folder and self._is_script and names.caller()
            if not caller or caller.is_loading:
                return do()
            journal, name = self._journal, digest_text(names.timeless(f"{folder} {command}"))
            entry = JournalEntry(
                f"{caller.site} run {name}", self._round, command[:200], is_change=True
            )
            theirs, is_writer = self._find(journal.neighbours, entry)
            if theirs is not None:
                _raise_error_of(theirs, command)
                return theirs.outcome
            if not is_writer:
                return do()
            has_read = self._read.round == entry.round  # A program may alter any file.
            outcome = self._do_for_all(entry, journal.neighbours if has_read else [], do)
            journal.publish(entry._replace(outcome=outcome))
            return outcome

    def note_unseen_write(self, given: str | bytes, writer: str) -> None:
        """Raise if this disk's writer has also written the path, at the same line of the script."""

        def refuse(theirs: JournalEntry) -> None:
            raise ShoalError(_BEYOND_REACH.format(path=theirs.path, writer=writer))

        if not names.is_setting(path := os.path.abspath(os.fsdecode(given))):
            self.change("unseen", path, lambda _: None, refuse)

    def locate(self, given: Any) -> tuple[Any, str]:
        """The path to use, and its absolute form, which is "" if the call is to be left alone."""
        if self._thread.is_busy or not isinstance(given, (str, bytes, os.PathLike)):
            return given, ""
        path = os.path.abspath(os.fsdecode(given))
        for ours, theirs in [*self._aliases.items()]:
            if path == ours or path.startswith(ours + os.sep):
                given = path = theirs + path[len(ours) :]
        is_apart = self._is_script and self._context.scope in ("alone", "trial")
        is_apart |= not self._context.creator.is_running or sys.is_finalizing()
        return given, "" if is_apart or names.is_system(path) else path

    @contextmanager
    def _watching(self, given: Any) -> Iterator[tuple[Any, str]]:
        """`locate`. Whatever this thread does to files in the block is part of the same call."""
        located, was_busy = self.locate(given), self._thread.is_busy
        self._thread.is_busy = True
        try:
            yield located
        finally:
            self._thread.is_busy = was_busy

    @property
    def _is_script(self) -> bool:
        return threading.get_ident() == self._script

    @property
    def _round(self) -> int:
        return self._journal.group.rounds(is_exact=True) if self._is_script else ANY_ROUND

    def _enter(self, site: int, action: str, path: str, source: str) -> JournalEntry:
        """Note that a change has been asked for here. Other threads have no site and no round."""
        key, round = f"{site * self._is_script} {action} {names.timeless(path)}", self._round
        entry = JournalEntry(key, round, path, is_change=True, source=source)
        self._versions[path] = f"{round} {key}" if self._is_script else key
        self._note_change(self._rank, entry)
        return entry

    def _do_for_all(self, entry: JournalEntry, readers: list[int], do: Callable[[], T]) -> T:
        """As the writer, once these have caught up. The others will get the same `OSError`."""
        if later := [rank for rank in readers if rank > self._rank]:
            self._journal.await_readers(later, entry)
        try:
            return do()
        except OSError as error:
            self._journal.publish(entry._replace(errno=error.errno or -1))
            raise

    def _find(self, sharers: list[int], entry: JournalEntry) -> tuple[JournalEntry | None, bool]:
        """The writer's entry, and whether this replica is the writer: the first that is left."""
        find = self._journal.find_for_thread if entry.round == ANY_ROUND else self._journal.find
        for writer in sharers[: sharers.index(self._rank)]:
            theirs = find(writer, entry)
            if theirs is not None or writer not in self._journal.gone:
                return theirs, False
        return None, True

    def _defer(self, ours: JournalEntry, theirs: JournalEntry) -> None:
        """End up where this replica would have, had it made the writer's change itself."""
        _raise_error_of(theirs, ours.source or ours.path)
        with suppress(OSError):
            is_own = ours.source not in self._left_to_writer and ours.source not in self._chiefs
            if is_own and ours.source != theirs.source:  # A temporary file of this replica's.
                os.remove(ours.source)
            is_spare = ours.path != theirs.path and ".tfevents." in ours.path
            if is_spare and os.path.getsize(ours.path) <= _EMPTY_EVENTS_BYTES:
                os.remove(ours.path)
        self._follow(ours.path, theirs.path)

    def _follow(self, ours: str, theirs: str) -> None:
        self._left_to_writer |= {ours, theirs}
        while ours != theirs and os.path.basename(ours) == os.path.basename(theirs):
            if os.path.lexists(os.path.dirname(ours)):
                break  # A folder that this replica has made may hold files of its own.
            ours, theirs = os.path.dirname(ours), os.path.dirname(theirs)
        if ours != theirs:
            self._aliases[ours] = theirs

    def _before_reading(self, given: Any, path: str, site: int, needs_content: bool) -> Any:
        journal, round = self._journal, self._round
        key = f"{site} read {names.UUID.sub('*', names.timeless(path))}"
        entry = JournalEntry(key, round, path, version=self._versions.get(path, ""))
        sharers = journal.sharers(path, may_probe=False) or [0, self._rank]
        chiefs = None if 0 in sharers else journal.find(0, entry)
        theirs, is_writer = self._find(sharers, entry)
        if is_writer:
            self._read = self._read if self._read.round == round else _ReadPaths(round)
            self._read.add(path)
            journal.publish(entry)
        if theirs is not None and theirs.path != path and theirs.path in self._chiefs:
            # Each replica made up a name, and only the chief's was used.
            is_used = names.timeless(path) != names.timeless(theirs.path) and os.path.lexists(path)
            given = path = path if is_used else theirs.path
        is_chiefs_only = (chiefs or theirs or entry).version not in ("", entry.version)
        if needs_content and is_chiefs_only and 0 not in (journal.sharers(path) or []):
            raise ShoalError(
                f"Replica {self._rank} is to read {path}, which only the chief has written, on a "
                "disk that this host does not share. Write it on every replica, with no "
                "`if is_chief:`, or put it on a disk that all hosts share."
            )
        return given

    def _disturbs_readers(self, change: JournalEntry) -> bool:
        """Whether others may yet have to read, as this writer has, what the change would alter."""
        changed = filter(None, (change.path, change.source))
        return self._read.round == change.round and any(map(self._read.depend_on, changed))

    def _count_read(self, given: str, path: str) -> None:
        (read := self._unchanged[kind_of(path)]).add(path)
        if len(read) >= (_WRITTEN_DATA_FILES if kind_of(path) in self._written else _DATA_FILES):
            self.data.add(kind := kind_of(given))
            if all(kind):
                self.is_latest_data = re.compile(r"{}/[^/]*\.{}".format(*map(re.escape, kind)))

    def _note_change(self, writer: int, entry: JournalEntry) -> None:
        self._written.add(kind_of(entry.path))
        if len(self._unchanged.pop(kind_of(entry.path), ())) >= _DATA_FILES:
            self.data, self.is_latest_data = set(), _NO_PATH
        if writer != self._rank and self._by_threads.get(entry.key) == entry.path:
            self._clash = entry.path if writer in self._journal.neighbours else self._clash
        if writer == 0 != self._rank and not entry.errno:
            self._chiefs.add(entry.path)


def _raise_error_of(theirs: JournalEntry, name: str) -> None:
    if theirs.errno:
        raise OSError(theirs.errno, os.strerror(theirs.errno), name)


def _lineage(path: str) -> Iterator[str]:
    """An absolute path, and each folder above it."""
    while path:
        yield path
        path = path.rpartition(os.sep)[0]
