"""NVIDIA memory, from the driver's pointer attributes. Asking does not initialise CUDA."""

import bisect
import functools
import mmap

from memtype import _mappings
from memtype._types import Capability, MemInfo, MemType, Origin
from memtype._vendors.cuda import _stamp, api, pointers
from memtype._vendors.cuda.pointers import Pointer

__all__: list[str] = []

_PINNED_BLOCK = 2 << 20  # cuMemHostAlloc maps in these units, cuMemHostRegister in pages
_PINNED_FILES = ("/dev/zero", "/dev/nvidia")


class _Cuda:
    name = "cuda"

    def __init__(self) -> None:
        entry_point = api.entry_point("cuPointerGetAttributes")
        self.native_stamp, self._native_describe = _stamp.bind(entry_point)
        self._pci_bus_id = functools.cache(pointers.pci_bus_id)
        self._exports_dma_buf = functools.cache(pointers.exports_dma_buf)

    def stamp(self, address: int) -> int:
        code, stamp = _stamp.read(self.native_stamp, address)
        if code:
            raise api.error("cuPointerGetAttributes", code)
        return stamp

    def query(self, address: int) -> MemInfo | None:
        # The answer takes several calls. Repeat if the allocation changed between them.
        stamp = self.stamp(address)
        while stamp:
            info = self._describe(address, stamp)
            before, stamp = stamp, self.stamp(address)
            if stamp == before:
                return info
        return None

    def _describe(self, address: int, stamp: int) -> MemInfo | None:
        pointer = pointers.describe(address)
        if not pointer.memory_type:
            return None
        kind = _type(pointer)
        origin = self._origin(address, pointer)
        base, size = pointer.range_start_addr, pointer.range_size
        if origin is Origin.VMM:
            base, size = pointer.mapping_base_addr, pointer.mapping_size
        elif not base <= address < base + size:
            # For memory from a host pool, the driver gives a size but no start. Search for the
            # lowest address that has the same stamp.
            starts = range(max(address - size + 1, 0), address + 1)
            base = starts[bisect.bisect(starts, False, key=lambda at: self.stamp(at) == stamp)]
        device = pointer.device_ordinal
        return MemInfo(
            kind,
            base,
            size,
            backend=self.name,
            device=device,
            imported=False if _is_local(pointer, origin) else None,
            origin=origin,
            capabilities=self._capabilities(pointer, kind, origin),
            pci_bus_id=None if kind is MemType.PINNED else self._pci_bus_id(device),
        )

    def _follows_from_signature(self, info: MemInfo, address: int) -> bool:
        """Whether `info` can be reused for other allocations that have the same signature.

        A signature is the summary of pointer attributes that _stamp.c makes. The answer is False if
        `_origin` needs more than those attributes.
        """
        if info.type is MemType.PINNED:
            return False
        pointer = pointers.describe(address)
        return bool(pointer.context or pointer.mempool_handle or pointer.allowed_handle_types)

    def _origin(self, address: int, pointer: Pointer) -> Origin | None:
        if pointer.mempool_handle:
            return Origin.POOL
        if pointer.is_managed:
            # with no context, it is a __managed__ variable
            return Origin.PLAIN if pointer.context else None
        if not pointer.context:
            return Origin.VMM if self._is_chunk(address, pointer) else Origin.POOL
        if pointer.memory_type == pointers.HOST:
            return Origin.PLAIN if _driver_allocated(address, pointer) else Origin.REGISTERED
        # Of what is left, only plain allocations can be exported by legacy IPC. The rest (legacy
        # IPC imports, external memory and a module's variables) cannot be told apart.
        return Origin.PLAIN if pointer.is_legacy_cuda_ipc_capable else None

    def _is_chunk(self, address: int, pointer: Pointer) -> bool:
        """Tells a VMM chunk from a graph's allocation: neither has a context or a pool."""
        if pointer.memory_type == pointers.HOST or pointer.allowed_handle_types:
            return True
        start, size = pointer.range_start_addr, pointer.range_size
        if (start, size) == (pointer.mapping_base_addr, pointer.mapping_size):
            return pointers.is_vmm(address)
        # Compare the stamps of the first and last bytes. A graph's allocation has the same one at
        # both ends. A VMM reservation has a different one for each chunk, and 0 where none is
        # mapped.
        return not 0 != self.stamp(start) == self.stamp(start + size - 1)

    def _capabilities(self, pointer: Pointer, kind: MemType, origin: Origin | None) -> Capability:
        found = Capability(0)
        if pointer.host_pointer:
            found |= Capability.CPU_ACCESS
        # A NIC can use pinned pages just as it can use any other host pages.
        if pointer.is_gpu_direct_rdma_capable or (kind is MemType.PINNED and pointer.context):
            found |= Capability.RDMA
        if pointer.allowed_handle_types & pointers.POSIX_FD:
            found |= Capability.SHARE_FD
        if pointer.is_legacy_cuda_ipc_capable:
            found |= Capability.LEGACY_IPC
        if kind is MemType.DEVICE and origin and self._exports_dma_buf(pointer.device_ordinal):
            found |= Capability.DMA_BUF
        return found


def _type(pointer: Pointer) -> MemType:
    if pointer.is_managed:
        return MemType.MANAGED
    return MemType.PINNED if pointer.memory_type == pointers.HOST else MemType.DEVICE


def _is_local(pointer: Pointer, origin: Origin | None) -> bool:
    """Whether memory is known to have been allocated by this process, and not imported.

    Imported memory can never be exported again, so any memory that can be exported is ours.
    """
    return bool(
        origin in (Origin.PLAIN, Origin.REGISTERED)
        or pointer.allowed_handle_types
        or (origin is Origin.POOL and not pointer.mempool_handle)
    )


def _driver_allocated(address: int, pointer: Pointer) -> bool:
    """Whether pinned memory is certainly from cuMemHostAlloc.

    If so, its pages cannot be replaced without a change of its buffer id.
    """
    start, end = pointer.mapping_base_addr, pointer.mapping_base_addr + pointer.mapping_size
    if start % _PINNED_BLOCK or end % _PINNED_BLOCK:
        return False
    mapping = _mappings.find(address)
    if not mapping or mapping.start != start or not mapping.name.startswith(_PINNED_FILES):
        return False
    # Memory from cuMemHostRegister fills its mapping, so a spare page around the memory proves that
    # the driver allocated it. With no spare page it could be either kind, so try to register it,
    # and see how that fails.
    before = pointer.range_start_addr - start
    after = end - (pointer.range_start_addr + pointer.range_size)
    return max(before, after) >= mmap.PAGESIZE or pointers.refuses_pinning(address, pointer.context)


def load() -> _Cuda:
    """The driver named "cuda". Raises UnavailableError without NVIDIA's driver or cuda-python."""
    return _Cuda()
