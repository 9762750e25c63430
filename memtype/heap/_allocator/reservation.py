"""A heap's reservation and the chunks in it.

The reservation is a range of addresses. A chunk is memory that is mapped into it, a hole is a part
with no chunk, and a block is the part of the chunks that one buffer takes.

`live` and `chunks` are the truth, and each change to them is atomic. The free lists and the totals
are derived from them. A KeyboardInterrupt can come at any point of an update, so `_torn` is set
while an update runs. A thread that takes the lock and finds `_torn` set rebuilds the free lists and
the totals.

The lock covers only this bookkeeping. Chunks are mapped and unmapped outside it.
"""

import bisect
import itertools
import math
import os
from typing import Any

from memtype import Cache, MemInfo
from memtype._locks import RLock
from memtype.heap._allocator.free_list import FreeList
from memtype.heap._allocator.ranges import Range, gaps, plan, round_up
from memtype.heap._backends import Gpu
from memtype.heap._backends.base import BASE_ALIGN, Backend, record
from memtype.heap._errors import INHERITED
from memtype.heap._fd import Fd
from memtype.heap._lifetime.reclaim import Reclaimer
from memtype.heap._sharing.loans import LoanFile
from memtype.heap._undo import Undo, call_into

_FIRST_CHUNK = 2 << 20
_KEPT_EXPORTS = 64

reservations: dict[Any, None] = {}  # every Arena that still has its reservation
_serials = itertools.count(1)


class Chunk:
    def __init__(self, span: Range, undo: Undo, exclusive: bool) -> None:
        self.start, self.end = self.span = span
        self.size = self.end - self.start
        self.serial = next(_serials)
        self.undo = undo
        self.exclusive = exclusive  # True if the chunk never holds more than one buffer
        self.handle: Any = None
        self.ready = False  # False while it is being mapped or unmapped


