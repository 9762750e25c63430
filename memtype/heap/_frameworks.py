"""A heap as the allocator of CuPy and of torch."""

import ctypes
import warnings
from typing import Any

from memtype.heap._allocator.arena import Arena
from memtype.heap._buffer import ref_to
from memtype.heap._core import Ref, drop_freed_segments, free_segment_function
from memtype.heap._lifetime.standalone import torch_segments

_ALIGN = 512  # what both frameworks' own allocators give
_POINTER, _SIZE, _INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_Allocate = ctypes.CFUNCTYPE(_POINTER, _SIZE, _INT, _POINTER)


def cupy_memory(arena: Arena, nbytes: int) -> Any:
    _need_gpu(arena)
    import cupy

    device = cupy.cuda.runtime.getDevice()
    ref = _take(arena, nbytes, device, cupy.cuda.get_current_stream())
    memory = cupy.cuda.UnownedMemory(ref.block.address, nbytes, ref, device)
    return cupy.cuda.MemoryPointer(memory, 0)


def torch_pool(arena: Arena) -> Any:
    _need_gpu(arena)
    import torch

    _unlock_around_allocations(torch)

    def allocate(nbytes: int, device: int, stream: int | None) -> int | None:
        try:
            drop_freed_segments(torch_segments)
            ref = _take(arena, nbytes, device, stream or 0)
            torch_segments[ref.block.address] = ref
        except BaseException as error:
            # An exception cannot pass through C. torch reads a NULL result as out of memory.
            if not isinstance(error, MemoryError):
                warnings.warn(
                    f"The heap could not allocate for torch: {error!r}",
                    RuntimeWarning,
                    stacklevel=1,
                )
            return None
        return ref.block.address

    callback = _Allocate(allocate)
    address = ctypes.cast(callback, _POINTER).value
    allocator = torch._C._cuda_customAllocator(address, free_segment_function())
    # torch keeps bare pointers to these, and may call them after the pool and this module are gone.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((callback, allocator)))
    with torch.cuda.device(arena.backend.device):
        return torch.cuda.MemPool(allocator)


def _unlock_around_allocations(torch: Any) -> None:
    """Makes torch release its allocator's lock while it asks for a segment.

    Otherwise two threads could deadlock. One holds the allocator's lock, and needs the GIL to take
    a segment from a heap. The other holds the GIL, and waits for that lock in a call such as
    `torch.cuda.memory_stats()`.
    """
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    if settings.get("release_lock_on_cudamalloc"):
        return
    # Setting one option resets some others, so the program's own settings are given again.
    last = next(value for key, value in settings.items() if key.endswith("_ALLOC_CONF"))
    options = [last.strip(" ,"), "release_lock_on_cudamalloc:True"]
    apply = getattr(torch._C, "_accelerator_setAllocatorSettings", None)  # its newer name
    (apply or torch.cuda.memory._set_allocator_settings)(",".join(filter(None, options)))


def _need_gpu(arena: Arena) -> None:
    arena.check()
    if arena.backend.device is None:
        raise ValueError("Only a heap on a GPU can be a GPU framework's allocator")


def _take(arena: Arena, nbytes: int, device: int, stream: object) -> Ref:
    if device != arena.backend.device:
        raise ValueError(
            f"This heap is on device {arena.backend.device}, and memory was asked for on device "
            f"{device}. Open a heap for each device."
        )
    buffer = arena.take(nbytes, _ALIGN) or arena.grow_or_reclaim(nbytes, _ALIGN)
    buffer.bind(stream)
    return ref_to(buffer)
