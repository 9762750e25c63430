"""Pinning host memory for a GPU, and giving a NIC access to GPU memory."""

import ctypes
import mmap

from memtype import _mappings
from memtype._types import MemInfo, Origin
from memtype._vendors.hip import api, dma_buf, loaded, pointers

PORTABLE = 0x01
SYNC_MEMOPS = 6


def current_device() -> int:
    """This thread's device. Starts HIP."""
    api.start()
    return int(api.call("hipGetDevice"))


def is_pinned(address: int) -> bool:
    return bool(pointers.stamp(address))


def pin(address: int, nbytes: int, device: int, read_only: bool = False) -> bool:
    """Pins a range for every device. False if someone has pinned a part of it already.

    HIP has no read-only pins, so `read_only` changes nothing.
    """
    end = address + nbytes
    with api.active(device):
        # HIP accepts a second pin of an address, and undoing the second pin then ends the first
        # pin. So check every page for an existing pin.
        pages = range(address - address % mmap.PAGESIZE + mmap.PAGESIZE, end, mmap.PAGESIZE)
        if any(map(is_pinned, (address, end - 1, *pages))):
            return False
        try:
            api.call("hipHostRegister", address, nbytes, PORTABLE)
        except api.HipError as error:
            # HIP says "invalid value" whatever went wrong, so the cause is found by elimination.
            if error.code not in (api.INVALID_VALUE, api.OUT_OF_MEMORY) or not nbytes:
                raise
            if not _is_writable(address, end):
                message = f"{error}: the range is not all mapped and writable. Pin a copy of it."
                raise api.HipError(message, error.code) from None
            raise MemoryError(f"{error}: most likely, too much host memory is pinned") from None
    return True


def unpin(address: int, device: int) -> None:
    """Ends the pin that starts at `address`, unless a device reset has ended it already."""
    with api.active(device):
        # Check that the pin is still there. After a reset, the address may belong to other memory,
        # which hipHostUnregister would release.
        info = pointers.describe(address)
        if info is not None and info.origin is Origin.REGISTERED and info.base == address:
            api.call("hipHostUnregister", address)


def export_dma_buf(address: int, nbytes: int, device: int) -> tuple[int, int] | None:
    """A dma-buf for the caller to close, and the range's offset in it. None if not offered."""
    info = pointers.describe(address)
    if info is None or _overruns(info, address + nbytes) or not (found := dma_buf.export(info)):
        return None
    return found.fd, found.offset + address - info.base


def shared_blocks(address: int, nbytes: int) -> None:
    """Always None, because HIP does not say which physical memory an allocation lies in."""


def sync_memops(address: int, nbytes: int, device: int) -> None:
    """Makes synchronous copies to each allocation in a range finish before they return.

    Without it a NIC may read bytes that hipMemcpy has not yet written.
    """
    libraries = loaded.libraries()
    if not (libraries and libraries.hip and hasattr(libraries.hip, "hipPointerSetAttribute")):
        return  # in releases that lack this call, such copies always finish before they return
    hip, on, end = libraries.hip, ctypes.byref(ctypes.c_uint(1)), address + nbytes
    while address < end:
        info = pointers.describe(address)
        is_hips = info is not None and info.origin is not None
        if is_hips and hip.hipPointerSetAttribute(on, SYNC_MEMOPS, ctypes.c_uint64(address)):
            hip.hipGetLastError()
        address = info.base + info.size if info else address + mmap.PAGESIZE


def rdma_advice(address: int, nbytes: int, info: MemInfo) -> str:
    first = pointers.describe(address)
    if first and _overruns(first, address + nbytes):
        return (
            "HIP exports no dma-buf over more than one chunk or allocation. Register each part by "
            "itself, or allocate with exclusive=True from a Heap whose chunk_size holds the buffer."
        )
    if first and first.origin is Origin.POOL:
        return "HIP exports no dma-buf of pool memory. Allocate it with hipMalloc, or from a Heap."
    return "Use a NIC with dma-buf, or AMD's own amdgpu-dkms driver, which offers peer memory."


def _overruns(info: MemInfo, end: int) -> bool:
    """Whether a range goes past the last page of an allocation or chunk."""
    limit = info.base + info.size
    return end > limit + -limit % mmap.PAGESIZE


def _is_writable(address: int, end: int) -> bool:
    while address < end:
        mapping = _mappings.find(address)
        if mapping is None or not mapping.writable:
            return False
        address = mapping.end
    return True
