"""Heap, the public interface to the allocator in `_allocator.arena`."""

from collections.abc import Iterable
from typing import Any, NoReturn, Self

from memtype import Cache
from memtype._vendors import HeapName
from memtype.heap import _arguments, _backends, _frameworks
from memtype.heap._allocator.arena import Arena, sweep
from memtype.heap._buffer import Buffer
from memtype.heap._errors import INHERITED
from memtype.heap._stats import HeapStats
from memtype.support import enrol

CHUNK_SIZE = 256 << 20
RESERVE = 128 << 30
ALIGN = 256


class Owner:
    """What Heap and SymmetricHeap have in common."""

    name: str
    _arena: Arena

    def _own(self, arena: Arena, name: str | None) -> None:
        self._arena = arena
        self.name = enrol("heap", name, self, arena.stats)

    @property
    def _closed(self) -> bool:
        return bool(self._arena.refusal)

    def stats(self) -> HeapStats:
        """The heap's counters, read after reclaiming the freed blocks that are no longer in use."""
        self._arena.settle()
        return self._arena.stats()

    def close(self) -> None:
        """Frees every handle, waits for the device, and gives all memory back.

        While a view, a lease or a queue still holds a block, the memory stays mapped. It is
        unmapped after the last of them lets go.
        """
        self._arena.close()
        sweep(thorough=True)

    def __enter__(self) -> Self:
        self._arena.check()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._arena.refusal != INHERITED:
            self.close()

    def __del__(self) -> None:
        if hasattr(self, "_arena"):
            self._arena.abandoned = True

    def __reduce__(self) -> NoReturn:
        raise TypeError("A heap cannot be pickled or copied. Share buffers with memtype.heap.send.")

    def __repr__(self) -> str:
        arena = self._arena
        device = "" if arena.backend.device is None else f":{arena.backend.device}"
        state = "closed" if arena.refusal else f"{arena.stats().mapped_bytes} bytes mapped"
        return f"<{type(self).__name__} {self.name!r} on {arena.backend.name}{device}, {state}>"


class Heap(Owner):
    """An allocator whose memory needs no driver query to detect, and can be shared.

    - `backend`: "host" (sealed memfds), "cuda" or "hip".
    - `device`: the GPU; by default the current one, or 0.
    - `chunk_size`: the largest piece that is mapped at once. Each host chunk takes an fd.
    - `reserve`: the bytes of addresses to reserve, and so the most that the heap can hold.
    - `peers`: further GPUs that may use the memory. Each needs peer access.
    - `numa_node`: on a GPU back end, makes the heap pinned host memory on that node.
    - `address`: the address at which to reserve, used only if that range is free.
    - `cache`, `name`: the cache in which chunks are recorded, and the name in statistics.

    Chunks are mapped on demand, from 2 MiB and doubling up to `chunk_size`. CUDA chunks are
    RDMA-capable where the device allows. Buffers take multiples of 256 bytes, are placed by best
    fit, and may span chunks. On the host, a buffer of 32 MiB or more that needs new chunks gets its
    pages at once, as with `alloc`.
    """

    __module__ = "memtype.heap"

    def __init__(
        self,
        backend: HeapName = "host",
        *,
        device: int | None = None,
        chunk_size: int = CHUNK_SIZE,
        reserve: int = RESERVE,
        peers: Iterable[int] = (),
        numa_node: int | None = None,
        address: int = 0,
        cache: Cache | None = None,
        name: str | None = None,
    ) -> None:
        chunk_size = _arguments.size("chunk_size", chunk_size, 1)
        reserve = _arguments.size("reserve", reserve, 1)
        address = _arguments.size("address", address)
        cache = _arguments.cache_or_default(cache)
        source = _backends.find(backend, device, tuple(peers), numa_node)
        sweep(thorough=True)
        self._own(Arena(source, cache, chunk_size, reserve, address), name)

    def alloc(self, nbytes: int, align: int = ALIGN, *, exclusive: bool = False) -> Buffer:
        """A Buffer, not zeroed. With `exclusive`, its chunks never hold another buffer."""
        if type(nbytes) is not int or nbytes < 0:
            nbytes = _arguments.size("nbytes", nbytes)
        if align is not ALIGN:
            align = _arguments.alignment(align)
        arena = self._arena
        if exclusive:
            return arena.grow_or_reclaim(nbytes, align, exclusive=True)
        return arena.take(nbytes, align) or arena.grow_or_reclaim(nbytes, align)

    def trim(self) -> int:
        """Gives idle chunks back to the system, and returns their size in bytes.

        If there are idle chunks, this first waits for the device. The chunks are kept where
        unmapping would not free their memory, as in some ROCm releases.
        """
        sweep(thorough=True)
        return self._arena.trim()

    def cupy_allocator(self, nbytes: int) -> Any:
        """Pass this to `cupy.cuda.set_allocator`, and CuPy's arrays come from this heap."""
        return _frameworks.cupy_memory(self._arena, nbytes)

    def torch_pool(self) -> Any:
        """A new `torch.cuda.MemPool` that takes its segments from this heap.

        Turns on torch's allocator option `release_lock_on_cudamalloc`, which must stay on.

        torch splits the segments itself, and gives them back when the pool is gone. `use_mem_pool`
        applies only to the thread that calls it. `backward` runs on another thread, and so does not
        use the pool, unless `torch.autograd.set_multithreading_enabled(False)` is in force.
        """
        return _frameworks.torch_pool(self._arena)
