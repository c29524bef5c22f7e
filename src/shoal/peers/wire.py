"""Requests and replies over ZeroMQ. A message is a small header, and a raw frame for each tensor.

    header = MAGIC + a 32-byte digest of the job's secret + JSON that describes the value

Nothing is unpickled, and nothing is allocated on the strength of what a header claims.
"""

import hashlib
import hmac
import itertools
import json
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from socket import create_connection
from typing import Any

import torch
import zmq
from torch import Tensor

from shoal.base import codec
from shoal.base.digests import bytes_of
from shoal.base.errors import ShoalError
from shoal.base.forks import Creator
from shoal.cluster import addresses
from shoal.cluster.addresses import LOOPBACK, is_address, is_loopback, join_address
from shoal.groups.messages import pack

MAGIC = b"shoal/1\n"
_KEY_BYTES = 32
_POLL_MS = 100
_CLAIM = {"op": "open"}  # The one request that a server without a secret takes.
_CONNECT_SECONDS = 5.0
_NEVER_MS = 1 << 29  # Six days.

_monitors = itertools.count()


class Refused(Exception):
    """The server answered with an error."""


class Unreachable(Exception):
    """The server is gone, or did not answer in time."""


def key_of(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()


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


def _send(socket: Any, prefix: list[bytes], key: bytes, value: Any) -> None:
    description, tensors = to_frames(value)
    frames = [tensor.numpy() for tensor in tensors]
    socket.send_multipart([*prefix, MAGIC + key + description, *frames])


@cache
def _context(pid: int) -> Any:
    """A process's own context: the user's may be in use already, with a limit of 1,023 sockets."""
    context = zmq.Context()
    context.max_sockets = context.socket_limit
    return context


def _new_socket(kind: int, host: str) -> Any:
    socket = _context(os.getpid()).socket(kind)
    socket.linger, socket.ipv6 = 0, ":" in host
    return socket


class Server:
    """Answers each request with `handle(request)`. No message makes it stop.

    With no `key`, it takes that of the first request to open it. A frame over `max_bytes` is
    dropped with its connection.
    """

    def __init__(
        self, handle: Callable[[Any], Any], host: str, port: int, key: bytes | None, max_bytes: int
    ) -> None:
        self.last_request = time.monotonic()
        self._handle = handle
        self._key = key
        bound = host
        if not is_address(host):  # On every interface: it may resolve differently for the others.
            bound = LOOPBACK if is_loopback(host) else addresses.wildcard_for(host)
        self._socket = _new_socket(zmq.ROUTER, bound)
        self._socket.maxmsgsize = max_bytes
        try:
            self._socket.bind(f"tcp://{join_address(bound, port)}")
        except zmq.ZMQError as error:
            self._socket.close()
            raise ShoalError(
                f"This process cannot listen at {join_address(host, port)}: "
                f"{zmq.strerror(error.errno or 0)}. Give it a free port, at an address of its host."
            ) from None
        self.port = int(self._socket.last_endpoint.rpartition(b":")[2])

    def serve(self, until: Callable[[], bool]) -> None:
        with self._socket as socket:
            while not until():
                if socket.poll(_POLL_MS):
                    sender, *frames = socket.recv_multipart(copy=False)
                    _send(socket, [sender.bytes], bytes(_KEY_BYTES), self._answer(frames))
            socket.linger = 1000  # Let the last reply out.

    def _answer(self, frames: Sequence[Any]) -> dict[str, Any]:
        header, start = frames[0].bytes, len(MAGIC) + _KEY_BYTES
        if not header.startswith(MAGIC) or len(header) < start:
            return {"error": "the message is malformed"}
        key = header[len(MAGIC) : start]
        if self._key is None and header[start:] == to_frames(_CLAIM)[0]:
            self._key = key
        if self._key is None or not hmac.compare_digest(key, self._key):
            return {"error": "the request lacks this job's secret"}
        try:
            request = from_frames(header[start:], [frame.buffer for frame in frames[1:]])
        except Exception as error:
            return {"error": f"the message is malformed: {error}"[:500]}
        self.last_request = time.monotonic()
        try:
            return {"result": self._handle(request)}
        except Refused as error:
            return {"error": str(error)}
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
    _creator: Creator = field(default_factory=Creator)
    _socket: Any = None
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
        if self._socket is None or self._is_waiting:  # An interrupted request's reply may yet come.
            self._connect()
        _send(self._socket, [], self.key, request)
        self._is_waiting = True

    def receive(self) -> Any:
        deadline = time.monotonic() + self.timeout
        while self._socket not in (ready := dict(self._poller.poll(_POLL_MS))):
            self._is_gone = self._monitor in ready or self.has_died()
            if self._is_gone and not self._socket.poll(_POLL_MS):  # Its last reply may be coming.
                self.close()
                raise Unreachable("is gone")
            if time.monotonic() > deadline:
                self.close()
                raise Unreachable(f"has not answered for {self.timeout:g} s")
        header, *frames = self._socket.recv_multipart(copy=False)
        self._is_waiting = self.is_starting = False
        if self._is_gone:
            self.close()
        reply = from_frames(header.bytes[len(MAGIC) + _KEY_BYTES :], [f.buffer for f in frames])
        if "error" in reply:
            raise Refused(reply["error"])
        return reply["result"]

    def _connect(self) -> None:
        self.close()
        address = self._find_listener()
        socket = _new_socket(zmq.DEALER, address)
        # Each try to reconnect is an event for the monitor, which nobody reads between requests.
        # Once its queue is full, ZeroMQ's one thread blocks, and every connection with it. Turning
        # reconnection off outright would discard a last reply, and make `send` block.
        socket.reconnect_ivl = _NEVER_MS
        events = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        self._monitor = socket.get_monitor_socket(events, f"inproc://monitor-{next(_monitors)}")
        self._socket, self._poller = socket, zmq.Poller()
        socket.connect(f"tcp://{join_address(address, self.port)}")
        for each in (socket, self._monitor):
            self._poller.register(each, zmq.POLLIN)

    def _find_listener(self) -> str:
        """The address at which the server accepts connections. A name may have IPv4 and IPv6."""
        deadline, patience = time.monotonic() + self.timeout, min(self.timeout, _CONNECT_SECONDS)
        while True:
            try:
                with create_connection((self.host, self.port), patience) as probe:
                    return addresses.numeric_host(probe.getpeername())
            except OSError as error:
                why = f"(connecting to {join_address(self.host, self.port)}: {error})"
                if not self.is_starting and not isinstance(error, TimeoutError):
                    self._is_gone = isinstance(error, ConnectionError)
                    what = "is gone" if self._is_gone else f"is out of reach {why}"
                    raise Unreachable(what) from None
                if time.monotonic() > deadline:
                    raise Unreachable(f"has not answered for {self.timeout:g} s {why}") from None
            time.sleep(0.05)

    def close(self) -> None:
        """Free the sockets. A later request connects again."""
        socket, self._socket = self._socket, None
        if socket is not None and self._creator.is_running and not socket.closed:
            socket.disable_monitor()
            self._monitor.close(0)
            socket.close()
