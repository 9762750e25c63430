"""A Unix socket between each pair of ranks.

The process group is used to exchange the sockets' names, since only a socket can carry fds.
"""

import contextlib
import hmac
import json
import os
import select
import socket
import struct
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from memtype.heap._errors import ShareError
from memtype.heap._fd import closing
from memtype.heap._sharing import frames
from memtype.heap._sharing.frames import Deadline
from memtype.heap._symmetric.all_gather import Group

_CARD_BYTES = 1024
_RANK = struct.Struct("<I")

_meshes: "weakref.WeakSet[Mesh]" = weakref.WeakSet()


class Mesh:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.links: dict[int, socket.socket] = {}  # by rank
        _meshes.add(self)

    def connect(self, group: Group, settings: str, failure: str, deadline: Deadline) -> None:
        """Collective. A rank that could not start passes its `failure`, so that nobody waits."""
        with _socket() as listener:
            name, secret = f"memtype-{os.urandom(12).hex()}", os.urandom(16).hex()
            listener.bind("\0" + name)
            listener.listen(socket.SOMAXCONN)
            card = {"host": host_id(), "name": name, "secret": secret, "settings": settings}
            card["failure"] = failure.encode("ascii", "replace").decode()[:100]
            answers = group.gather(json.dumps(card).encode().ljust(_CARD_BYTES), deadline)
            cards = _check_cards(answers, card)
            for rank in range(self.rank):
                self._dial(rank, cards[rank], deadline)
            while len(self.links) < group.size - 1:
                self._accept(listener, secret, group.size, deadline)

    def _dial(self, rank: int, card: dict[str, str], deadline: Deadline) -> None:
        link = self.links[rank] = _socket()
        with blaming(rank):
            try:
                link.connect("\0" + card["name"])
            except OSError as error:
                raise ShareError(f"Its socket cannot be reached ({error})") from None
            if frames.peer_user(link) != os.geteuid():
                raise ShareError("It runs as another user. Run all ranks as one.")
            frames.write(link, _RANK.pack(self.rank) + card["secret"].encode(), (), deadline)

    def _accept(self, listener: socket.socket, secret: str, size: int, deadline: Deadline) -> None:
        """Accepts one connection, and hangs up unless the peer is our user and is in the group."""
        deadline.wait(listener, select.POLLIN, "the other ranks to connect")
        link = listener.accept()[0]
        with contextlib.ExitStack() as cleanup, contextlib.suppress(ShareError):
            cleanup.enter_context(link)
            if frames.peer_user(link) == os.geteuid():
                hello = read_plain(link, deadline.begun())
                if hmac.compare_digest(hello[_RANK.size :], secret.encode()):
                    (rank,) = _RANK.unpack_from(hello)
                    if self.rank < rank < size and self.links.setdefault(rank, link) is link:
                        cleanup.pop_all()

    def exchange(self, message: bytes, deadline: Deadline) -> dict[int, bytes]:
        """Every rank's message, by rank, ours included."""
        for rank, link in self.links.items():
            with blaming(rank):
                frames.write(link, message, (), deadline)
        messages = {self.rank: message}
        for rank, link in self.links.items():
            with blaming(rank):
                messages[rank] = read_plain(link, deadline)
        return dict(sorted(messages.items()))

    def close(self) -> None:
        for link in self.links.values():
            link.close()


@contextlib.contextmanager
def blaming(rank: int) -> Iterator[None]:
    try:
        yield
    except ShareError as error:
        raise type(error)(f"Rank {rank}: {error}") from None


def read_plain(link: socket.socket, deadline: Deadline) -> bytes:
    fds: list[int] = []
    try:
        return frames.read(link, fds, deadline)
    finally:
        list(closing(fds))


def host_id() -> str:
    """An id that is equal for processes with the same kernel and network namespace."""
    boot = socket.gethostname()
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    with contextlib.suppress(OSError):
        return f"{boot} {os.readlink('/proc/self/ns/net')}"
    return boot


def _check_cards(answers: list[bytes], mine: dict[str, str]) -> list[Any]:
    try:
        cards = [{key: json.loads(answer)[key] for key in mine} for answer in answers]
    except (ValueError, KeyError, TypeError):
        raise ShareError(
            "Some rank is in a different collective call, or has another version of memtype"
        ) from None
    for rank, card in enumerate(cards):
        if card["failure"]:
            raise ShareError(f"Rank {rank} could not open its heap: {card['failure']}")
    for rank, card in enumerate(cards):
        if card["host"] != mine["host"]:
            raise ShareError(
                f"Rank {rank} is on another host, or in another network namespace, and memory "
                "cannot be mapped from there. Give each host its own group, and between hosts use "
                "the nixl or verbs registrar."
            )
        if card["settings"] != mine["settings"]:
            raise ShareError(
                f"Rank {rank} opened the heap with {card['settings']}, and this rank with "
                f"{mine['settings']}. They must agree."
            )
    return cards


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _close_inherited() -> None:
    """Closes the sockets in a forked child. Left open, they would hide its parent's death."""
    for mesh in _meshes:
        mesh.close()


os.register_at_fork(after_in_child=_close_inherited)
