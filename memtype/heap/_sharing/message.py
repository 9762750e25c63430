"""The message that describes shared memory."""

import itertools
import socket
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from memtype import _vendors
from memtype.heap._sharing import frames
from memtype.heap._sharing.frames import Deadline, malformed

# The ways to share memory, called routes. The route decides what follows a message's head.
CHUNKS = 1  # a Piece and an fd for each chunk, in more frames if one frame cannot hold them all
LEGACY = 2  # the bytes that identify one plain allocation, padded to the size of a Piece

HEAD = struct.Struct("<B7s16s16sqQQQQq")
PIECE = struct.Struct("<QQQ")

_BACKENDS = ("host", *_vendors.having("ipc"))  # HEAD has room for names of up to 7 bytes
_BATCH = frames.MAX_FDS - 1  # the first frame also carries the loan's fd, called the ticket
_MAX_PIECES = 1 << 16
_MAX_EXTENT = 1 << 56


class Piece(NamedTuple):
    """Describes one chunk: which it is, and where it lies in the exporter's reservation."""

    serial: int  # the chunk's unique number in the exporter, or 0 if it is not a heap's chunk
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


@dataclass(slots=True)
class Offer:
    route: int
    backend: str
    uuid: bytes  # of the device
    reservation_id: bytes
    numa_node: int | None
    extent: int  # the size of the reservation, or of the allocation
    offset: int
    nbytes: int
    pieces: list[Piece] = field(default_factory=list)
    name: bytes = b""
    # Set to the sender's uid if the fds expose more memory than this buffer. In that case, only
    # that user or root may receive them.
    only_user: int | None = None

    def write(self, sock: socket.socket, fds: list[int], deadline: Deadline) -> None:
        """Sends the offer. `fds` must hold the fd from `Loan.ticket`, and then the memory's fds."""
        exporter = self.route, self.backend.encode(), self.uuid, self.reservation_id
        node = -1 if self.numa_node is None else self.numa_node
        place = self.extent, self.offset, self.nbytes, len(self.pieces or self.name)
        head = HEAD.pack(*exporter, node, *place, -1 if self.only_user is None else self.only_user)
        records = list(itertools.starmap(PIECE.pack, self.pieces))
        body = head + (b"".join(records[:_BATCH]) or self.name.ljust(PIECE.size))
        frames.write(sock, body, fds[: _BATCH + 1], deadline)
        for first in range(_BATCH, len(records), _BATCH):
            body = b"".join(records[first : first + _BATCH])
            frames.write(sock, body, fds[first + 1 : first + 1 + _BATCH], deadline)

    @staticmethod
    def read(sock: socket.socket, fds: list[int], deadline: Deadline) -> "Offer":
        body = frames.read(sock, fds, deadline, HEAD.size + PIECE.size)
        if len(body) < HEAD.size or not fds:
            raise malformed("its header is truncated, or it has no fds")
        head = HEAD.unpack_from(body)
        route, backend, uuid, key, node, extent, offset, nbytes, count, user = head
        backend = backend.rstrip(b"\0").decode("ascii", "replace")
        if backend not in _BACKENDS or node >= 1 << 16:
            raise malformed(f"it names the back end {backend!r} and the NUMA node {node}")
        if not offset + (nbytes or 1) <= extent <= _MAX_EXTENT:
            raise malformed(f"{nbytes} bytes at {offset} do not fit a range of {extent}")
        offer = Offer(route, backend, uuid, key, None if node < 0 else node, extent, offset, nbytes)
        offer.only_user = None if user < 0 else user
        if route == LEGACY and backend != "host":
            offer.name = body[HEAD.size : HEAD.size + count]
        elif route == CHUNKS and 0 < count <= _MAX_PIECES:
            offer._read_pieces(count, body[HEAD.size :], sock, fds, deadline)
        else:
            raise malformed(f"it has the route {route} and {count} chunks")
        return offer

    def _read_pieces(
        self, count: int, records: bytes, sock: socket.socket, fds: list[int], deadline: Deadline
    ) -> None:
        pieces = self.pieces
        while True:
            if len(records) != min(_BATCH, count - len(pieces)) * PIECE.size:
                raise malformed(f"its length is wrong for {count} chunks")
            pieces += itertools.starmap(Piece, PIECE.iter_unpack(records))
            if len(fds) != len(pieces) + 1:
                raise malformed(f"it came with {len(fds)} fds, and needs {len(pieces) + 1}")
            if len(pieces) == count:
                break
            records = frames.read(sock, fds, deadline.begun())
        start = end = pieces[0].offset
        for _, offset, size in pieces:
            if offset != end or not size:
                raise malformed("its chunks do not cover its buffer")
            end += size
        if not (start <= self.offset and self.offset + (self.nbytes or 1) <= end <= self.extent):
            raise malformed("its chunks do not cover its buffer")
