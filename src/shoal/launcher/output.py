"""Relaying the workers' output in whole lines, each marked with its replica.

A progress bar is a line that redraws itself after carriage returns. A terminal shows it live, below
the finished lines. Anything else gets only its last state, when the line ends.
"""

import os
import sys
import termios
import threading
from contextlib import suppress

from shoal.base.duplicate_output import MARKER

_LONGEST_LINE = 1 << 20
_ERASE_LINE = "\r\x1b[K"
_UNWRAPPED = "\x1b[?7l{}\x1b[?7h"  # A bar that wrapped could not be erased whole.

_lock = threading.Lock()
_bars: dict[tuple[str, str], str] = {}  # By label and stream. Only the first in order is shown.


def relay(stream_name: str, label: str, is_chief: bool) -> tuple[int, threading.Thread]:
    """A descriptor for a worker to write to, and the thread that copies it until it is closed.

    The copy goes to `sys.stdout` or `sys.stderr`. If that is a terminal, the chief gets a
    pseudo-terminal in place of a pipe, so that its progress bar turns itself on and fits the width.
    Whatever follows the marker of `duplicate_output.py` is dropped.
    """
    try:
        columns, rows = os.get_terminal_size(getattr(sys, stream_name).fileno())
    except (AttributeError, OSError, ValueError):
        columns = rows = 0
    if is_chief and columns > len(label):
        ours, theirs = os.openpty()
        termios.tcsetwinsize(theirs, (rows, columns - len(label)))
    else:
        ours, theirs = os.pipe()
    thread = threading.Thread(target=_copy, args=(ours, stream_name, label), daemon=True)
    thread.start()
    return theirs, thread


def say(message: str) -> None:
    """Write a message of the launcher's own, between the workers' lines."""
    _write("stderr", "", f"shoal: {message}".encode(errors="replace").splitlines())


def _copy(descriptor: int, stream_name: str, label: str) -> None:
    unfinished = b""
    # A pseudo-terminal ends with an error where a pipe gives no bytes.
    with open(descriptor, "rb", buffering=0) as source, suppress(OSError):
        while chunk := source.read(1 << 16):
            text, marker, _ = (unfinished + chunk).partition(MARKER)
            *lines, unfinished = text.split(b"\n")
            bar = _last_state(unfinished) if b"\r" in unfinished else b""
            if bar:  # Forget its earlier states, but not whether the next text replaces this one.
                unfinished = b"\r" + bar + (b"\r" if unfinished.endswith(b"\r") else b"")
            if len(unfinished) > _LONGEST_LINE:
                lines, unfinished, bar = [*lines, unfinished], b"", b""
            _write(stream_name, label, lines, bar)
            if marker:
                _finish(stream_name, label, unfinished)
                unfinished = b""
                while source.read(1 << 16):  # A full pipe would block the worker.
                    pass
    _finish(stream_name, label, unfinished)


def _finish(stream_name: str, label: str, unfinished: bytes) -> None:
    _write(stream_name, label, [unfinished] if _last_state(unfinished).strip() else [])


def _last_state(line: bytes) -> bytes:
    return line.rstrip(b"\r").rpartition(b"\r")[2]


def _write(stream_name: str, label: str, lines: list[bytes], bar: bytes = b"") -> None:
    stream = getattr(sys, stream_name)  # Looked up late: a notebook replaces it.
    text = "".join(f"{label}{_last_state(line).decode(errors='replace')}\n" for line in lines)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with _lock, suppress(OSError, ValueError):  # A reader that went away must not block the job.
        if stream.isatty():
            text = _ERASE_LINE + text if _bars else text
            _bars.pop((label, stream_name), None)
            if bar.strip():
                _bars[label, stream_name] = label + bar.decode(errors="replace")
            text += _UNWRAPPED.format(_bars[min(_bars)]) if _bars else ""
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()
