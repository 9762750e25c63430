"""Pinning host memory for a GPU, and giving a NIC access to GPU memory."""

import mmap
from collections.abc import Hashable

from memtype._types import Capability, MemInfo
from memtype._vendors.cuda import api, pointers

PORTABLE = 0x01
READ_ONLY = 0x08
ALREADY_REGISTERED = 712
NOT_REGISTERED = 713
ALLOCATION_ALIGNMENT = 256
SMALL_BLOCK = 2 << 20  # plain allocations of less than this share blocks of this size


def current_device() -> int:
    """The device of this thread's context, or else 0. Starts CUDA."""
    api.start()
    return api.current_device()


def is_pinned(address: int) -> bool:
    return bool(_allocation_end(address))


def pin(address: int, nbytes: int, device: int, read_only: bool = False) -> bool:
    """Pins a range for every context. False if someone has pinned a part of it already."""
    flags = PORTABLE | (READ_ONLY if read_only else 0)
    with api.active(device):
        try:
            api.call("cuMemHostRegister", address, nbytes, flags)
        except api.CudaError as error:
            if error.code == api.OUT_OF_MEMORY:
                raise MemoryError(f"{error}: too much host memory is pinned") from None
            # Pinning memory from cuMemHostAlloc fails too, but not with ALREADY_REGISTERED.
            if error.code == ALREADY_REGISTERED or is_pinned(address):
                return False
            raise
    return True


def unpin(address: int, device: int) -> None:
    """Ends the pin that starts at `address`, unless a device reset has ended it already."""
    with api.active(device):
        try:
            api.call("cuMemHostUnregister", address)
        except api.CudaError as error:
            if error.code != NOT_REGISTERED:
                raise


def export_dma_buf(address: int, nbytes: int, device: int) -> tuple[int, int] | None:
    """A dma-buf that contains a range, or None where none is offered.

    Returns a descriptor for the caller to close, and the offset of `address` in the dma-buf.
    """
    cuda = api.driver()
    with api.active(device):
        supported = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED
        if not api.call("cuDeviceGetAttribute", supported, api.call("cuDeviceGet", device)):
            return None
        kind = cuda.CUmemRangeHandleType.CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
        start, end = _exportable(address, address + nbytes)
        try:
            fd = api.call("cuMemGetHandleForAddressRange", start, end - start, kind, 0)
            return int(fd), address - start
        except api.CudaError as error:
            if error.code == api.OUT_OF_MEMORY:
                raise MemoryError(f"{error}: too much GPU memory is exported") from None
            if error.code in (api.INVALID_VALUE, api.NOT_SUPPORTED):
                return None
            raise


def shared_blocks(address: int, nbytes: int) -> tuple[int, int, Hashable] | None:
    """The blocks from which the driver cut a pool allocation or a small allocation.

    Returns their start, their total size and a key that identifies their physical memory. Returns
    None for any other memory.
    """
    blocks: list[tuple[int, int, int]] = []
    end = address + nbytes
    while address < end:  # an allocation from a pool can span several blocks
        found = pointers.describe(address)
        start, size = found.mapping_base_addr, found.mapping_size
        is_small = found.is_legacy_cuda_ipc_capable and found.range_size < size == SMALL_BLOCK
        is_known = found.memory_block_id and start <= address < start + size
        if not (found.memory_type and is_known and (found.mempool_handle or is_small)):
            return None
        blocks.append((start, size, found.memory_block_id))
        address = start + size
    return blocks[0][0], address - blocks[0][0], tuple(blocks)


def sync_memops(address: int, nbytes: int, device: int) -> None:
    """Makes synchronous copies to each allocation in a range finish before they return.

    Without this setting, a NIC may read bytes that cuMemcpy has not yet written. The driver refuses
    the setting for VMM memory.
    """
    attribute = api.driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_SYNC_MEMOPS
    end = address + nbytes
    with api.active(device):
        while address < end:
            allocation_end = _allocation_end(address)
            if allocation_end:
                try:
                    api.call("cuPointerSetAttribute", 1, attribute, address)
                except api.CudaError as error:
                    if error.code != api.NOT_SUPPORTED:
                        raise
            # Small allocations share a page, with gaps between them. So cross a gap in steps of the
            # allocations' alignment, and not a page at a time.
            address = max(allocation_end, address + 1)
            address += -address % ALLOCATION_ALIGNMENT


def rdma_advice(address: int, nbytes: int, info: MemInfo) -> str:
    if info.capabilities is not None and Capability.RDMA not in info.capabilities:
        return "The driver marks it as unfit for RDMA: allocate it with cudaMalloc."
    return "Use a NIC and a GPU driver with dma-buf, or load nvidia-peermem."


def _exportable(start: int, end: int) -> tuple[int, int]:
    """Widens a range to what the driver exports: whole pages, or a pool's whole blocks."""
    first = pointers.describe(start)
    if first.memory_type and first.mempool_handle:
        last = pointers.describe(end - 1)
        if last.memory_type:
            return first.mapping_base_addr, last.mapping_base_addr + last.mapping_size
    return start - start % mmap.PAGESIZE, end + -end % mmap.PAGESIZE


def _allocation_end(address: int) -> int:
    """Where the allocation (for VMM, the reservation) at `address` ends; 0 if there is none."""
    names = api.driver().CUpointer_attribute
    wanted = [
        names.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        names.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        names.CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    ]
    kind, start, size = api.call("cuPointerGetAttributes", len(wanted), wanted, address)
    return int(start) + int(size) if int(kind) else 0
