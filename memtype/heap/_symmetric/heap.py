"""A heap in which each buffer has the same offset on every rank.

Every rank runs the same allocator over the same calls, but ranks stop using a block at different
times. So a rank does not free an unused block, but reports the block during its next `alloc`. All
ranks free the block together, once every rank has reported it.
"""

import array
import collections
import os
import struct
import threading
import weakref
from typing import NamedTuple

from memtype import Cache
from memtype._vendors import HeapName
from memtype.heap import _arguments, _backends
from memtype.heap._allocator.arena import Arena, sweep
from memtype.heap._allocator.ranges import join
from memtype.heap._backends.base import BASE_ALIGN
from memtype.heap._buffer import Buffer, block_of, ref_to
from memtype.heap._core import Block, Ref
from memtype.heap._errors import HeapError, ShareError
from memtype.heap._fd import closing
from memtype.heap._heap import ALIGN, CHUNK_SIZE, RESERVE, Owner
from memtype.heap._plain import window
from memtype.heap._sharing import frames
from memtype.heap._sharing.export import offer_heap
from memtype.heap._sharing.frames import Deadline
from memtype.heap._sharing.message import Offer
from memtype.heap._sharing.mirror import Mirror
from memtype.heap._sharing.receive import backend_for
from memtype.heap._symmetric import all_gather
from memtype.heap._symmetric.sockets import Mesh, blaming


class _Request(NamedTuple):
    """What a rank sends in each round of `alloc`, followed by the offsets of its unused blocks."""

    nbytes: int  # -1 if the rank's arguments were bad
    align: int
    more: bool  # whether the rank has more offsets to report


_REQUEST = struct.Struct("<qQ?")
_REPORTS = (frames.MAX_BODY - _REQUEST.size) // 8


class _AgreedArena(Arena):
    """An Arena that frees a block only once every rank has reported it as unused."""

    recycles = False

    def __init__(self, backend: _backends.Backend, cache: Cache, chunk_size: int, reserve: int):
        self.unused: dict[int, Block] = {}  # by offset
        self.unreported: collections.deque[int] = collections.deque()
        super().__init__(backend, cache, chunk_size, reserve)

    def _give_back(self, block: Block) -> None:
        offset = block.address - self.base
        if self.refusal:
            super()._give_back(block)
        elif offset not in self.unused:
            self.unused[offset] = block
            self.unreported.append(offset)

    def agree(self, block: Block) -> None:
        with self._lock:
            self._collect()
            self._torn = True
            self.unused.pop(block.address - self.base, None)
            super()._give_back(block)
            self._torn = False

    def forget_history(self) -> None:
        """Rebuilds the free list after an attempt to grow the heap has failed.

        The attempt may have left the ranks' lists different, and they must pick the same offsets.
        """
        with self._lock:
            self._torn = True
            self._collect()

    def _collect(self) -> None:
        if self.refusal and self.unused:
            self.dead += self.unused.values()
            self.unused.clear()
        super()._collect()

    def _pending(self) -> set[Block]:
        return super()._pending().union(list(self.unused.values()))


