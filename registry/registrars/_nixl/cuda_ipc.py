"""Refuses the ranges that UCX's `cuda_ipc` transport would copy wrongly.

A *chunk* is one physical allocation of virtual memory management (VMM): torch's expandable segments
and a CUDA heap consist of chunks. A `cuda_ipc` key holds the handle of a range's first chunk only,
and the peer copies from beyond that chunk's mapping with no error. Local buffers are affected too,
because UCX may send their keys to the peer and let the peer do the copy.
"""

import ctypes
import os
from collections.abc import Iterable
from pathlib import Path

from registry import RegistrationError

POSIX_FD, FABRIC = 1, 8  # CUmemAllocationHandleType
# CUpointer_attribute: ALLOWED_HANDLE_TYPES, MEMPOOL_HANDLE, MAPPING_BASE_ADDR and MAPPING_SIZE
_WANTED = (ctypes.c_int * 4)(14, 17, 19, 18)


def unsafe_handle_types(libraries: Iterable[str]) -> int:
    """The handle types for which these copies of libuct_cuda send a peer only the first chunk.

    The answer depends on the build, not only on the version: UCX 1.22 sends POSIX_FD handles only
    if it was built with kernel headers that have `pidfd_getfd`. No call reports what a build does.
    So this function searches each library's file for the names of the relevant functions, which
    appear in the library's log messages.
    """
    types = 0
    for path in libraries if _is_enabled(os.environ.get("UCX_TLS", "all")) else ():
        try:
            code = Path(path).read_bytes()
        except OSError:
            return POSIX_FD | FABRIC
        if b"uct_cuda_ipc_mkey_pack_vmm_multi_chunk" not in code:
            types |= FABRIC
        if b"uct_cuda_ipc_open_memhandle_posix_fd" in code or b"pidfd_getfd" in code:
            types |= POSIX_FD
    return types


def _is_enabled(transports: str) -> bool:
    names = {name.lstrip("\\").partition(":")[0] for name in transports.lstrip("^").split(",")}
    return bool(names & {"all", "cuda", "cuda_ipc"}) != transports.startswith("^")


def require_one_chunk(cuda: ctypes.CDLL, ranges: Iterable[tuple[int, int]], types: int) -> None:
    """Raises if a range runs past the end of a chunk that has one of these handle types."""
    for address, nbytes in ranges:
        values = [ctypes.c_uint64() for _ in _WANTED]
        places = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        cuda.cuPointerGetAttributes(len(values), _WANTED, places, ctypes.c_uint64(address))
        allowed, pool, base, size = (value.value for value in values)
        if allowed & types and not pool and address + nbytes > base + size:
            raise RegistrationError(
                f"The range runs past the end of a chunk of CUDA virtual memory, at "
                f"{base + size:#x}, and this UCX's cuda_ipc transport would copy wrong bytes from "
                "there on. Set UCX_TLS=^cuda_ipc, or use memory of one piece: a tensor made "
                "without expandable_segments, or memtype.heap.alloc."
            )
