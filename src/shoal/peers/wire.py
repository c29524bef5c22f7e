"""Requests and replies over a `Channel`: JSON that describes a value, and a frame for each tensor.

Nothing is unpickled, and no tensor is larger than the frame that came for it.
"""

import json
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from selectors import EVENT_READ
from socket import create_connection
from typing import Any

import torch
from torch import Tensor

from shoal.base import codec
from shoal.base.errors import ShoalError
from shoal.cluster.addresses import join_address
from shoal.cluster.channel import (
    MOST_BYTES,
    BadMessage,
    Channel,
    Listener,
    Steps,
    WrongSecret,
    finish,
)
from shoal.groups.messages import pack
from shoal.tensors.digests import bytes_of

_POLL_SECONDS = 0.1
_CONNECT_SECONDS = 5.0
_LONGEST_NAME = 256


class Refused(Exception):
    """The server answered with an error."""


class NotYet(Refused):
    """The same request may succeed later."""


class Unreachable(Exception):
    """The server is gone, or did not answer in time."""


class Stranger(Refused):
    """The server has another key."""


def to_frames(value: Any) -> tuple[bytes, list[Tensor]]:
    description, tensors = pack(value)
    return description, [bytes_of(tensor.cpu()) for tensor in tensors]


def from_frames(description: bytes, frames: Sequence[memoryview]) -> Any:
    """The value, whose tensors are views of `frames`. Raises if the two do not fit together."""
    unused = dict(enumerate(frames))  # Each serves once, so the value is no larger than they are.

    def view(entry: list[Any]) -> Tensor:
        index, name, shape, _ = entry
        dtype, frame = vars(torch).get(name), unused.pop(index)
        if not isinstance(dtype, torch.dtype) or "qint" in name or "quint" in name:
            raise ValueError(f"{name!r} is not a dtype")
        if math.prod(shape) * dtype.itemsize != frame.nbytes:
            raise ValueError(f"{frame.nbytes} bytes are not {name} of shape {shape}")
        if not frame:
            return torch.empty(0, dtype=dtype, device="cpu").view(shape)
        return torch.frombuffer(frame, dtype=dtype).view(shape)

    return codec.decode(json.loads(description), view)


def _send(channel: Channel, value: Any) -> Steps[None]:
    description, tensors = to_frames(value)
    return channel.send(description, [tensor.numpy().data for tensor in tensors])


class Server:
    """Answers each request with `handle(request)`, one at a time. No message makes it stop.

    It serves the clients that hold `key`, and of those only one job's at a time. A request over
    `most` bytes is dropped with its connection.
    """

    def __init__(
        self, handle: Callable[[Any], Any], host: str, port: int, key: bytes, most: int = MOST_BYTES
    ) -> None:
        self.last_request = time.monotonic()
        self._handle = handle
        self._max_bytes = most
        self._jobs: dict[Channel, bytes] = {}  # Of the clients that it serves.
        try:
            self._listener = Listener(host, port, key, self._talk)
        except OSError as error:
            raise ShoalError(
                f"This process cannot listen at {join_address(host, port)}: {error}. Give it a "
                "free port, at an address of its host."
            ) from None
        self.port = self._listener.port

    def serve(self, until: Callable[[], bool]) -> None:
        with closing(self._listener):
            while not until():
                self._listener.turn(_POLL_SECONDS)

    def _talk(self, channel: Channel) -> Steps[None]:
        job, _ = yield from channel.receive(_LONGEST_NAME)
        while next(iter(self._jobs.values()), job) != job:
            yield from channel.receive(self._max_bytes)
            why = "it still serves another job. Give each job its own ports and its own servers"
            yield from _send(channel, {"error": why})
        self._jobs[channel] = job
        try:
            while True:
                request = channel.receive(self._max_bytes)
                yield from _send(channel, self._answer(*(yield from request)))
                yield EVENT_READ  # The others get their turn, however fast this client asks.
        finally:
            del self._jobs[channel]

    def _answer(self, description: bytes, frames: Sequence[memoryview]) -> dict[str, Any]:
        try:
            request = from_frames(description, frames)
        except Exception as error:
            return {"error": f"the message is malformed: {error}"[:500]}
        self.last_request = time.monotonic()
        try:
            return {"result": self._handle(request)}
        except Refused as error:
            return {"error": str(error), "not yet": isinstance(error, NotYet)}
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"[:2000]}


@dataclass(eq=False, repr=False)
class Client:
    """One thread's connection to a server. It holds no socket to one that it has found gone."""

    host: str
    port: int
    key: bytes
    timeout: float
    # A server's forked children keep its connections open, so its death may break none.
    has_died: Callable[[], bool] = lambda: False
    is_starting: bool = False  # Whether the server may not be up yet.
    job: bytes = b""  # Tells this job from another that has the same key.
    _channel: Channel | None = None
    _is_waiting: bool = False
    _is_gone: bool = False

    def __del__(self) -> None:
        self.close()

    def ask(self, request: Any) -> Any:
        self.send(request)
        return self.receive()

    def send(self, request: Any) -> None:
        if self._is_gone:
            raise Unreachable("is gone")
        if self._is_waiting:  # An interrupted request's reply may yet come.
            self.close()
        self._is_waiting = True
        if self._channel is None:
            self._channel = self._connect()
            self._finish(self._channel.greet(self.key))
            self._finish(self._channel.send(self.job))
        self._finish(_send(self._channel, request))

    def receive(self) -> Any:
        assert self._channel is not None
        reply = from_frames(*self._finish(self._channel.receive()))
        self._is_waiting = self.is_starting = False
        if "error" in reply:
            raise (NotYet if reply.get("not yet") else Refused)(reply["error"])
        return reply["result"]

    def close(self) -> None:
        """Free the socket. A later request connects again."""
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.socket.close()

    def _finish(self, steps: Steps[Any]) -> Any:
        deadline, was_dead = time.monotonic() + self.timeout, False

        def on_wait() -> None:
            nonlocal was_dead
            if was_dead:
                raise ConnectionResetError
            was_dead = self.has_died()  # Its last reply may be coming, so look once more.
            if time.monotonic() > deadline:
                self.close()
                raise Unreachable(f"has not answered for {self.timeout:g} s")

        try:
            return finish(steps, on_wait)
        except OSError as error:
            self.close()
            if isinstance(error, WrongSecret):
                raise Stranger(str(error)) from None
            if isinstance(error, BadMessage):
                raise Unreachable(f"cannot be understood ({error})") from None
            self._is_gone = True
            raise Unreachable("is gone") from None

    def _connect(self) -> Channel:
        deadline, patience = time.monotonic() + self.timeout, min(self.timeout, _CONNECT_SECONDS)
        while True:
            try:
                return Channel(create_connection((self.host, self.port), patience), is_caller=True)
            except OSError as error:
                why = f"(connecting to {join_address(self.host, self.port)}: {error})"
                if not self.is_starting and not isinstance(error, TimeoutError):
                    self._is_gone = isinstance(error, ConnectionError)
                    what = "is gone" if self._is_gone else f"is out of reach {why}"
                    raise Unreachable(what) from None
                if time.monotonic() > deadline:
                    raise Unreachable(f"has not answered for {self.timeout:g} s {why}") from None
            time.sleep(0.05)
