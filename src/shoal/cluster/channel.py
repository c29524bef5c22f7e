"""TCP connections whose two ends have shown each other that they hold the same key.

    listener: MAGIC, a random number
    caller:   a random number, and its signature of both numbers
    listener: its own signature of both; or zeros, and it hangs up

The key never travels, and the numbers are new each time, so a recording is of no use. Until then
only these few bytes are read. After that a message is a text and any number of raw frames:

    the text's length, the number of frames, a signature; the frames' lengths, the text; the frames

The signature covers the message's position in its connection, and all but the frames' contents.

Whatever waits is a generator, which yields when its socket has no data or no room. So one thread
can serve many callers, and none of them can hold it up.
"""

import hmac
import secrets
import selectors
import socket
import struct
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, TypeVar, final

import numpy as np

from shoal.cluster.addresses import listen
from shoal.cluster.secret import SIGNATURE_BYTES, sign

T = TypeVar("T")
Steps = Generator[int, None, T]  # It yields the event of `selectors` that it waits for.
NEXT_TURN = 0  # Yielded to a `Listener`, to be called again at its next turn.
HAND_OVER = -1  # Likewise, to have it forget a connection and leave it open.

MAGIC = b"shoal/2\n"
MOST_BYTES = 64 << 30  # In any message.
MOST_TEXT_BYTES = 64 << 20
MOST_FRAMES = 1 << 20

_HEADER = struct.Struct(f"<QQ{SIGNATURE_BYTES}s")
_NONCE_BYTES = 16
_MOST_VIEWS = 1024  # That the system takes in one call.
_MOST_STRANGERS = 128  # Callers that have yet to show the key.
_STRANGER_SECONDS = 60.0  # For which one of them is kept.
_CROWDED_SECONDS = 5.0  # The same, while there is no room for another.
_POLL_SECONDS = 0.1


class WrongSecret(ConnectionError):
    """The other end is Shoal's, but has another key."""


class BadMessage(ConnectionError):
    """What came is over a limit, or is not from the holder of the key."""


def allocate(nbytes: int) -> memoryview:
    """Room for what a peer says that it will send. Pages are taken only as the bytes arrive."""
    if nbytes > MOST_BYTES:
        raise BadMessage(f"a message of {nbytes} bytes is over the limit of {MOST_BYTES}")
    try:
        return np.empty(nbytes, np.uint8).data
    except MemoryError:
        raise BadMessage(f"there is no memory for a message of {nbytes} bytes") from None


