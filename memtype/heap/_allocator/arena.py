"""The allocator behind a Heap: blocks in a Reservation."""

from collections.abc import Container

from memtype import Cache, MemInfo, MemType
from memtype.heap._allocator.free_list import QUANTUM
from memtype.heap._allocator.ranges import join, round_up
from memtype.heap._allocator.reservation import Chunk, Reservation, reservations
from memtype.heap._backends.base import BASE_ALIGN, Backend
from memtype.heap._backends.pages import LARGE
from memtype.heap._buffer import Buffer
from memtype.heap._core import Block
from memtype.heap._errors import INHERITED, HeapError
from memtype.heap._lifetime.collector import ENOUGH, Collector
from memtype.heap._lifetime.standalone import standalone
from memtype.heap._stats import HeapStats

_CLOSED = "This heap is closed. Open a new one."
_REENTERED = "A finalizer or signal handler interrupted this heap, and may only free from it."


class Arena(Reservation):
    abandoned = False  # its Heap was dropped without close()
    recycles = True  # False if other processes must agree before a freed block is reused

    def __init__(
        self, backend: Backend, cache: Cache, chunk_size: int, reserve: int, preferred: int = 0
    ) -> None:
        self._info = MemInfo(MemType.UNKNOWN)  # of the latest chunk; chunks differ only in bounds
        self._sizes = [0] * 65  # allocations, by the base-2 logarithm of their size
        super().__init__(backend, cache, chunk_size, reserve, preferred)

    def check(self) -> None:
        if self.refusal:
            raise HeapError(self.refusal)
        if self._lock._is_owned():
            raise HeapError(_REENTERED)

    def take(self, nbytes: int, align: int) -> Buffer | None:
        """A block from the chunks that are mapped already, or None if they have no room."""
        if self._lock._is_owned():
            raise HeapError(_REENTERED)
        size = (nbytes + QUANTUM - 1) & -QUANTUM or QUANTUM
        dead = self.dead
        with self._lock:
            if len(dead) == 1 and self.recycles and not (self._torn or self.refusal):
                # Fast path: a loop that frees a block and asks for the same size gets the same
                # range straight back.
                old = dead[0]
                address = old.address
                if (
                    old.size == size
                    and not (address % align or old.holders or old.undo or self.waiting)
                    and self.live.get(address) is old
                ):
                    block = Block(self, dead, old.info, address, nbytes, size)
                    again = Buffer(block)
                    self.live[address] = block
                    del dead[0]
                    self._sizes[(nbytes - 1).bit_length()] += 1
                    return again
            if dead or self._torn:
                self._collect()
            if not self.waiting and (buffer := self._take(nbytes, size, align)):
                return buffer
        # An array that was sent, or a view of a peer's buffer, has a standalone block that may be
        # keeping one of this heap's blocks alive. So reclaim standalone blocks first.
        standalone.poll()
        self.poll()
        if buffer := self._collect_and_take(nbytes, size, align):
            return buffer
        self._poll_before_growth(max(size, self._step()))
        return self._collect_and_take(nbytes, size, align)

    def _collect_and_take(self, nbytes: int, size: int, align: int) -> Buffer | None:
        with self._lock:
            self._collect()
            return self._take(nbytes, size, align)

    def _poll_before_growth(self, nbytes: int) -> None:
        standalone.poll_before_growth(nbytes)
        self.poll_before_growth(nbytes)

    def grow_or_reclaim(self, nbytes: int, align: int, *, exclusive: bool = False) -> Buffer:
        """Like `grow`, but if addresses, memory or fds run out, reclaims blocks and retries."""
        if exclusive:
            self.check()
            self._poll_before_growth(nbytes)
        try:
            return self.grow(nbytes, align, exclusive=exclusive)
        except (MemoryError, OSError):
            if not (self.waiting or standalone.waiting):
                raise
        self.settle()
        buffer = None if exclusive else self.take(nbytes, align)
        return buffer or self.grow(nbytes, align, exclusive=exclusive)

    def _take(self, nbytes: int, size: int, align: int) -> Buffer | None:
        """Call with the lock held."""
        if self.refusal:
            raise HeapError(self.refusal)
        buffer = None
        self._torn = True
        if address := self._free.take(size, align):
            block = Block(self, self.dead, self._info, address, nbytes, size)
            # Make the Buffer first, so that an exception from here on frees the block.
            buffer = Buffer(block)
            self.live[address] = block
            self._taken += size
            self._sizes[(nbytes - 1).bit_length()] += 1
        self._torn = False
        return buffer

    def grow(self, nbytes: int, align: int, *, exclusive: bool = False) -> Buffer:
        """A block that lies, at least in part, in new chunks."""
        self.check()
        self._unmap_going()
        size = round_up(nbytes or 1, self.unit if exclusive else QUANTUM)
        if exclusive and self.backend.uniform and align > BASE_ALIGN:
            raise ValueError(
                f"On this back end an exclusive buffer's align is at most {BASE_ALIGN}"
            )
        new: list[Chunk] = []
        block = None
        try:
            with self._lock:
                self._collect()
                if self.refusal:
                    raise HeapError(self.refusal)
                self._torn = True
                if not (address := self._claim(size, align, exclusive, new)):
                    self._torn = False
                    raise self._exhausted(nbytes)
                end = address + size
                block = Block(self, self.dead, self._info, address, nbytes, size)
                # The Ref keeps the block live, so that a concurrent close() cannot free the
                # reservation while we map the chunks.
                buffer, ref = Buffer(block), block.ref()
                self.live[address] = block
                self._taken += size
                if not exclusive:
                    self._free.cut(address, end, [chunk.span for chunk in new])
                self._torn = False
            for chunk in new:
                block.info = self._info = self._map(chunk)
            if size >= LARGE:
                for low, high in join(chunk.span for chunk in new):
                    self.backend.fault_in(max(low, address), min(high, end))
            collector.watch(sum(chunk.size for chunk in new))
            with self._lock:
                self._collect()
                self._torn = True
                block.undo = new if exclusive else None
                for chunk in new:
                    chunk.ready = True
                    self._ready += 1
                    self._mapped += chunk.size
                    if chunk.start < address:
                        self._free.give(chunk.start, address)
                    if end < chunk.end:
                        self._free.give(end, chunk.end)
                self._sizes[(nbytes - 1).bit_length()] += 1
                self._torn = False
        except BaseException:
            if new or block:
                self._abort(block, new)
            raise
        del ref
        return buffer

    def _abort(self, block: Block | None, new: list[Chunk]) -> None:
        with self._lock:
            self._torn = True
            if block and self.live.get(block.address) is block:
                del self.live[block.address]
            # Keep any chunk that became ready, because another thread may have a block in it by
            # now.
            self._retire([c for c in new if not c.ready and self.chunks.get(c.start) is c])
        self._unmap_going()

    def _exhausted(self, nbytes: int) -> MemoryError:
        stats = self.stats()
        return MemoryError(
            f"The heap has no room for {nbytes} contiguous bytes: of the {self.reserve} reserved, "
            f"{stats.used_bytes} are used and {stats.pending_bytes} wait for queues or importers. "
            "Free some buffers, or open the heap with a larger reserve."
        )

    def collect(self) -> None:
        # In a finalizer, this thread may already hold the lock. If so, leave the dead blocks for
        # the next call into the heap.
        if not self._lock._is_owned():
            with self._lock:
                self._collect()

    def _collect(self) -> None:
        """Reclaims the blocks in `dead`, which have no references left. Call with the lock held.

        A block leaves `dead` only once it has been dealt with, so this is safe to repeat after an
        interrupt.
        """
        if self._torn:
            self._derive()
        self._torn = True
        count = 0
        for block in self.dead:
            count += 1
            if self.live.get(block.address) is not block:
                pass
            elif block.holders:
                self.waiting[block] = None
                self.unmarked.append(block)
            else:
                if self.waiting:
                    self.waiting.pop(block, None)
                self._give_back(block)
        del self.dead[:count]
        self._torn = False

    def _give_back(self, block: Block) -> None:
        """Call with the lock held and `_torn` set."""
        address, size = block.address, block.size
        # Only an exclusive block has an `undo`, which lists its chunks. A peer may still have those
        # chunks mapped, so we unmap them instead of reusing them.
        if block.undo:
            self._retire(block.undo)
        del self.live[address]
        self._taken -= size
        if not block.undo:
            self._free.give(address, address + size)

    def poll(self, *, everything: bool = False) -> None:
        super().poll(everything=everything)
        if self.eager and not self.live and not self._lock._is_owned():
            self._finish()

    def settle(self) -> None:
        """Takes back every block that has nothing left to wait for, and runs pending unmaps."""
        if self.refusal == INHERITED:
            raise HeapError(INHERITED)
        if not self._lock._is_owned():
            standalone.poll(everything=True)
            self.poll(everything=True)
            self._unmap_going()

    def trim(self) -> int:
        """Gives idle chunks back to the system, where that can be done. Returns their size."""
        self.check()
        self.settle()
        self._exports.clear()
        return self.unmap_idle() if self.backend.unmap_frees_memory else 0

    def unmap_idle(self, spared: Container[int] = ()) -> int:
        """Unmaps idle chunks, except those whose serial is in `spared`. Returns their size."""
        if not self._idle_chunks(spared):
            return 0
        # Wait for the device first. A queue that was never bound may still be using a freed block,
        # and would fault if we unmapped it.
        self.backend.synchronize()
        with self._lock:
            idle = self._idle_chunks(spared)
            self._torn = True
            self._retire(idle)
        self._unmap_going()
        return sum(chunk.size for chunk in idle)

    def _idle_chunks(self, spared: Container[int]) -> list[Chunk]:
        with self._lock:
            self._collect()
            return [
                chunk
                for start, end in self._free.all()
                if end - start >= self.unit
                for chunk in self.chunks_under(start, end)
                if start <= chunk.start and chunk.end <= end and chunk.serial not in spared
            ]

    def close(self) -> None:
        if self.refusal == INHERITED:
            raise HeapError(INHERITED)
        if self._lock._is_owned():
            raise HeapError(_REENTERED)
        if self not in reservations:
            return
        with self._lock:
            # Do not wait for importers: no block will be reused, and an importer keeps its own
            # chunks alive.
            self.refusal, self.waits_for_importers = _CLOSED, False
            for block in list(self.live.values()):
                block.give_up()
        self.settle()  # puts a marker in each bound queue
        self.backend.synchronize()
        try:
            self.settle()
            if not self.live:
                self._finish()
        finally:
            # Setting `eager` lets other threads give blocks back and unmap chunks. Set it last, or
            # close() could return while another thread is still unmapping.
            self.eager = True

    def _pending(self) -> set[Block]:
        return {*list(self.waiting), *self.dead}

    def stats(self) -> HeapStats:
        """Takes no lock and calls no driver, so a signal handler may call it."""
        pending = [block.size for block in self._pending() if self.live.get(block.address) is block]
        taken, chunks, mapped = self._taken, self._ready, self._mapped
        if self._torn:
            ready = self.ready_chunks()
            taken = sum(block.size for block in list(self.live.values()))
            chunks, mapped = len(ready), sum(chunk.size for chunk in ready)
        sizes = {1 << bits: count for bits, count in enumerate(self._sizes) if count}
        allocations = sum(sizes.values())
        return HeapStats(
            chunks=chunks,
            mapped_bytes=mapped,
            used_bytes=max(0, taken - sum(pending)),
            pending_bytes=sum(pending),
            allocations=allocations,
            frees=max(0, allocations - len(self.live) + len(pending)),
            driver_calls=self.backend.calls,
            backend_seconds=self.backend.seconds,
            sizes=sizes,
        )


def arena_at(address: int) -> Arena | None:
    return next((arena for arena in list(reservations) if arena.base <= address < arena.end), None)


def sweep(*, thorough: bool = False, background: bool = False) -> None:
    """Reclaims the blocks that belong to no heap, and the blocks of closed heaps.

    With `thorough`, it also checks every waiting block, closes unused heaps that the program
    dropped without close(), and lets the collector thread finish its current round.

    With `background`, it closes no GPU heap. Closing one waits for the device, which would break
    any stream capture that the program has under way.
    """
    standalone.poll(everything=thorough)
    for arena in list(reservations):
        if arena.eager:
            arena.poll(everything=thorough)
        elif thorough and arena.abandoned and not (background and arena.device is not None):
            arena.poll(everything=True)
            if not arena.stats().used_bytes:
                arena.close()
    if thorough:
        collector.wait()


def _collect_in_background() -> bool:
    sweep(thorough=True, background=True)
    heaps = (arena.eager or arena._mapped >= ENOUGH for arena in list(reservations))
    return bool(standalone.live or standalone.waiting or standalone.dead) or any(heaps)


collector = Collector(_collect_in_background)
