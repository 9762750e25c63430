"""Allocating HIP memory: the virtual-memory calls under the heap, and plain allocations."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from memtype._errors import UnavailableError
from memtype._types import MemType
from memtype._vendors import protocols
from memtype._vendors.hip import api, own

FIRST_VMM_RELEASE = (6, 2)  # 6.0 and 6.1 have the calls, but can neither free nor share a chunk

_PINNED = _ON_DEVICE = _BY_FD = _ATTACH_GLOBAL = 1
_READ_WRITE = _PORTABLE_AND_MAPPED = 3


class Borrowed(NamedTuple):
    """A substitute for a handle: identifies someone else's chunk by its mapped address."""

    address: int


class Imported(NamedTuple):
    """A peer's handle, with the size of the dma-buf behind it."""

    handle: Any
    nbytes: int


class _Properties(ctypes.Structure):
    """hipMemAllocationProp since ROCm 6. hip-python's class has no field for the handle type."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("handle_types", ctypes.c_int),
        ("location_type", ctypes.c_int),
        ("location_id", ctypes.c_int),
        ("win32", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


class Memory(protocols.Memory):
    def active(self, device: int) -> AbstractContextManager[None]:
        return api.active(device)

    def device_count(self) -> int:
        api.start()
        return int(api.call("hipGetDeviceCount"))

    def current_device(self) -> int:
        return int(api.call("hipGetDevice"))

    def can_access(self, device: int, peer: int) -> bool:
        return bool(api.call("hipDeviceCanAccessPeer", device, peer))

    def synchronize(self) -> None:
        api.call("hipDeviceSynchronize")

    def layout(self, device: int, numa_node: int | None) -> protocols.Layout:
        hip = api.driver()
        if numa_node is not None:
            raise UnavailableError(
                "The 'hip' back end makes no chunks on a host node. Use Heap('host'), or "
                "memtype.heap.alloc with MemType.PINNED."
            )
        supported = hip.hipDeviceAttribute_t.hipDeviceAttributeVirtualMemoryManagementSupported
        too_old = api.version() < FIRST_VMM_RELEASE
        if too_old or not api.call("hipDeviceGetAttribute", supported, device):
            raise UnavailableError(
                f"HIP device {device} has no virtual memory management, which needs ROCm 6.2 "
                "or later. Use memtype.heap.alloc."
            )
        properties = _Properties(_PINNED, _BY_FD, _ON_DEVICE, device)
        option = hip.hipMemAllocationGranularity_flags.hipMemAllocationGranularityRecommended
        granularity = api.call(
            "hipMemGetAllocationGranularity", ctypes.addressof(properties), option
        )
        return protocols.Layout(properties, int(granularity))

    def uniform_chunks(self) -> bool:
        """Whether the chunks of a reservation must all have one size.

        hipMemSetAccess compares the size that it is given with whichever chunks it finds first, so
        it fails at random if the chunks differ in size. Reports show this fault in releases up to
        ROCm 7.2, and show it gone in 7.15. We assume that the releases in between have it.
        """
        return api.version() < (7, 15)

    def unmap_frees_memory(self) -> bool:
        """False from ROCm 7.2 and before 7.15, where an unmapped chunk's memory stays in use.

        HSA is reported to keep its own mapping of each chunk until the reservation is freed. That
        was seen up to 7.11. We assume that it is fixed from 7.15, like the fault in
        `uniform_chunks`.
        """
        return not (7, 2) <= api.version() < (7, 15)

    def reserve(self, nbytes: int, align: int, preferred: int) -> int:
        """Reserves addresses. HIP may ignore both `align` and `preferred`."""
        return int(_allocating("hipMemAddressReserve", nbytes, align, preferred, 0))

    def unreserve(self, address: int, nbytes: int) -> None:
        """Call only once all chunks are unmapped and released, or later HIP calls will break."""
        api.call("hipMemAddressFree", address, nbytes)

    def create(self, nbytes: int, properties: Any) -> Any:
        return _allocating("hipMemCreate", nbytes, ctypes.addressof(properties), 0)

    def release(self, handle: Any) -> None:
        if not isinstance(handle, Borrowed):
            api.call("hipMemRelease", handle.handle if isinstance(handle, Imported) else handle)

    def map_handle(self, address: int, nbytes: int, handle: Any) -> None:
        if isinstance(handle, Imported):
            check_size(handle.nbytes, nbytes)
            handle = handle.handle
        _allocating("hipMemMap", address, nbytes, 0, handle, 0)
        own.chunks[address] = own.Chunk(handle, nbytes)

    def unmap(self, address: int, nbytes: int) -> None:
        own.chunks.pop(address, None)  # do this first: the address may be mapped again at once
        api.call("hipMemUnmap", address, nbytes)

    def set_access(
        self, address: int, nbytes: int, devices: Sequence[int], numa_node: int | None
    ) -> None:
        fields = [field for device in devices for field in (_ON_DEVICE, device, _READ_WRITE)]
        grants = (ctypes.c_int * len(fields))(*fields)
        _allocating("hipMemSetAccess", address, nbytes, ctypes.addressof(grants), len(devices))

    def allocate(self, nbytes: int, type: MemType) -> tuple[int, Callable[[], None]]:
        if type is MemType.PINNED:
            address = int(_allocating("hipHostMalloc", nbytes, _PORTABLE_AND_MAPPED))
            return address, lambda: api.call("hipHostFree", address)
        if type is MemType.MANAGED:
            address = int(_allocating("hipMallocManaged", nbytes, _ATTACH_GLOBAL))
        else:
            address = int(_allocating("hipMalloc", nbytes))
        return address, lambda: api.call("hipFree", address)


def check_size(held: int, stated: int) -> None:
    """Refuses a mapping that is larger than its dma-buf. HIP itself would report success."""
    if held < stated:
        raise api.HipError(f"The fd holds {held} bytes, not {stated}", api.INVALID_VALUE)


def _allocating(name: str, *args: object) -> Any:
    try:
        return api.call(name, *args)
    except api.HipError as error:
        if error.code == api.OUT_OF_MEMORY:
            raise MemoryError(f"{error}. Free some buffers and trim(), or ask for less.") from None
        raise
