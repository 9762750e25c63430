"""RDMA memory regions, through libibverbs."""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import memtype
from memtype import Capability, MemInfo, MemType, Origin
from memtype.support import Pinning, mappings, pinning_vendors, vendor
from registry import Access, RegistrationError
from registry.registrars._copies import watch_for_copies
from registry.registrars._ibverbs import MemoryRegion
from registry.registrars._protection_domain import open_domain
from registry.registrars._refusals import refusal
from registry.registrars._shared import CPU_TYPES, located, size_text

# enum ibv_access_flags. A local read needs no flag, and REMOTE_WRITE requires LOCAL_WRITE.
LOCAL_WRITE, REMOTE_WRITE, REMOTE_READ, REMOTE_ATOMIC, RELAXED_ORDERING = 1, 2, 4, 8, 1 << 20
FLAGS = {
    Access.WRITE: LOCAL_WRITE,
    Access.REMOTE_WRITE: LOCAL_WRITE | REMOTE_WRITE,
    Access.REMOTE_READ: REMOTE_READ,
}
FORK_UNNEEDED = 2  # enum ibv_fork_status: the kernel gives a child copies of pinned pages
EXHAUSTED = (errno.ENOMEM, errno.ENOSPC, errno.EAGAIN)


@dataclass
class _Blocks:
    """One registration of some GPU memory blocks. It ends when its last Part is closed."""

    region: MemoryRegion


class Part:
    """A local region that shares the registration of a `_Blocks`. It acts like a MemoryRegion."""

    def __init__(self, blocks: _Blocks, address: int) -> None:
        self._blocks: _Blocks | None = blocks
        self.lkey, self.rkey, self.address = blocks.region.lkey, blocks.region.rkey, address

    @property
    def mr(self) -> int:
        blocks = self._blocks
        return blocks.region.mr if blocks else 0

    def close(self) -> None:
        self._blocks = None


Handle = MemoryRegion | Part


