"""CUDA for these tests: the real driver or the stand-in, whichever is loaded."""

import contextlib
import ctypes

from memtype._vendors.cuda import api
from memtype._vendors.cuda.api import call

CHUNK = 2 << 20


def attribute(name, address):
    which = getattr(api.driver().CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    return int(call("cuPointerGetAttributes", 1, [which], address)[0])


def is_pinned(address):
    return attribute("MEMORY_TYPE", address) == 1


def identity(lease):
    """Changes whenever the pin under a lease is made anew."""
    return attribute("BUFFER_ID", lease.address)


@contextlib.contextmanager
def allocated(nbytes):
    address = int(call("cuMemAlloc", nbytes))
    try:
        yield address
    finally:
        call("cuMemFree", address)


def through_the_gpu(address, nbytes):
    """The bytes that a plain copy sends from a host address."""
    back = ctypes.create_string_buffer(nbytes)
    with allocated(nbytes) as on_gpu:
        call("cuMemcpyHtoD", on_gpu, address, nbytes)
        call("cuMemcpyDtoH", ctypes.addressof(back), on_gpu, nbytes)
    return back.raw


class Chunks:
    """A VMM reservation, mapped chunk by chunk."""

    def __init__(self, count, rdma=True, handle_types=0):
        cuda = api.driver()
        self.properties = cuda.CUmemAllocationProp()
        self.properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self.properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self.properties.allocFlags.gpuDirectRDMACapable = rdma
        self.properties.requestedHandleTypes = cuda.CUmemAllocationHandleType(handle_types)
        self.access = cuda.CUmemAccessDesc()
        self.access.location.type = self.properties.location.type
        self.access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self.nbytes = count * CHUNK
        self.address = int(call("cuMemAddressReserve", self.nbytes, 0, 0, 0))
        for index in range(count):
            self.map(index)

    def map(self, index):
        handle = call("cuMemCreate", CHUNK, self.properties, 0)
        call("cuMemMap", self.address + index * CHUNK, CHUNK, 0, handle, 0)
        call("cuMemRelease", handle)
        call("cuMemSetAccess", self.address + index * CHUNK, CHUNK, [self.access], 1)

    def unmap(self, index):
        call("cuMemUnmap", self.address + index * CHUNK, CHUNK)

    def close(self):
        for index in range(self.nbytes // CHUNK):
            self.unmap(index)
        call("cuMemAddressFree", self.address, self.nbytes)
