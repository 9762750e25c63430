"""How `memtype top` reaches the processes of this host.

Each process listens on an abstract Unix socket, which leaves no file behind. The process reads
nothing from a connection: it sends one dump and hangs up. Each end talks only to processes of the
same user, or of root.
"""

import contextlib
import os
import re
import select
import socket
import struct
import time
from collections.abc import Callable

from memtype._report.dump.background import start_thread

_PREFIX = "memtype-live-"
_SEND_SECONDS = 2
_CHECK_MILLISECONDS = 2000
"""How often an idle server checks that the program has not closed the server's descriptor."""
_REST = 30
"""After each answer, the server sleeps for `_REST` times the CPU time that the answer took.

The pause bounds the server's cost, however many viewers ask.
"""


def _peer_user(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    user: int = struct.unpack("iIi", credentials)[1]
    return user


class Server:
    def __init__(self, answer: Callable[[], str]) -> None:
        self._answer = answer
        # The name has a random part, because two containers can share a network namespace and each
        # have a process with this pid.
        name = f"\0{_PREFIX}{os.geteuid()}-{os.getpid()}-{os.urandom(4).hex()}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.setblocking(False)
            listener.bind(name)
            listener.listen()
            self._inode = os.fstat(listener.fileno()).st_ino
            # Keep only the number. If the program closed and reused the descriptor, a socket
            # object's finalizer would close the program's file.
            self._fd = listener.detach()
        start_thread(self._serve)

    def _is_ours(self) -> bool:
        try:
            return os.fstat(self._fd).st_ino == self._inode
        except OSError:
            return False

    def _wait_for_viewer(self) -> bool:
        """Waits for a connection. Returns False if the program has closed our descriptor.

        The program may reuse the descriptor for a socket of its own, and a blocking `accept` would
        then steal the program's connection. So this waits in `poll`, and checks the descriptor
        afterwards. A small window remains, between that check and `accept`.
        """
        poller = select.poll()
        poller.register(self._fd, select.POLLIN)
        while self._is_ours():
            try:
                if poller.poll(_CHECK_MILLISECONDS):
                    return self._is_ours()
            except OSError:  # poll fails if the program has set RLIMIT_NOFILE to 0
                time.sleep(0.1)
        return False

    def _accept(self) -> socket.socket:
        kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
        listener = socket.socket(socket.AF_UNIX, kind, 0, self._fd)
        try:
            return listener.accept()[0]
        finally:
            listener.detach()

    def _serve(self) -> None:
        while self._wait_for_viewer():
            started = time.thread_time()
            try:
                with self._accept() as connection:
                    if _peer_user(connection) in (os.geteuid(), 0):
                        connection.settimeout(_SEND_SECONDS)
                        connection.sendall(self._answer().encode(), socket.MSG_NOSIGNAL)
            except Exception:  # the viewer left, or descriptors ran out
                time.sleep(0.1)
            time.sleep(_REST * (time.thread_time() - started))

    def close_in_child(self) -> None:
        if self._is_ours():
            os.close(self._fd)


def listening() -> list[str]:
    """The names of this user's sockets. Root gets everyone's."""
    user = str(os.geteuid() or r"\d+")
    with open("/proc/net/unix", errors="replace") as table:
        names = re.findall(rf" @({_PREFIX}{user}-\d+-[0-9a-f]{{8}})$", table.read(), re.MULTILINE)
    return sorted(set(names))


def pid_of(name: str) -> int:
    return int(name.split("-")[-2])


def connect(name: str) -> socket.socket | None:
    """A non-blocking socket on which the dump will arrive.

    Returns None if the process is gone, or if its queue of connections is full.
    """
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    with contextlib.suppress(OSError):
        connection.connect("\0" + name)
        if os.geteuid() in (_peer_user(connection), 0):
            return connection
    connection.close()
    return None
