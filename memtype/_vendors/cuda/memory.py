"""Allocating CUDA memory: the virtual-memory calls under the heap, and plain allocations."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from memtype._errors import UnavailableError
from memtype._types import MemType
from memtype._vendors import protocols
from memtype._vendors.cuda import api, pointers


class Memory(protocols.Memory):
    def active(self, device: int) -> AbstractContextManager[None]:
        return api.active(device)

    def device_count(self) -> int:
        api.start()
        return int(api.call("cuDeviceGetCount"))

    def current_device(self) -> int:
        return api.current_device()

    def can_access(self, device: int, peer: int) -> bool:
        return bool(api.call("cuDeviceCanAccessPeer", _device(device), _device(peer)))

    def pins_in_place(self, device: int) -> bool:
        return _supports(device, "CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM")

    def pci_bus_id(self, device: int) -> str:
        return pointers.pci_bus_id(device)

    def synchronize(self) -> None:
        api.call("cuCtxSynchronize")

    def layout(self, device: int, numa_node: int | None) -> protocols.Layout:
        cu = api.driver()
        if not _supports(device, "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED"):
            raise UnavailableError(
                f"CUDA device {device} has no virtual memory management. Use memtype.heap.alloc."
            )
        properties = cu.CUmemAllocationProp()
        properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        _locate(properties.location, device, numa_node)
        if _supports(device, "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED"):
            handle_types = cu.CUmemAllocationHandleType
            properties.requestedHandleTypes = handle_types.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        if numa_node is None and _supports(device, "GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED"):
            properties.allocFlags.gpuDirectRDMACapable = 1
        minimum = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        granularity = api.call("cuMemGetAllocationGranularity", properties, minimum)
        return protocols.Layout(properties, int(granularity))

    def reserve(self, nbytes: int, align: int, preferred: int) -> int:
        return int(_allocating("cuMemAddressReserve", nbytes, align, preferred, 0))

    def unreserve(self, address: int, nbytes: int) -> None:
        api.call("cuMemAddressFree", address, nbytes)

    def create(self, nbytes: int, properties: Any) -> Any:
        return _allocating("cuMemCreate", nbytes, properties, 0)

    def release(self, handle: Any) -> None:
        api.call("cuMemRelease", handle)

    def map_handle(self, address: int, nbytes: int, handle: Any) -> None:
        _allocating("cuMemMap", address, nbytes, 0, handle, 0)

    def unmap(self, address: int, nbytes: int) -> None:
        api.call("cuMemUnmap", address, nbytes)

    def set_access(
        self, address: int, nbytes: int, devices: Sequence[int], numa_node: int | None
    ) -> None:
        grants = _grants(tuple(devices), numa_node)
        _allocating("cuMemSetAccess", address, nbytes, grants, len(grants))

    def allocate(self, nbytes: int, type: MemType) -> tuple[int, Callable[[], None]]:
        cu = api.driver()
        if type is MemType.PINNED:
            flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
            address = int(_allocating("cuMemHostAlloc", nbytes, flags))
            return address, lambda: api.call("cuMemFreeHost", address)
        if type is MemType.MANAGED:
            attach = int(cu.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL)
            address = int(_allocating("cuMemAllocManaged", nbytes, attach))
        else:
            address = int(_allocating("cuMemAlloc", nbytes))
        return address, lambda: api.call("cuMemFree", address)


def _device(ordinal: int) -> Any:
    return api.call("cuDeviceGet", ordinal)


def _supports(device: int, feature: str) -> bool:
    attribute = getattr(api.driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{feature}")
    return bool(api.call("cuDeviceGetAttribute", attribute, _device(device)))


@functools.cache
def _grants(devices: tuple[int, ...], numa_node: int | None) -> list[Any]:
    cu = api.driver()
    places: list[tuple[int, int | None]] = [(device, None) for device in devices]
    if numa_node is not None:
        places.append((0, numa_node))
    grants = [cu.CUmemAccessDesc() for _ in places]
    for grant, place in zip(grants, places, strict=True):
        _locate(grant.location, *place)
        grant.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    return grants


def _locate(location: Any, device: int, numa_node: int | None) -> None:
    types = api.driver().CUmemLocationType
    if numa_node is None:
        location.type, location.id = types.CU_MEM_LOCATION_TYPE_DEVICE, device
    else:
        location.type, location.id = types.CU_MEM_LOCATION_TYPE_HOST_NUMA, numa_node


def _allocating(name: str, *args: object) -> Any:
    try:
        return api.call(name, *args)
    except api.CudaError as error:
        if error.code == api.OUT_OF_MEMORY:
            raise MemoryError(f"{error}. Free some buffers and trim(), or ask for less.") from None
        raise
