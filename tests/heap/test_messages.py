"""Messages that are wrong: each gets an error, and leaves no fd or mapping behind."""

import contextlib
import os
import random
import socket
import zlib

import pytest

from memtype import MemtypeError
from memtype.heap import ShareError, _fd, receive, send
from memtype.heap._sharing import frames
from memtype.heap._sharing.frames import PREFIX
from memtype.heap._sharing.message import HEAD, PIECE
from tests.heap.peer import Peer
from tests.heap.rigs import MiB


class Message:
    """A real message for a buffer over two chunks, taken apart."""

    def __init__(self, heap, pair):
        send(pair[0], heap.alloc(6 * MiB))
        self.data, self.fds, _, _ = socket.recv_fds(pair[1], 1 << 16, 16)
        self.body = self.data[PREFIX.size :]
        self.head = list(HEAD.unpack_from(self.body))
        self.pieces = [list(piece) for piece in PIECE.iter_unpack(self.body[HEAD.size :])]

    def frame(self, body=None, *, version=frames.VERSION, fds=3, length=None):
        if body is None:
            body = HEAD.pack(*self.head) + b"".join(PIECE.pack(*piece) for piece in self.pieces)
        length = len(body) if length is None else length
        return PREFIX.pack(frames.MAGIC, version, fds, length, zlib.crc32(body)) + body

    def with_head(self, index, value):
        self.head[index] = value
        return self.frame(), self.fds

    def with_larger_last_chunk(self):
        self.pieces[-1][2] += 4 * MiB
        return self.frame(), self.fds

    def with_gap(self):
        self.pieces[-1][1] += 2 * MiB
        return self.frame(), self.fds


@pytest.fixture
def message(heap, pair, settled):
    message = Message(heap, pair)
    yield message
    list(_fd.closing(message.fds))


FAULTS = {
    "cut in the prefix": (lambda m: (m.data[:5], m.fds), "truncated"),
    "cut in the body": (lambda m: (m.data[:-5], m.fds), "truncated"),
    "short head": (lambda m: (m.frame(m.body[:9]), m.fds), "truncated"),
    "oversized": (lambda m: (m.frame(length=1 << 30), m.fds), "oversized"),
    "padded": (lambda m: (m.frame(m.body + bytes(24)), m.fds), "length"),
    "foreign": (lambda m: (b"GET / HTTP/1.1\r\n\r\n", m.fds), "does not come from"),
    "newer": (lambda m: (m.frame(version=99), m.fds), "version 99"),
    "corrupt": (lambda m: (m.data[:-1] + b"\1", m.fds), "checksum"),
    "no fds": (lambda m: (m.data, []), "0 fds"),
    "too few fds": (lambda m: (m.data, m.fds[:2]), "2 fds"),
    "too many fds": (lambda m: (m.data, m.fds * 50), "150 fds"),
    "too few fds, as stated": (lambda m: (m.frame(fds=2), m.fds[:2]), "2 fds"),
    "wrong fds": (lambda m: (m.data, m.fds[:1] * 3), "sealed|cannot be mapped"),
    "unknown route": (lambda m: m.with_head(0, 9), "route"),
    "unknown back end": (lambda m: m.with_head(1, b"os"), "back end"),
    "huge reservation": (lambda m: m.with_head(5, 1 << 63), "do not fit"),
    "buffer beyond its chunks": (lambda m: m.with_head(7, 20 * MiB), "do not cover"),
    "gap between chunks": (Message.with_gap, "do not cover"),
    "size beyond the fd's": (Message.with_larger_last_chunk, "holds|cannot be mapped"),
}


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_SEQPACKET])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_message(message, rig, cache, kind, fault):
    make, reason = FAULTS[fault]
    data, fds = make(message)
    before = rig.resources(), cache.ranges()
    left, right = socket.socketpair(socket.AF_UNIX, kind)
    with left, right:
        socket.send_fds(left, [data], fds)
        left.close()
        with pytest.raises(ShareError, match=reason) as caught:
            receive(right, cache=cache)
    assert (rig.resources(), cache.ranges()) == before, caught


@pytest.mark.parametrize("rig", ["host"], indirect=True)
def test_random_changes_give_an_error_or_a_readable_buffer(message, rig, cache, pair):
    generator, refused = random.Random(0), 0
    before = rig.resources()
    for _ in range(400):
        body = bytearray(message.body)
        body[generator.randrange(len(body))] ^= 1 << generator.randrange(8)
        socket.send_fds(pair[0], [message.frame(bytes(body))], message.fds)
        try:
            with receive(pair[1], cache=cache) as theirs:
                assert bytes(memoryview(theirs)[::4096]).strip(b"\0") == b""
        except (MemtypeError, MemoryError):
            refused += 1
    assert 0 < refused < 400
    assert rig.resources() == before


def test_a_peer_that_stalls_half_way_times_out(message, rig, cache, pair, monkeypatch):
    monkeypatch.setattr(frames, "PATIENCE", 0.05)
    before = rig.resources()
    socket.send_fds(pair[0], [message.data[:30]], message.fds)
    pair[1].settimeout(None)
    with pytest.raises(TimeoutError):
        receive(pair[1], cache=cache)
    assert rig.resources() == before


@pytest.mark.parametrize("rig", ["host"], indirect=True)
def test_a_peer_killed_half_way(rig, cache, settled):
    with Peer("host") as peer:
        peer("import socket; a, b = socket.socketpair(); send(a, Heap().alloc(8))")
        peer(
            "data, fds, _, _ = socket.recv_fds(b, 999, 9); socket.send_fds(sock, [data[:30]], fds)"
        )
        peer.kill()
        before = rig.resources()
        with pytest.raises(ShareError, match="truncated"):
            receive(peer.sock, cache=cache)
        assert rig.resources() == before
        with pytest.raises(EOFError, match="died"):
            receive(peer.sock, cache=cache)


def test_silence_a_full_socket_and_a_closed_one(host, pair):
    with pytest.raises(ShareError, match="Timed out"):
        receive(pair[1], timeout=0.01)
    pair[0].setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while True:
            pair[0].send(bytes(4096))
    buffer = host.alloc(8)
    with pytest.raises(TimeoutError):
        send(pair[0], buffer, timeout=0.01)
    pair[1].close()
    with pytest.raises(ShareError, match="closed"):
        send(pair[0], buffer)
    buffer.free()
    assert host.stats().pending_bytes == 0


@pytest.mark.parametrize("rig", ["host"], indirect=True)
def test_a_peer_cannot_shrink_a_host_chunk(message, cache, pair):
    with pytest.raises(PermissionError):
        os.ftruncate(message.fds[1], 0)
    with open(_fd.memfd("unsealed"), "wb") as file:
        file.truncate(8 * MiB)
        socket.send_fds(pair[0], [message.data], [message.fds[0], file.fileno(), file.fileno()])
    with pytest.raises(ShareError, match="sealed against shrinking"):
        receive(pair[1], cache=cache)
