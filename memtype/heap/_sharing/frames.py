"""Frames on a Unix socket: a versioned prefix, a body, and fds."""

import array
import math
import select
import socket
import struct
import time
import zlib
from collections.abc import Sequence
from typing import Any

from memtype.heap import _arguments
from memtype.heap._errors import PeerClosedError, PeerTimeoutError, ShareError
from memtype.heap._undo import call_into

MAGIC = b"MTYP"
VERSION = 2
PREFIX = struct.Struct("<4sHHII")  # magic, version, fds, the body's length, its CRC-32
MAX_BODY = 16 << 10
MAX_FDS = 253  # the kernel's limit for one message
PATIENCE = 5.0  # seconds for the rest of a message that has begun

# Room for the ancillary data of one message: its fds, and any credentials that come with them.
_CONTROL = socket.CMSG_SPACE(4 * MAX_FDS) + socket.CMSG_SPACE(256)
_RECEIVE = int(socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC)
_SEND = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_NO_USER = 0xFFFFFFFF
_RIGHTS = socket.SOL_SOCKET, socket.SCM_RIGHTS
_CUT = int(socket.MSG_CTRUNC)

# Getters for a socket's family and type as plain integers. They are faster than the properties of
# socket.socket, which look up an enum each time.
_family, _type = (vars(socket.SocketType)[name].__get__ for name in ("family", "type"))


class Deadline:
    def __init__(self, seconds: float | None) -> None:
        self._end = math.inf if seconds is None else time.monotonic() + seconds

    def left(self) -> float:
        return max(0.0, self._end - time.monotonic())

    def begun(self) -> "Deadline":
        """The deadline for the rest of a message that has begun to arrive."""
        return Deadline(min(PATIENCE, max(self.left(), 1.0)))

    def wait(self, sock: socket.socket, event: int, what: str) -> None:
        poller = select.poll()
        poller.register(sock, event)
        while not poller.poll(min(self.left(), 3600) * 1000):
            if not self.left():
                raise PeerTimeoutError(
                    f"Timed out waiting for {what}. Check that the peer is running, or pass a "
                    "longer timeout."
                )


def begin(sock: object, timeout: float | None) -> Deadline:
    """Checks the arguments of a send or a receive, and starts its clock."""
    if not isinstance(sock, socket.socket):
        raise TypeError(f"Expected a Unix socket, not {type(sock).__name__}")
    if sock.fileno() < 0:
        raise ShareError("The socket is closed")
    if _family(sock) != socket.AF_UNIX:
        raise ShareError(
            "Memory is shared by passing fds, which only an AF_UNIX socket can do. Between hosts, "
            "register it with the nixl or verbs registrar."
        )
    return Deadline(sock.gettimeout() if timeout is None else _arguments.seconds(timeout))


def peer_user(sock: socket.socket) -> int | None:
    """The uid at the other end: the user who connected, listened, or made the socket pair."""
    raw = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(raw)
    return None if user == _NO_USER else int(user)


def malformed(fault: str) -> ShareError:
    return ShareError(
        f"The peer sent a bad message: {fault}. Close this socket, and use it for nothing but "
        "memtype.heap.send and receive while a buffer is on its way."
    )


def write(sock: socket.socket, body: bytes, fds: Sequence[int], deadline: Deadline) -> None:
    data = PREFIX.pack(MAGIC, VERSION, len(fds), len(body), zlib.crc32(body)) + body
    control = [(*_RIGHTS, array.array("i", fds))] if fds else []
    # If the socket has a timeout, poll before sending. Otherwise sendmsg would wait for that
    # timeout instead of for our deadline.
    must_wait = bool(sock.gettimeout())
    while data:
        if must_wait:
            deadline.wait(sock, select.POLLOUT, "the peer to read")
        try:
            data, control = data[sock.sendmsg([data], control, _SEND) :], []
        except BlockingIOError:
            must_wait = True
        except ConnectionError:
            raise PeerClosedError("The peer has closed the socket, or has died") from None
        except OSError as error:
            raise ShareError(
                f"Sending failed: {error}. The socket must be connected, and fds on their way "
                "count against ulimit -n."
            ) from None


def read(sock: socket.socket, fds: list[int], deadline: Deadline, least: int = 0) -> bytes:
    """Returns the next frame's body.

    `least` is the size of the smallest valid body, so that much can be read along with the prefix.
    The frame's fds are appended to `fds`, and the caller must close them even after an error.
    """
    before = len(fds)
    stream = _type(sock) == socket.SOCK_STREAM
    data = _read_some(sock, PREFIX.size + (least if stream else MAX_BODY + 1), fds, deadline)
    if not data:
        raise PeerClosedError("The peer has closed the socket, or has died")
    if len(data) < PREFIX.size:
        data = _read_rest(sock, data, PREFIX.size, fds, deadline)
    magic, version, count, length, checksum = PREFIX.unpack_from(data)
    if magic != MAGIC:
        raise malformed("it does not come from memtype.heap.send")
    if version != VERSION:
        raise ShareError(
            f"The peer speaks version {version} of the sharing protocol, and this process version "
            f"{VERSION}. Install the same memtype on both sides."
        )
    if length > MAX_BODY or len(data) > PREFIX.size + length:
        raise malformed("it is oversized")
    if len(data) < PREFIX.size + length:
        data = _read_rest(sock, data, PREFIX.size + length, fds, deadline)
    body = data[PREFIX.size :]
    if zlib.crc32(body) != checksum:
        raise malformed("its checksum is wrong")
    if len(fds) - before != count:
        raise malformed(f"it came with {len(fds) - before} fds, and needs {count}")
    return body


def _read_rest(
    sock: socket.socket, data: bytes, length: int, fds: list[int], deadline: Deadline
) -> bytes:
    stream, deadline = _type(sock) == socket.SOCK_STREAM, deadline.begun()
    while len(data) < length:
        if not (more := stream and _read_some(sock, length - len(data), fds, deadline)):
            raise malformed(f"it was truncated, to {len(data)} bytes of {length} or more")
        data += more
    return data


def _read_some(sock: socket.socket, length: int, fds: list[int], deadline: Deadline) -> bytes:
    messages: list[Any] = []
    while True:
        deadline.wait(sock, select.POLLIN, "a message, or for the rest of one")
        try:
            data, _, flags, _ = call_into(messages, sock.recvmsg, length, _CONTROL, _RECEIVE)
            fds += _fds_in(messages)
        except BlockingIOError:
            continue
        except ConnectionError:
            return b""
        except OSError as error:
            raise ShareError(f"Receiving failed: {error}. The socket must be connected.") from None
        except BaseException:  # an interrupt
            fds += _fds_in(messages)
            raise
        if flags & _CUT:
            raise ShareError("Some of the peer's fds were dropped on arrival. Raise ulimit -n.")
        return bytes(data)


def _fds_in(messages: list[Any]) -> list[int]:
    fds: list[int] = []
    for _, control, _, _ in messages:
        for level, kind, payload in control:
            if (level, kind) == _RIGHTS:
                fds += array.array("i", payload[: len(payload) & ~3])
    return fds