def finish(steps: Steps[T], on_wait: Callable[[], object]) -> T:
    """Run a caller's steps to their end. `on_wait` is called while nothing moves, and may raise."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        on_wait()


@final
class Channel:
    """One end of a connection, for one thread. After an `OSError` it can only be closed."""

    def __init__(self, connection: socket.socket, is_caller: bool) -> None:
        self.socket = connection
        self._is_caller = is_caller
        self._key = b""
        self._sent, self._received = count(), count()
        connection.settimeout(_POLL_SECONDS if is_caller else 0)

    def greet(self, key: bytes) -> Steps[None]:
        """Both ends begin with this. Raises `WrongSecret` unless they have the same `key`."""
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        own = secrets.token_bytes(_NONCE_BYTES)
        if self._is_caller:
            if (yield from self._read(len(MAGIC))) != MAGIC:
                raise BadMessage("what listens there is not this version of Shoal")
            self._key = sign(key, (yield from self._read(_NONCE_BYTES)), own)
            yield from self._write([own + sign(self._key, "caller")])
            shown = yield from self._read(SIGNATURE_BYTES)
            is_right = hmac.compare_digest(shown, sign(self._key, "listener"))
        else:
            yield from self._write([MAGIC + own])
            self._key = sign(key, own, (yield from self._read(_NONCE_BYTES)))
            shown = yield from self._read(SIGNATURE_BYTES)
            is_right = hmac.compare_digest(shown, sign(self._key, "caller"))
            # A stranger gets no signature, against which it could try guesses at the secret.
            yield from self._write([sign(self._key, "listener") if is_right else bytes(len(shown))])
        if not is_right:
            raise WrongSecret("it has another secret")

    def send(self, text: bytes, frames: Sequence[memoryview] = ()) -> Steps[None]:
        sizes = struct.pack(f"<{len(frames)}Q", *map(len, frames))
        signature = sign(self._key, self._is_caller, next(self._sent), sizes, text)
        header = _HEADER.pack(len(text), len(frames), signature)
        yield from self._write([header + sizes + text, *frames])

    def receive(self, most: int = MOST_BYTES) -> Steps[tuple[bytes, list[memoryview]]]:
        """The next text and frames. Neither may have more than `most` bytes."""
        length, number, signature = _HEADER.unpack((yield from self._read(_HEADER.size)))
        if length > min(most, MOST_TEXT_BYTES) or number > min(most // 8, MOST_FRAMES):
            raise BadMessage(f"a text of {length} bytes with {number} frames is over the limit")
        head = yield from self._read(8 * number + length)
        listed, text = head[: 8 * number], head[8 * number :]
        expected = sign(self._key, not self._is_caller, next(self._received), listed, text)
        if not hmac.compare_digest(signature, expected):
            raise BadMessage("a message was changed or repeated on its way")
        if sum(sizes := struct.unpack(f"<{number}Q", listed)) > most:
            raise BadMessage(f"frames of {sum(sizes)} bytes are over the limit of {most}")
        frames = [*map(allocate, sizes)]  # Apart, so that keeping a small one keeps no large one.
        for frame in frames:
            yield from fill(self.socket, frame)
        return text, frames

    def _read(self, nbytes: int) -> Steps[bytes]:
        yield from fill(self.socket, room := allocate(nbytes))
        return bytes(room)

    def _write(self, parts: Sequence[Any]) -> Steps[None]:
        # While a listener waits, other callers' requests may change the frames.
        return write(self.socket, parts, may_change=not self._is_caller)


def fill(
    connection: socket.socket, room: memoryview, on_wait: Callable[[int], object] = int
) -> Steps[None]:
    """Before each wait, `on_wait` is told how many bytes are still to come."""
    while room:
        try:
            if not (received := connection.recv_into(room)):
                raise ConnectionResetError("it has hung up")
            room = room[received:]
        except (BlockingIOError, TimeoutError) as error:
            _raise_if_broken(error)
            on_wait(len(room))
            yield selectors.EVENT_READ


def write(connection: socket.socket, parts: Sequence[Any], may_change: bool = False) -> Steps[None]:
    """Send buffers of bytes. If they `may_change` during a wait, what is left is copied first."""
    unsent = [*filter(len, parts)]
    while unsent:
        try:
            sent = connection.sendmsg(unsent[:_MOST_VIEWS], (), socket.MSG_NOSIGNAL)
        except (BlockingIOError, TimeoutError) as error:
            _raise_if_broken(error)
            if may_change:
                unsent, may_change = [b"".join(unsent)], False
            yield selectors.EVENT_WRITE
            continue
        while unsent and sent >= len(unsent[0]):
            sent -= len(unsent.pop(0))
        if sent:
            unsent[0] = memoryview(unsent[0])[sent:]


def _raise_if_broken(error: OSError) -> None:
    """Python's own timeout has no number. The system's means that it has given the peer up."""
    if isinstance(error, TimeoutError) and error.errno:
        raise error


@final
class Listener:
    """Runs `talk(channel)` for each caller that holds `key`, and hangs up when that ends."""

    def __init__(
        self, host: str, port: int, key: bytes, talk: Callable[[Channel], Steps[None]]
    ) -> None:
        self._socket = listen(host, port)
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self._key = key
        self._talk = talk
        self._talks: dict[Channel, Steps[None]] = {}
        self._events: dict[Channel, int] = {}  # What each waits for.
        self._strangers: dict[Channel, float] = {}  # With the time at which each came.
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)

    def turn(self, seconds: float) -> None:
        """Wait up to `seconds` for some caller, and take each as far as it can go."""
        ready = [key.data for key, _ in self._selector.select(seconds)]
        resting = [channel for channel, event in self._events.items() if event == NEXT_TURN]
        for channel in filter(None, ready + resting):
            self._advance(channel)
        patience = _CROWDED_SECONDS if self._is_crowded() else _STRANGER_SECONDS
        for channel, since in list(self._strangers.items()):
            if time.monotonic() > since + patience:
                self._hang_up(channel)
        if None in ready:
            self._accept()

    def is_sending(self) -> bool:
        return selectors.EVENT_WRITE in self._events.values()

    def close(self) -> None:
        for channel in list(self._talks):
            self._hang_up(channel)
        self._selector.close()
        _shut(self._socket)

    def _is_crowded(self) -> bool:
        return len(self._strangers) >= _MOST_STRANGERS

    def _accept(self) -> None:
        if self._is_crowded():
            return time.sleep(0.001)  # The system keeps the newcomer waiting.
        try:
            channel = Channel(self._socket.accept()[0], is_caller=False)
        except OSError:  # It has left already, or we have no descriptor to spare.
            return time.sleep(0.001)
        self._strangers[channel] = time.monotonic()
        self._talks[channel], self._events[channel] = self._greet_and_talk(channel), NEXT_TURN
        self._advance(channel)

    def _greet_and_talk(self, channel: Channel) -> Steps[None]:
        yield from channel.greet(self._key)
        del self._strangers[channel]
        yield from self._talk(channel)

    def _advance(self, channel: Channel) -> None:
        try:
            event = next(self._talks[channel])
        except (OSError, StopIteration):
            return self._hang_up(channel)
        if event == HAND_OVER:
            self._forget(channel)
        else:
            self._await(channel, event)

    def _await(self, channel: Channel, event: int) -> None:
        if event != self._events[channel]:
            if self._events[channel] != NEXT_TURN:
                self._selector.unregister(channel.socket)
            if event != NEXT_TURN:
                self._selector.register(channel.socket, event, channel)
            self._events[channel] = event

    def _hang_up(self, channel: Channel) -> None:
        self._forget(channel)
        _shut(channel.socket)

    def _forget(self, channel: Channel) -> None:
        self._await(channel, NEXT_TURN)
        self._talks.pop(channel).close()
        self._strangers.pop(channel, None)
        del self._events[channel]


def _shut(connection: socket.socket) -> None:
    """Closing alone would leave it open in any forked child."""
    with suppress(OSError), connection:
        connection.shutdown(socket.SHUT_RDWR)
