"""What the CUDA driver knows about an address. Nothing here starts CUDA or makes a context."""

import functools
from typing import NamedTuple

from memtype._vendors.cuda import _stamp, api

HOST = 1  # CUmemorytype
POSIX_FD = 1  # CUmemAllocationHandleType


class Pointer(NamedTuple):
    """Pointer attributes, each named as in CUpointer_attribute."""

    memory_type: int  # 0 if the driver does not know the address
    is_managed: int
    device_ordinal: int
    context: int  # 0 for VMM, pool and graph memory, which outlives contexts
    mempool_handle: int
    host_pointer: int
    range_start_addr: int  # the start of the allocation or, for VMM, of the reservation
    range_size: int
    # the start of the block that holds the allocation or, for VMM, of the chunk
    mapping_base_addr: int
    mapping_size: int
    is_legacy_cuda_ipc_capable: int
    is_gpu_direct_rdma_capable: int
    allowed_handle_types: int
    memory_block_id: int  # a unique id of the mapping's physical memory


@functools.cache
def _entry_point() -> int:
    return api.entry_point("cuPointerGetAttributes")


def describe(address: int) -> Pointer:
    """The attributes of an address. If `memory_type` is 0, the others mean nothing."""
    # Ask through our C module, because cuda-python 13.3 refuses to ask for the MAPPING_*
    # attributes.
    code, values = _stamp.attributes(_entry_point(), address)
    if code:
        raise api.error("cuPointerGetAttributes", code)
    return Pointer._make(values)


def is_vmm(address: int) -> bool:
    """Whether the address was mapped by cuMemMap. On pool memory this can crash the driver."""
    status, handle = api.driver().cuMemRetainAllocationHandle(address)
    if int(status):
        return False
    api.call("cuMemRelease", handle)
    return True


def refuses_pinning(address: int, context: int) -> bool:
    """Whether pinned memory came from cuMemHostAlloc, rather than from cuMemHostRegister.

    No pointer attribute tells the two apart. But registering the memory again fails with a
    different code in each case. The thread's context and capture mode are put back.
    """
    cuda = api.driver()
    if int(cuda.cuCtxPushCurrent(cuda.CUcontext(context))[0]):
        return False
    try:
        with api.relaxed():  # otherwise the attempt would break any thread's stream capture
            code = int(cuda.cuMemHostRegister(address, 1, 0)[0])
            if not code:  # it succeeded, so the owner must have unregistered the memory meanwhile
                api.call("cuMemHostUnregister", address)
    finally:
        api.call("cuCtxPopCurrent")
    return code == api.INVALID_VALUE


def pci_bus_id(device: int) -> str:
    """A device's PCI address, spelled as in /sys/bus/pci/devices."""
    text: bytes = api.call("cuDeviceGetPCIBusId", 32, api.call("cuDeviceGet", device))
    return text.partition(b"\0")[0].decode().lower()


def exports_dma_buf(device: int) -> bool:
    supported = api.driver().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED
    status, value = api.driver().cuDeviceGetAttribute(supported, api.call("cuDeviceGet", device))
    return not int(status) and bool(value)
