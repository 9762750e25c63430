"""Exporting HIP memory as a dma-buf. Each kind of memory has its own call for that."""

import ctypes
import os
from ctypes import byref, c_int, c_size_t, c_uint64
from typing import Any, NamedTuple

from memtype._types import Capability, MemInfo, Origin
from memtype._vendors.hip import api, loaded, own

_OUT_OF_RESOURCES = 0x1008  # hsa_status_t


class DmaBuf(NamedTuple):
    fd: int
    """The caller closes it."""
    offset: int
    """Where the allocation or chunk begins in the dma-buf."""


def fd_type() -> Any:
    return api.driver().hipMemAllocationHandleType.hipMemHandleTypePosixFileDescriptor


def of_handle(handle: Any) -> int:
    """A new fd for a chunk whose handle we have."""
    fd = c_int(-1)
    api.call("hipMemExportToShareableHandle", ctypes.addressof(fd), handle, fd_type(), 0)
    return fd.value


def export(info: MemInfo) -> DmaBuf | None:
    """A new dma-buf of the allocation or chunk that `info` describes, if ROCm offers one."""
    libraries = loaded.libraries()
    if libraries is None:
        return None
    if chunk := own.chunks.get(info.base):
        try:
            with api.active(info.device or 0):
                return DmaBuf(of_handle(chunk.handle), 0)
        except api.HipError as error:
            if error.code in (api.INVALID_VALUE, api.NOT_SUPPORTED):
                return None
            raise
    if info.origin is Origin.VMM:
        return _of_foreign_chunk(libraries.hsa, info) if api.version() >= (7, 0) else None
    if info.capabilities is None or Capability.DMA_BUF not in info.capabilities:
        return None
    # The dma-buf covers the whole block that the allocation is in. Only HSA gives the offset.
    fd, offset = c_int(-1), c_uint64()
    code = libraries.hsa.hsa_amd_portable_export_dmabuf(
        c_uint64(info.base), c_size_t(info.size), byref(fd), byref(offset)
    )
    return DmaBuf(fd.value, offset.value) if _succeeded(code) else None


def _of_foreign_chunk(hsa: ctypes.CDLL, info: MemInfo) -> DmaBuf | None:
    """Exports a chunk that another library mapped.

    hipMemGetHandleForAddressRange would do it too, but many releases then never free the chunk.
    """
    handle, fd = c_uint64(), c_int(-1)
    if not _succeeded(hsa.hsa_amd_vmem_retain_alloc_handle(byref(handle), c_uint64(info.base))):
        return None
    try:
        code = hsa.hsa_amd_vmem_export_shareable_handle(byref(fd), handle, c_uint64(0))
    finally:
        hsa.hsa_amd_vmem_handle_release(handle)
    if not _succeeded(code):
        return None
    # The dma-buf covers one whole chunk. If its size is not `info.size`, then `info` describes pool
    # memory that merely starts at the same address as that chunk.
    if os.fstat(fd.value).st_size != info.size:
        os.close(fd.value)
        return None
    return DmaBuf(fd.value, 0)


def _succeeded(code: int) -> bool:
    if code == _OUT_OF_RESOURCES:
        raise MemoryError("ROCm is out of resources for dma-bufs: too many are open")
    return not code
