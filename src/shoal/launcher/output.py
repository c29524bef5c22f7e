"""Relaying the workers' output in whole lines, each marked with its replica."""

import os
import sys
import threading
from contextlib import suppress
from typing import IO

_LONGEST_LINE = 1 << 20

_lock = threading.Lock()


def relay(pipe: IO[bytes], stream_name: str, label: str) -> threading.Thread:
    """Start copying `pipe` to `sys.stdout` or `sys.stderr`, until it is closed."""
    thread = threading.Thread(target=_copy, args=(pipe, stream_name, label), daemon=True)
    thread.start()
    return thread


def say(message: str) -> None:
    """Write a message of the launcher's own, between the workers' lines."""
    _write("stderr", "", f"shoal: {message}\n".encode(errors="replace").splitlines(keepends=True))


def _copy(pipe: IO[bytes], stream_name: str, label: str) -> None:
    unfinished = b""
    with pipe:
        while chunk := os.read(pipe.fileno(), 1 << 16):
            unfinished += chunk
            end = max(unfinished.rfind(b"\n"), unfinished.rfind(b"\r", 0, -1)) + 1
            lines, unfinished = unfinished[:end].splitlines(keepends=True), unfinished[end:]
            if len(unfinished) > _LONGEST_LINE:
                lines, unfinished = [*lines, unfinished + b"\n"], b""
            _write(stream_name, label, lines)
    _write(stream_name, label, [unfinished + b"\n"] if unfinished else [])


def _write(stream_name: str, label: str, lines: list[bytes]) -> None:
    stream = getattr(sys, stream_name)  # Looked up late: a notebook replaces it.
    # A progress bar redraws itself after a bare carriage return, which only a terminal can show.
    redraws = stream.isatty()
    text = "".join(
        label
        + line.decode(errors="replace")[:-1]
        + ("\r" if redraws and line[-1:] == b"\r" else "\n")
        for line in lines
        if line != b"\r"
    )
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with _lock, suppress(OSError, ValueError):  # A reader that went away must not block the job.
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()