class Reservation(Reclaimer):
    def __init__(
        self, backend: Backend, cache: Cache, chunk_size: int, reserve: int, preferred: int = 0
    ) -> None:
        super().__init__()
        self.backend, self.cache, self.device = backend, cache, backend.device
        multiple = max(backend.granularity, BASE_ALIGN) if backend.uniform else backend.granularity
        self.chunk_size = round_up(min(chunk_size, reserve), multiple)
        self.unit = self.chunk_size if backend.uniform else backend.granularity
        # Chunks end at multiples of this where they can, because a huge page needs both its address
        # and its offset within the chunk to be aligned.
        self._grid = math.gcd(self.chunk_size, BASE_ALIGN)
        self.reserve = round_up(reserve, self.unit)
        self.id = os.urandom(16)
        self.chunks: dict[int, Chunk] = {}  # by start
        self.refusal = ""  # if not empty, why the heap can no longer be used
        # Held open, so that each send need not create a LoanFile and close it again.
        self._loans: LoanFile | None = LoanFile.with_room()
        self._lock: Any = RLock()
        self._free = FreeList()  # the ranges that are mapped, and in no block
        self._starts: list[int] = []  # the keys of `chunks`, in order
        self._taken = 0  # bytes in live blocks
        self._ready = self._mapped = 0  # ready chunks, and their bytes
        self._torn = False
        self._going: dict[Chunk, None] = {}  # the chunks that are to be unmapped
        self._exports: dict[Chunk, Fd] = {}  # fds kept open for later sends, oldest first
        reservation = Undo(backend.active)
        try:
            with backend.active():
                self.base = backend.reserve(self.reserve, reservation, preferred)
        except BaseException:
            reservation.run()
            raise
        self.end = self.base + self.reserve
        self.span = self.base, self.end
        self._holes = FreeList([self.span])  # the ranges that are in no chunk
        self._reservation = [reservation]  # in a list, so that only one thread can pop it
        reservations[self] = None

    def ready_chunks(self) -> list[Chunk]:
        return [chunk for chunk in list(self.chunks.values()) if chunk.ready]

    def chunks_under(self, start: int, end: int) -> list[Chunk]:
        """The ready chunks that overlap a range, in order."""
        with self._lock:
            if self._torn:
                self._derive()
                self._torn = False
            first = max(0, bisect.bisect_right(self._starts, start) - 1)
            near = self._starts[first : bisect.bisect_left(self._starts, end)]
            return [c for c in map(self.chunks.__getitem__, near) if c.ready and start < c.end]

    def export(self, chunk: Chunk, fds: list[int], *, again: bool) -> None:
        """Appends a new fd for a chunk that is in use.

        With `again`, the chunk may be sent again, so a copy of the fd stays open. That saves the
        slowest steps of a send: creating a GPU chunk's fd, and closing the last copy of that fd.
        """
        if not isinstance(self.backend, Gpu):  # a host chunk's handle is already an fd
            call_into(fds, os.dup, chunk.handle)
            return
        if (kept := self._exports.get(chunk)) is None:
            with self.backend.active():
                kept = Fd(self.backend.export(chunk.handle))
            os.set_inheritable(kept.number, False)
            if again:
                self._exports[chunk] = kept
                for oldest in list(self._exports)[:-_KEPT_EXPORTS]:
                    self._exports.pop(oldest, None)
        call_into(fds, os.dup, kept.number)

    def _step(self) -> int:
        """The least that the heap grows by: its current size, up to `chunk_size`.

        So a small heap stays small, and a growing heap doubles.
        """
        return min(round_up(max(_FIRST_CHUNK, self._mapped), self.unit), self.chunk_size)

    def _claim(self, size: int, align: int, exclusive: bool, new: list[Chunk]) -> int:
        """Finds room for a block, and returns its address, or 0.

        Appends to `new` the chunks that the caller must map. The caller must hold the lock and have
        set `_torn`.
        """
        best = max(align, self._grid) if size >= BASE_ALIGN else align
        if exclusive and (address := self._holes.take(size, best)):
            starts = range(address, address + size, self.chunk_size)
            spans = list(itertools.pairwise([*starts, address + size]))
        elif place := self._search(size, align, exclusive):
            address, spans = place
            if spans:
                (low, _), (_, high) = spans[0], spans[-1]
                self._holes.cut(low, high, [])
        else:
            return 0
        new += [Chunk(span, Undo(self.backend.active), exclusive) for span in spans]
        self.chunks.update({chunk.start: chunk for chunk in new})
        for chunk in new:
            bisect.insort(self._starts, chunk.start)
        return address

    def _search(self, size: int, align: int, exclusive: bool) -> tuple[int, list[Range]] | None:
        """Looks for room in and beside every hole, and if that fails, in all the free space.

        The caller must hold the lock.
        """
        holes = sorted(self._holes.all())
        if exclusive:
            return plan((), holes, size, align, self.unit, self.chunk_size, 0, 1)
        shape = holes, size, align, self.unit, self.chunk_size, self._step(), self._grid
        return plan(self._free.beside(holes), *shape) or plan(self._free.all(), *shape)

    def _map(self, chunk: Chunk) -> MemInfo:
        with self.backend.active():
            chunk.handle = self.backend.create(chunk.size, chunk.undo)
            self.backend.map(chunk.start, chunk.size, chunk.handle, chunk.undo)
            info = self.backend.describe_chunk(chunk.start, chunk.size)
        return record(self.cache, info, chunk.undo)

    def _derive(self) -> None:
        """Rebuilds the free lists and totals from `live` and `chunks`. Call with the lock held."""
        ready = self.ready_chunks()
        absent = gaps(self.span, [chunk.span for chunk in ready])
        taken = [(start, start + block.size) for start, block in self.live.items()]
        self._free = FreeList(gaps(self.span, [*absent, *taken]))
        self._taken = sum(end - start for start, end in taken)
        self._holes = FreeList(gaps(self.span, [chunk.span for chunk in self.chunks.values()]))
        self._starts = sorted(self.chunks)
        self._ready, self._mapped = len(ready), sum(chunk.size for chunk in ready)

    def _retire(self, chunks: list[Chunk]) -> None:
        """Queues chunks for `_unmap_going` to unmap. Call with the lock held and `_torn` set."""
        for chunk in chunks:
            self._going[chunk] = None
            if chunk.ready:
                chunk.ready = False
                self._ready -= 1
                self._mapped -= chunk.size

    def _unmap_going(self) -> None:
        while self._going:
            chunk = None
            try:
                with self._lock:
                    if not self._going:
                        return
                    chunk = next(reversed(self._going))
                    self._going.popitem()
                    if chunk.ready:  # `_retire` was interrupted before it finished with this chunk
                        continue
                self._exports.pop(chunk, None)  # an open fd would keep the chunk's memory alive
                chunk.undo.run()
                with self._lock:
                    if self.chunks.get(chunk.start) is chunk:
                        self._remove(chunk)
            except BaseException:
                if chunk:
                    self._going[chunk] = None
                raise

    def _remove(self, chunk: Chunk) -> None:
        """Forgets a chunk that has been unmapped. Call with the lock held."""
        torn, self._torn = self._torn, True
        del self.chunks[chunk.start]
        if not torn:
            del self._starts[bisect.bisect_left(self._starts, chunk.start)]
            self._holes.give(*chunk.span)
            self._torn = False

    def _finish(self) -> None:
        """Unmaps every chunk, and then frees the reservation. No block may be live."""
        with self._lock:
            self._torn = True
            self._retire(self.ready_chunks())
        self._unmap_going()
        with self._lock:
            # Another thread may still be unmapping a chunk, or may have taken the reservation to
            # free it.
            if self.chunks or not self._reservation:
                return
            reservation = self._reservation.pop()
        try:
            reservation.run()
        except BaseException:
            self._reservation.append(reservation)
            raise
        self._loans = None
        reservations.pop(self, None)

    def _disown(self) -> None:
        """In a forked child, drops everything except the mappings, which views may still use."""
        self.refusal, self._lock, self.eager = INHERITED, RLock(), False
        self.dead.clear()
        self.waiting.clear()
        self._exports.clear()


def _disown_all() -> None:
    for reservation in reservations:
        reservation._disown()
    reservations.clear()


os.register_at_fork(after_in_child=_disown_all)
