"""A TCP connection between each pair of a group's members, for messages that must not wait.

A round on Gloo passes through three threads on each side, and its members must agree on a size
beforehand. Here the caller writes to each peer itself, and every message states its own length. So
a round takes one hop, and members that are in different calls can still read one another.
"""

import json
import secrets
import select
import socket
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import chain
from selectors import EVENT_READ
from typing import final

from shoal.cluster.channel import HAND_OVER, Channel, Listener, Steps, allocate, fill, finish, write
from shoal.cluster.secret import sign

_HEADER = struct.Struct("<QQ")  # The call's key, and the payload's length.
_POLL_MS = 250
_MOST_KEPT = 4 << 20
_MOST_AWAITED = 512 << 10
_HUNG_UP = getattr(select, "POLLRDHUP", 0)  # Linux reports it even behind unread data.

Buffer = bytes | bytearray | memoryview


@final
class Mesh:
    """`all_gather` swaps bytes among the members in some other way, which is needed only here.

    A connection is kept only once both of its ends have shown that they hold `key`.
    """

    def __init__(
        self,
        rank: int,
        host: str,
        key: bytes,
        all_gather: Callable[[bytes], Sequence[bytes]],
        timeout: float,
    ) -> None:
        self._rank = rank
        self._peers: dict[int, socket.socket] = {}
        self._inboxes = defaultdict[int, bytearray](bytearray)
        name = secrets.token_hex(16)  # So that no other listener has this one's key.

        def on_wait() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError("timed out")

        listener = Listener(host, 0, sign(key, "mesh", name), self._admit)
        with ExitStack() as unless_connected, closing(listener):
            unless_connected.callback(self.close)
            card = json.dumps([host, listener.port, name]).encode()
            cards = [json.loads(each) for each in all_gather(card)]
            deadline = time.monotonic() + timeout
            for other, (their_host, port, their_name) in enumerate(cards[:rank]):
                self._peers[other] = peer = socket.create_connection((their_host, port), timeout)
                channel = Channel(peer, is_caller=True)
                finish(channel.greet(sign(key, "mesh", their_name)), on_wait)
                finish(channel.send(str(rank).encode()), on_wait)
            while len(self._peers) < len(cards) - 1:
                on_wait()
                listener.turn(_POLL_MS / 1000)
            unless_connected.pop_all()
        for peer in self._peers.values():
            peer.setblocking(False)

    def _admit(self, channel: Channel) -> Steps[None]:
        rank, _ = yield from channel.receive(most=16)
        self._peers[int(rank)] = channel.socket
        yield HAND_OVER

    def all_gather(
        self,
        key: int,
        payload: Buffer,
        on_wait: Callable[[Callable[[], object]], None],
        more: Sequence[Buffer] = (),
        rooms: Iterable[memoryview] = (),
    ) -> list[tuple[int, Buffer]]:
        """Every member's key and payload, which lasts until the next call.

        Raises `OSError` if a connection breaks. `on_wait` is called whenever nothing has moved for
        a while, and may raise. It gets a function that says whether anything has arrived since.

        Two members may each send as much `more`. It fills the other's `rooms`, of which the next
        is asked for only once the last is full.
        """
        messages = [(key, payload)] * (len(self._peers) + 1)
        header = _HEADER.pack(key, len(payload) + sum(map(len, more)))

        def receive(rank: int, peer: socket.socket) -> Steps[None]:
            wake_for = partial(_wake_for, peer)
            yield from fill(peer, room := memoryview(bytearray(_HEADER.size)), wake_for)
            their_key, length = _HEADER.unpack(room)
            length, further = (len(payload), rooms) if room == header else (length, ())
            messages[rank] = their_key, (room := self._inbox(rank, length))
            for each in chain([room], further):
                yield from fill(peer, each, wake_for)

        # All transfers move at once, or full buffers would deadlock.
        transfers = {write(peer, [header, payload, *more]): peer for peer in self._peers.values()}
        transfers |= {receive(rank, peer): peer for rank, peer in self._peers.items()}
        while True:
            awaited = defaultdict[socket.socket, int](int)
            for transfer, peer in transfers.items():
                if event := next(transfer, 0):
                    awaited[peer] |= select.POLLIN if event == EVENT_READ else select.POLLOUT
            if not awaited:
                return messages
            poller = select.poll()
            for peer, events in awaited.items():
                poller.register(peer, events)
            if not poller.poll(_POLL_MS):
                on_wait(partial(poller.poll, 0))

    def _inbox(self, rank: int, length: int) -> memoryview:
        """Memory for a message. It is kept, so the next chunk of a gradient finds it cached."""
        if length > _MOST_KEPT:
            return allocate(length)
        if length > len(self._inboxes[rank]):
            self._inboxes[rank] = bytearray(length)
        return memoryview(self._inboxes[rank])[:length]

    def detach(self) -> dict[int, socket.socket]:
        """Hand the connections over, by member, to a caller with a protocol of its own."""
        peers, self._peers = self._peers, {}
        return peers

    def hung_up(self) -> list[int]:
        """The members whose connections have closed. Any thread may ask."""
        poller, ranks = select.poll(), {peer.fileno(): rank for rank, peer in self._peers.items()}
        for descriptor in ranks.keys() - {-1}:
            poller.register(descriptor, _HUNG_UP)
        return [ranks[descriptor] for descriptor, _ in poller.poll(0)]

    def close(self, hangs_up: bool = True) -> None:
        """A forked child must not hang up: the connections are its parent's too."""
        for peer in self._peers.values():
            with suppress(OSError), peer:
                if hangs_up:
                    peer.shutdown(socket.SHUT_RDWR)


def _wake_for(peer: socket.socket, nbytes: int) -> None:
    """Wake only once these have arrived, or many have: on a fast link, waking costs more than
    reading a packet does. More than a part of the system's buffer might never arrive."""
    with suppress(OSError):
        most = min(peer.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) // 4, _MOST_AWAITED)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, min(nbytes, most))
