"""Relaying the workers' output in whole lines, each marked with its replica.

A progress bar is a line that redraws itself after carriage returns. A terminal shows it live, below
the finished lines. Anything else gets only its last state, when the line ends.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from shoal.launcher.terminal.keyboard import Keyboard
from shoal.launcher.terminal.outlet import outlet_of
from shoal.launcher.workers.worker_debugger import REQUEST

if sys.platform != "win32":
    import termios

_STREAMS = ("stdout", "stderr")
_LONGEST_LINE = 1 << 20
_POLL_SECONDS = 0.1
_MOMENT_SECONDS = 1.0  # In which a reader that is there takes a few lines.
_PROMPT = ("", "prompt")  # Its key among the bars, of which it comes first.
_ERASE_LINE = "\r\x1b[K"
_UNWRAPPED = "\x1b[?7l{}\x1b[?7h"  # A bar that wrapped could not be erased whole.

_lock = threading.Lock()
_bars: dict[tuple[str, str], str] = {}  # By label and stream. Only the first in order is shown.


def relay(
    stream_name: str,
    label: str,
    is_chief: bool,
    ending: threading.Event,
    keyboard: Keyboard | None = None,
) -> tuple[int, threading.Thread]:
    """A descriptor for a worker to write to, and the thread that copies it until it is closed.

    The copy goes to `sys.stdout` or `sys.stderr`. If that is a terminal, the chief gets a
    pseudo-terminal in place of a pipe, so that its progress bar turns itself on and fits the width.

    A slow reader holds the worker up, but only until `ending` is set: it must be able to save.
    The thread answers the debugger's requests from `keyboard`, and closes it at the end.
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
    arguments = ours, stream_name, label, ending, keyboard
    thread = threading.Thread(target=_copy, args=arguments, daemon=True)
    thread.start()
    return theirs, thread


def say(message: str) -> None:
    """Write a message of the launcher's own, between the workers' lines."""
    _write("stderr", "", f"shoal: {message}".encode(errors="replace").splitlines())
    flush(_MOMENT_SECONDS, ["stderr"])


def flush(
    seconds: float, names: Sequence[str] = _STREAMS, check: Callable[[], None] = lambda: None
) -> None:
    """Wait up to so long for these streams' readers to take the rest. `check` may raise."""
    deadline = time.monotonic() + seconds
    for name in names:
        outlet = outlet_of(getattr(sys, name))
        while not outlet.await_empty(_POLL_SECONDS) and time.monotonic() < deadline:
            check()


def _copy(
    descriptor: int,
    stream_name: str,
    label: str,
    ending: threading.Event,
    keyboard: Keyboard | None,
) -> None:
    unfinished = b""
    # A pseudo-terminal ends with an error where a pipe gives no bytes.
    with open(descriptor, "rb", buffering=0) as source, suppress(OSError):
        while chunk := source.read(1 << 16):
            text = unfinished + chunk
            text, request, rest = text.partition(REQUEST) if keyboard else (text, b"", b"")
            *lines, unfinished = text.split(b"\n")
            bar = _last_state(unfinished) if b"\r" in unfinished else b""
            if bar:  # Forget its earlier states, but not whether the next text replaces this one.
                unfinished = b"\r" + bar + (b"\r" if unfinished.endswith(b"\r") else b"")
            if len(unfinished) > _LONGEST_LINE:
                lines, unfinished, bar = [*lines, unfinished], b"", b""
            _write(stream_name, label, lines, bar)
            if keyboard and request:
                _show_prompt(label + _last_state(unfinished).decode(errors="replace"))
                unfinished, keyboard.is_asked = rest, True
            if keyboard and keyboard.is_asked:
                keyboard.answer(descriptor)
                if not keyboard.is_asked:  # The line that was typed stays on the screen.
                    _forget_prompt()
            outlet = outlet_of(getattr(sys, stream_name))
            while not ending.is_set() and not outlet.await_room(_POLL_SECONDS):
                pass
    if keyboard:
        keyboard.close()
        _forget_prompt()
    _write(stream_name, label, [unfinished] if _last_state(unfinished).strip() else [])
    flush(_MOMENT_SECONDS, [stream_name])


def _show_prompt(prompt: str) -> None:
    with _lock, suppress(OSError, ValueError):
        if sys.stdout.isatty():  # As a bar, it stays below other replicas' lines.
            _bars[_PROMPT] = prompt
            prompt = _ERASE_LINE + prompt
        outlet_of(sys.stdout).put(sys.stdout, prompt)


def _forget_prompt() -> None:
    with _lock:
        _bars.pop(_PROMPT, None)


def _last_state(line: bytes) -> bytes:
    return line.rstrip(b"\r").rpartition(b"\r")[2]


def _write(stream_name: str, label: str, lines: list[bytes], bar: bytes = b"") -> None:
    stream = getattr(sys, stream_name)  # Looked up late: a notebook replaces it.
    text = "".join(f"{label}{_last_state(line).decode(errors='replace')}\n" for line in lines)
    with _lock, suppress(AttributeError, OSError, ValueError):  # The stream may be closed or None.
        if stream.isatty():
            text = _ERASE_LINE + text if _bars else text
            _bars.pop((label, stream_name), None)
            if bar.strip():
                _bars[label, stream_name] = label + bar.decode(errors="replace")
            text += _UNWRAPPED.format(_bars[min(_bars)]) if _bars else ""
        outlet_of(stream).put(stream, text)