class SymmetricHeap(Owner):
    """One heap on each rank of a group on one host, which also maps every other rank's memory.

    `group` is a torch.distributed process group or an mpi4py communicator. Opening the heap and
    `alloc` are collective; everything else is local. No wait lasts over `timeout` seconds.

    The other arguments are as for `Heap`. The heap has `rank` and `size`, and no `trim`. The group
    is used once, to find the ranks. The ranks then talk over Unix sockets that admit only members
    who run as the same user. Ranks on another host or in another network namespace are refused.

    If ranks ask for different sizes, or one is out of memory, all get an error and the heap stays
    usable. After a timeout or a rank's death, every `alloc` raises ShareError.
    """

    __module__ = "memtype.heap"
    _arena: _AgreedArena

    def __init__(
        self,
        group: object,
        backend: HeapName = "host",
        *,
        device: int | None = None,
        chunk_size: int = CHUNK_SIZE,
        reserve: int = RESERVE,
        timeout: float | None = 60.0,
        cache: Cache | None = None,
        name: str | None = None,
    ) -> None:
        ranks = all_gather.adapt(group)
        self.rank, self.size = ranks.rank, ranks.size
        self._timeout = _arguments.seconds(timeout)
        self._mesh = Mesh(self.rank)
        self._mirrors: dict[int, Mirror] = {}
        self._refs: dict[int, list[Ref]] = collections.defaultdict(list)  # each rank's chunks
        self._views: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._reports: collections.Counter[int] = collections.Counter()
        self._busy = threading.Lock()  # only detects a second thread in `alloc`
        self._broken = ""
        arena, failure, settings = None, None, ""
        try:
            try:
                sweep(thorough=True)
                arena = _AgreedArena(
                    _backends.find(backend, device),
                    _arguments.cache_or_default(cache),
                    _arguments.size("chunk_size", chunk_size, 1),
                    _arguments.size("reserve", reserve, 1),
                )
                settings = (
                    f"backend={backend!r}, chunk_size={arena.chunk_size}, reserve={arena.reserve} "
                    f"(granules of {arena.unit}, protocol {frames.VERSION})"
                )
            except Exception as error:
                failure = error
            self._mesh.connect(ranks, settings, repr(failure) if failure else "", self._deadline())
            assert arena
            self._own(arena, name)
        except BaseException:
            self._mesh.close()
            if arena:
                arena.close()
            if failure:
                raise failure from None
            raise

    def alloc(self, nbytes: int, align: int = ALIGN) -> Buffer:
        """Collective. Returns a buffer that has the same offset on every rank.

        All ranks must make the same requests, in the same order.
        """
        self._arena.check()
        if self._broken:
            raise ShareError(f"The ranks are out of step since {self._broken}. Close this heap.")
        refusal: Exception | None = None
        try:
            nbytes, align = _arguments.size("nbytes", nbytes), _arguments.alignment(align)
            if align > BASE_ALIGN:
                raise ValueError(f"A symmetric buffer's align is at most {BASE_ALIGN}, not {align}")
        except (TypeError, ValueError, MemoryError) as error:
            refusal, nbytes, align = error, -1, 0  # the other ranks must still be told
        if not self._busy.acquire(blocking=False):
            raise HeapError("alloc is collective, so only one thread at a time may call it")
        try:
            outcome = self._agree(nbytes, align) or refusal or self._alloc(nbytes, align)
        except BaseException as error:
            self._broken = repr(error)
            self._mesh.close()  # so that the others fail now, not at their timeout
            raise
        finally:
            self._busy.release()
        # An error that was returned, not raised, occurs on every rank, so the heap stays usable.
        if isinstance(outcome, Exception):
            raise refusal or outcome
        return outcome

    def peer(self, buffer: Buffer, rank: int) -> Buffer:
        """`rank`'s copy of a buffer.

        No rank reuses the offset while the result, or a view of the result, is held.
        """
        arena = self._arena
        arena.check()
        if not isinstance(buffer, Buffer):
            raise TypeError(f"peer takes a Buffer from this heap, not {type(buffer).__name__}")
        if block_of(buffer).reclaimer is not arena:
            raise HeapError(f"{buffer!r} does not come from this heap's alloc")
        if not 0 <= (rank := _arguments.integer("rank", rank)) < self.size:
            raise ValueError(f"There is no rank {rank} in a group of {self.size}")
        refs, address, info = [ref_to(buffer)], buffer.address, block_of(buffer).info
        if rank != self.rank:
            mirror = self._mirrors[rank]
            for own in arena.chunks_under(address, address + block_of(buffer).size):
                chunk = mirror.chunk_at(own.start - arena.base)  # every rank has the same chunks
                ref = chunk.ref()
                assert ref  # self._refs holds it
                refs.append(ref)
                info = chunk.info
            address += mirror.base - arena.base
        view = window(refs, info, arena.device, address, buffer.nbytes)
        self._views.add(view)
        return view

    def close(self) -> None:
        """Closes this rank's heap. Peers keep their mappings, but their next `alloc` fails."""
        self._mesh.close()
        for view in list(self._views):
            block_of(view).give_up()
        # Closing the arena waits for the device, which may still be using peers' chunks. Only after
        # that is it safe to unmap them.
        self._arena.close()
        self._refs.clear()
        self._mirrors.clear()
        sweep(thorough=True)

    def _deadline(self) -> Deadline:
        return Deadline(self._timeout)

    def _agree(self, nbytes: int, align: int) -> ShareError | None:
        """Compares the ranks' requests, and frees the blocks that all ranks report as unused."""
        arena, more = self._arena, True
        arena.settle()
        while more:
            count = min(len(arena.unreported), _REPORTS)
            offsets = array.array("Q", [arena.unreported.popleft() for _ in range(count)])
            mine = _REQUEST.pack(nbytes, align, bool(arena.unreported)) + offsets.tobytes()
            messages = self._mesh.exchange(mine, self._deadline()).values()
            requests = [_Request(*_REQUEST.unpack_from(message)) for message in messages]
            more = any(request.more for request in requests)
            for message in messages:
                for offset in array.array("Q", message[_REQUEST.size :]):
                    self._reports[offset] += 1
                    if self._reports[offset] == self.size:
                        del self._reports[offset]
                        arena.agree(arena.unused[offset])
        if len({(request.nbytes, request.align) for request in requests}) == 1:
            return None
        asked = "; ".join(
            f"rank {rank}: " + ("bad arguments" if size < 0 else f"{size} bytes, align {multiple}")
            for rank, (size, multiple, _) in enumerate(requests)
        )
        return ShareError(
            f"The ranks asked for different sizes ({asked}). Pass the same arguments on every rank."
        )

    def _alloc(self, nbytes: int, align: int) -> Buffer | Exception:
        arena = self._arena
        if buffer := arena.take(nbytes, align):
            return buffer
        old = {chunk.serial for chunk in arena.ready_chunks()}
        outcome: Buffer | Exception
        try:
            outcome, report = arena.grow(nbytes, align), ""
        except Exception as error:
            outcome, report = error, f"{type(error).__name__}: {error}"[:500]
        failures = self._mesh.exchange(report.encode(), self._deadline())
        for rank, failure in failures.items():
            if failure and isinstance(outcome, Buffer):
                arena.agree(block_of(outcome))
                arena.unmap_idle(spared=old)
                kind = MemoryError if failure.startswith(b"MemoryError") else ShareError
                outcome = kind(f"Rank {rank} could not grow its heap. {failure.decode()}")
        if not isinstance(outcome, Buffer):
            arena.forget_history()
        else:
            for start, end in join(c.span for c in arena.ready_chunks() if c.serial not in old):
                self._swap_chunks(start, end)
        return outcome

    def _swap_chunks(self, start: int, end: int) -> None:
        arena, deadline = self._arena, self._deadline()
        fds: list[int] = []
        try:
            # An offer's first fd tells the sender when the receiver is done with the memory. This
            # heap does not use it, so send a dummy.
            fds.append(os.open(os.devnull, os.O_RDONLY))
            offer = offer_heap(arena, start, end - start, fds, again=False)
            for rank, link in self._mesh.links.items():
                with blaming(rank):
                    offer.write(link, fds, deadline)
        finally:
            list(closing(fds))
        for rank, link in self._mesh.links.items():
            fds = []
            try:
                with blaming(rank):
                    self._map(rank, Offer.read(link, fds, deadline), fds[1:], offer)
            finally:
                list(closing(fds))

    def _map(self, rank: int, offer: Offer, fds: list[int], mine: Offer) -> None:
        arena, refs = self._arena, self._refs[rank]
        if rank not in self._mirrors:
            backend = backend_for(offer, arena.backend.device)
            self._mirrors[rank] = Mirror.open(backend, arena.cache, (0, arena.reserve), refs)
        if not (_shape(offer) == _shape(mine) and self._mirrors[rank].attach(offer, fds, refs)):
            raise ShareError(
                "Its heap has grown differently. Use one memtype version on every rank."
            )


def _shape(offer: Offer) -> object:
    return offer.extent, offer.offset, offer.nbytes, [(p.offset, p.size) for p in offer.pieces]
