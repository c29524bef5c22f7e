"""What a connection believes, from callers and listeners that lack its key."""

import json
import socket
import struct
import threading
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest

from shoal.cluster import channel as module
from shoal.cluster.channel import BadMessage, Channel, Listener, WrongSecret, finish
from shoal.cluster.secret import sign
from shoal.groups.mesh import Mesh

KEY = b"the job's key"


class Recorded(socket.socket):
    def sendmsg(self, parts, *rest):
        self.sent = [*getattr(self, "sent", []), b"".join(parts)]
        return super().sendmsg(parts, *rest)


def complete(steps):
    return finish(steps, lambda: None)


@contextmanager
def listening():
    """A listener's port, and the texts that it has believed. It sends each message back."""
    believed, stop = [], threading.Event()

    def talk(channel):
        while True:
            text, frames = yield from channel.receive()
            believed.append(text)
            yield from channel.send(text, frames)

    def serve():
        with closing(listener):
            while not stop.is_set():
                listener.turn(0.01)

    listener = Listener("127.0.0.1", 0, KEY, talk)
    (thread := threading.Thread(target=serve)).start()
    try:
        yield listener.port, believed
    finally:
        stop.set()
        thread.join()


@contextmanager
def calling(port, key=KEY):
    with Recorded() as connection:
        connection.connect(("127.0.0.1", port))
        complete((channel := Channel(connection, is_caller=True)).greet(key))
        yield channel


def ask(channel, text, frames=()):
    complete(channel.send(text, frames))
    return complete(channel.receive())


def await_hang_up(connection):
    connection.settimeout(30)
    with suppress(ConnectionError):
        while connection.recv(4096):
            pass


def test_frames_of_any_length_and_number_arrive():
    frames = [bytes([n % 256]) * (n % 40) for n in range(3000)] + [b"x" * (9 << 20)]
    with listening() as (port, _), calling(port) as channel:
        assert ask(channel, b"text", frames) == (b"text", frames)


def test_a_recording_is_not_believed_on_its_own_connection_or_on_a_new_one():
    with listening() as (port, believed), calling(port) as channel:
        ask(channel, b"once")
        recording = channel.socket.sent
        assert KEY not in b"".join(recording)
        with socket.create_connection(("127.0.0.1", port)) as again:
            again.sendall(b"".join(recording))
            await_hang_up(again)
        channel.socket.sendall(recording[-1])
        await_hang_up(channel.socket)
        assert believed == [b"once"]


def test_a_caller_does_not_believe_a_listener_without_the_key():
    with listening() as (port, _), pytest.raises(WrongSecret), calling(port, b"another key"):
        pass
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as ours,
        server.accept()[0] as theirs,
    ):
        theirs.sendall(module.MAGIC + b"n" * 48)
        with pytest.raises(WrongSecret):
            complete(Channel(ours, is_caller=True).greet(KEY))


def test_silent_callers_hold_nobody_up_and_only_so_many_are_kept(monkeypatch):
    monkeypatch.setattr(module, "_MOST_STRANGERS", 3)
    monkeypatch.setattr(module, "_CROWDED_SECONDS", 0.5)
    with listening() as (port, _), ExitStack() as stack:
        place = "127.0.0.1", port
        silent = [stack.enter_context(socket.create_connection(place)) for _ in range(5)]
        with calling(port) as channel:
            assert ask(channel, b"hello")[0] == b"hello"
        await_hang_up(silent[0])
        monkeypatch.setattr(module, "_STRANGER_SECONDS", 0)
        await_hang_up(silent[-1])


@pytest.mark.parametrize("claim", ["text", "frames", "bytes"])
def test_sizes_over_the_limits_are_refused_even_from_a_holder_of_the_key(claim):
    with listening() as (port, believed), calling(port) as channel:
        sizes = struct.pack("<Q", module.MOST_BYTES + 1)
        signature = sign(channel._key, True, 0, sizes, b"")
        counts = {"text": (module.MOST_TEXT_BYTES + 1, 0), "frames": (0, module.MOST_FRAMES + 1)}
        channel.socket.sendall(struct.pack("<QQ", *counts.get(claim, (0, 1))) + signature + sizes)
        await_hang_up(channel.socket)
        assert not believed


def test_a_mesh_admits_only_its_members_and_limits_their_messages():
    cards, meshes, barrier = [None] * 2, [None] * 2, threading.Barrier(2, timeout=30)

    def join(rank):
        def all_gather(card):
            cards[rank] = card
            barrier.wait()
            if rank:  # It has read the card in the store, as anyone can.
                _, port, name = json.loads(cards[0])
                with pytest.raises(WrongSecret), calling(port, sign(b"", "mesh", name)):
                    pass
            return cards

        meshes[rank] = Mesh(rank, "127.0.0.1", KEY, all_gather, 30)

    (thread := threading.Thread(target=join, args=[0])).start()
    join(1)
    thread.join()
    with closing(meshes[0]) as first, meshes[1].detach()[0] as second:
        second.sendall(struct.pack("<QQ", 0, module.MOST_BYTES + 1))
        with pytest.raises(BadMessage, match="over the limit"):
            first.all_gather(0, b"", lambda has_moved: None)