class Verbs:
    """Registers memory with a protection domain, exactly to the byte and without the GIL.

    `pd` is a pyverbs `PD`, or a `struct ibv_pd *` as an int or a `ctypes.c_void_p`. Closing a
    pyverbs `PD` or its context ends our regions. A bare pointer must outlive the registry.

    `relaxed_ordering` lets the NIC reorder its reads and writes of a region, which can be faster.
    `atomics` allows remote atomics on the regions that have both REMOTE_READ and REMOTE_WRITE, for
    queue pairs that allow them too.

    GPU memory is registered as a dma-buf, or as peer memory if the GPU or the NIC lacks dma-buf
    support. SYNC_MEMOPS is set on the memory where the driver allows, which is never for VMM. Local
    regions in a CUDA pool, or in allocations under 2 MiB, share one registration of the physical
    block that they lie in.
    """

    types = CPU_TYPES | {MemType.DEVICE}
    alignment = 1
    locks_pages = True
    _shares_blocks = True

    def __init__(self, pd: Any, *, relaxed_ordering: bool = False, atomics: bool = False) -> None:
        self._domain, self._library = open_domain(pd)
        self._flags = [_flags(Access(bits), relaxed_ordering, atomics) for bits in range(16)]
        self.copied_bytes = 0
        self._blocks: weakref.WeakValueDictionary[Hashable, _Blocks] = weakref.WeakValueDictionary()
        status = getattr(self._library, "ibv_is_fork_initialized", None)  # from rdma-core 35
        # A fork is safe only if the kernel gives the child copies of pinned pages (FORK_UNNEEDED).
        # Otherwise, either libibverbs hides registered pages from the child, or copy-on-write
        # leaves the NIC with pages that the parent no longer uses. With RDMAV_HUGEPAGES_SAFE,
        # libibverbs may hide whole huge pages on any kernel, and we cannot undo that.
        self.hides_pages_from_fork = (
            not status or status() != FORK_UNNEEDED or "RDMAV_HUGEPAGES_SAFE" in os.environ
        )

    def register(self, address: int, nbytes: int, info: MemInfo, access: Access) -> Handle:
        flags = self._flags[access.value]
        hidden = info.capabilities is not None and Capability.CPU_ACCESS not in info.capabilities
        if info.type is MemType.DEVICE or (info.type is MemType.PINNED and hidden):
            return self._register_gpu(address, nbytes, located(address, nbytes, info), flags)
        needless_marks = self._marks_pages and not self.hides_pages_from_fork
        copied = watch_for_copies(address, nbytes)
        try:
            region = self._domain.register(address, nbytes, flags, -1, 0, needless_marks)
        except OSError as error:
            code = error.errno or errno.EIO
        else:
            if copied:
                self.copied_bytes += copied()
            return region
        if code == errno.EINVAL and self._marks_pages:
            raise OSError(
                code,
                f"{os.strerror(code)}. With libibverbs' fork protection on (RDMAV_FORK_SAFE), part "
                "of a huge page can be registered only if RDMAV_HUGEPAGES_SAFE=1 is set as well.",
            )
        raise refusal(code, address, nbytes, writes=bool(flags & LOCAL_WRITE))

    def deregister(self, handle: Handle) -> None:
        handle.close()

    def keys(self, handle: Handle) -> tuple[int, int, int]:
        """The lkey, the rkey, and the address at which the region begins."""
        return handle.lkey, handle.rkey, handle.address

    @functools.cached_property
    def _marks_pages(self) -> bool:
        """Whether libibverbs marks the pages that it registers with MADV_DONTFORK.

        After ibv_fork_init, older releases do so even if the kernel does not need it. No call
        reports the behaviour, so this property tests it on a scratch page. Like a registration, the
        test makes a later ibv_fork_init fail, so the test is put off until the first registration.
        """
        with mmap.mmap(-1, 2 * mmap.PAGESIZE) as scratch:
            start, nbytes = memtype.extent(scratch)
            page = ctypes.c_void_p(start), ctypes.c_size_t(mmap.PAGESIZE)
            if self._library.ibv_dontfork_range(*page):
                return False
            try:
                # MADV_DONTFORK on one of the two pages splits the mapping in two.
                return len(list(mappings(start, nbytes))) > 1
            finally:
                self._library.ibv_dofork_range(*page)

    def _register_gpu(self, address: int, nbytes: int, info: MemInfo, flags: int) -> Handle:
        what = f"{size_text(nbytes)} of GPU memory at {address:#x}"
        barred = info.capabilities is not None and Capability.RDMA not in info.capabilities
        if barred and info.origin is Origin.VMM:
            # Check before exporting a dma-buf, because the export succeeds without the RDMA flag.
            raise RegistrationError(
                f"{what} was made without the RDMA flag. Set allocFlags.gpuDirectRDMACapable "
                "in the properties given to cuMemCreate."
            )
        export = None
        calls: Pinning | None = None
        if info.backend in pinning_vendors():
            calls = vendor(f"{info.backend}.pinning")
            calls.sync_memops(address, nbytes, info.device or 0)
            if part := self._part_of_blocks(calls, address, nbytes, info.device or 0, flags):
                return part
            export = calls.export_dma_buf(address, nbytes, info.device or 0)
        dma_buf = "the GPU's driver exports none"
        codes = []
        if export is not None:
            try:
                return self._register_dma_buf(address, nbytes, flags, *export)
            except OSError as error:
                codes.append(error.errno or errno.EIO)
                dma_buf = os.strerror(codes[0])
        try:
            return self._domain.register(address, nbytes, flags, -1, 0, False)
        except OSError as error:
            codes.append(error.errno or errno.EIO)
        advice = "Use a NIC and a GPU driver with dma-buf or peer memory (as nvidia-peermem gives)."
        if calls:
            advice = calls.rdma_advice(address, nbytes, info)
        raise OSError(
            next((code for code in codes if code in EXHAUSTED), codes[-1]),
            f"GPU memory reaches the NIC neither by dma-buf ({dma_buf}) nor as peer memory "
            f"({os.strerror(codes[-1])}). {advice}",
        )

    def _register_dma_buf(
        self, address: int, nbytes: int, flags: int, fd: int, offset: int
    ) -> MemoryRegion:
        try:
            return self._domain.register(address, nbytes, flags, fd, offset, False)
        finally:
            # The region has its own reference. Our descriptor would keep the memory pinned.
            os.close(fd)

    def _part_of_blocks(
        self, calls: Pinning, address: int, nbytes: int, device: int, flags: int
    ) -> Part | None:
        """A Part of a shared registration. None if the range needs its own, or if sharing fails.

        Only a dma-buf is shared, because a peer-memory registration can be revoked when the
        allocation that it was made for is freed.
        """
        if flags & (REMOTE_READ | REMOTE_WRITE):  # a remote key would expose the other allocations
            return None
        if (found := calls.shared_blocks(address, nbytes)) is None:
            return None
        start, size, physical = found
        blocks = self._blocks.get((physical, flags))
        if blocks and blocks.region.mr:  # `mr` is 0 once the domain is closed
            return Part(blocks, address)
        with contextlib.suppress(OSError, MemoryError):
            if export := calls.export_dma_buf(start, size, device):
                blocks = _Blocks(self._register_dma_buf(start, size, flags, *export))
                self._blocks[physical, flags] = blocks
                return Part(blocks, address)
        return None


def _flags(access: Access, relaxed_ordering: bool, atomics: bool) -> int:
    flags = RELAXED_ORDERING if relaxed_ordering else 0
    for right in access:
        flags |= FLAGS.get(right, 0)
    # An atomic both reads and writes.
    if atomics and Access.REMOTE_READ | Access.REMOTE_WRITE in access:
        flags |= REMOTE_ATOMIC
    return flags
