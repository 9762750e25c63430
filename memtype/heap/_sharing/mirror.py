"""An importer's copy of a part of an exporter's reservation, with its chunks in the same places.

The reservation and each chunk are standalone blocks. A buffer holds its chunks, and a chunk holds
the reservation, so each is unmapped after its last user. A thread that finds a chunk half mapped or
half unmapped does not wait, but maps its buffer in a new Mirror.
"""

import bisect
import os
import threading
from collections.abc import Hashable
from operator import itemgetter
from typing import NamedTuple

from memtype import Cache, MemInfo
from memtype.heap._allocator.ranges import Range
from memtype.heap._backends.base import Backend, record
from memtype.heap._core import Block, Ref
from memtype.heap._lifetime.standalone import standalone
from memtype.heap._sharing.frames import malformed
from memtype.heap._sharing.message import Offer, Piece
from memtype.heap._undo import Repeatable, Undo

_start, _end = itemgetter(0), itemgetter(1)

mirrors: dict[Hashable, "Mirror"] = {}  # the latest for each exporter and span
os.register_at_fork(after_in_child=mirrors.clear)


class _Mapped(NamedTuple):
    piece: Piece
    block: Block


class Mirror:
    def __init__(self, backend: Backend, cache: Cache, span: Range, block: Block) -> None:
        self.backend, self.cache, self.block = backend, cache, block
        self.span = span  # the range of the exporter's offsets that this Mirror has room for
        self.base = 0  # where the exporter's offset 0 would lie
        # One description for all of a heap's chunks, which differ only in their bounds.
        self._info: MemInfo | None = None
        self._chunks: dict[int, _Mapped] = {}  # by offset
        # The ranges of offsets that chunks have claimed, sorted and disjoint. A range may stay in
        # the list after its chunk has gone.
        self._claims: list[Range] = []
        self._claiming = threading.Lock()  # covers `_claims`, and is never waited for

    @staticmethod
    def open(backend: Backend, cache: Cache, span: Range, refs: list[Ref]) -> "Mirror":
        """Makes a Mirror, and appends a Ref for it to `refs`.

        The Mirror lasts until that Ref and all the Mirror's chunks have gone.
        """
        start, end = span
        if end % backend.granularity:
            raise malformed(f"a reservation of {end} bytes is not a multiple of the granularity")
        undo = Undo(backend.active)
        refs.append(standalone.start(undo))
        mirror = Mirror(backend, cache, span, refs[-1].block)
        with backend.active():
            mirror.block.address = backend.reserve(end - start, undo)
        mirror.base = mirror.block.address - start
        return mirror

    def chunk_at(self, offset: int) -> Block:
        return self._chunks[offset].block

    def publish(self, key: Hashable) -> None:
        """Lets later imports from the same exporter find this Mirror.

        The caller must hold a Ref to the Mirror's block.
        """

        def withdraw() -> None:
            if mirrors.get(key) is self:
                mirrors.pop(key, None)

        self.block.undo[0].append(withdraw)
        mirrors[key] = self

    def attach(self, offer: Offer, fds: list[int], refs: list[Ref]) -> bool:
        """Adds a Ref for each of the offer's chunks, and maps those that are not here yet.

        Returns False if another chunk is in the way.
        """
        for piece, fd in zip(offer.pieces, fds, strict=True):
            if known := self._chunks.get(piece.offset):
                if known.piece != piece or not known.block.size or not (ref := known.block.ref()):
                    return False
                refs.append(ref)
            elif not self._map(piece, fd, refs):
                return False
        return True

    def _map(self, piece: Piece, fd: int, refs: list[Ref]) -> bool:
        backend = self.backend
        if (piece.offset | piece.size) % backend.granularity:
            raise malformed("a chunk's offset or size is not a multiple of the granularity")
        undo = Undo(backend.active, keep=self.block.ref())
        refs.append(standalone.start(undo))
        block = refs[-1].block
        chunk = _Mapped(piece, block)
        undo.append(Repeatable(self._unclaim, chunk))
        if not self._claim(chunk):
            return False
        address = block.address = self.base + piece.offset
        with backend.active():
            backend.map(address, piece.size, backend.adopt(fd, piece.size, undo), undo)
            if self._info and piece.serial:
                info = self._info._at(address, piece.size)
            else:
                info = backend.describe_chunk(address, piece.size)
        block.info = self._info = record(self.cache, info, undo, imported=True)
        # Set the size last, because other threads take it to mean that the chunk is mapped.
        block.size = piece.size
        return True

    def _claim(self, chunk: _Mapped) -> bool:
        """Claims the range of offsets at which a chunk is to be mapped.

        Returns False if an older chunk still occupies part of it, or another thread is claiming.
        """
        start, end, claims = chunk.piece.offset, chunk.piece.end, self._claims
        if not self._claiming.acquire(blocking=False):
            return False
        try:
            first = bisect.bisect_right(claims, start, key=_end)
            last = bisect.bisect_left(claims, end, key=_start)
            if any(offset in self._chunks for offset, _ in claims[first:last]):
                return False
            claims[first:last] = [(start, end)]
            self._chunks[start] = chunk
            return True
        finally:
            self._claiming.release()

    def _unclaim(self, chunk: _Mapped) -> None:
        if self._chunks.get(chunk.piece.offset) is chunk:
            del self._chunks[chunk.piece.offset]
