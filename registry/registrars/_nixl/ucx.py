"""Keeps UCX, NIXL's usual back end, from holding on to pages behind the registry's back."""

import contextlib
import ctypes
import mmap
import os
import re
from typing import Any

from memtype import MemInfo, MemType, Origin, UnavailableError
from registry.registrars._nixl import cuda_ipc

# To remove a range from UCX's cache, we "report" it to UCX as unmapped. Each report searches UCX's
# queue of earlier reports, so `_report` merges its rows into at most this many.
MOST_REPORTS = 16
# How many ranges may stay in UCX's cache if `_has_devices` is false. Each takes about 750 bytes.
MOST_CACHED = 16_384
COPYING = {b"self", b"tcp", b"posix", b"sysv", b"cma"}


class Ucx:
    """UCX serves an agent's registrations from a cache of its own, which has no size limit.

    Left alone, that cache can give a new registration stale pages, or a key that covers more bytes
    than were asked for. It also keeps an ended registration open and pinned. So this class removes
    each range from UCX's cache just before registering the range, and again just after. The
    registration stays valid outside the cache, until NIXL deregisters it.

    If UCX has no device such as an RDMA NIC, it pins nothing and its cache holds neither pages nor
    keys. The removals would then only double the cost of a registration, so they are put off until
    the cache has more than MOST_CACHED ranges.
    """

    def __init__(self, agent: Any) -> None:
        if not (paths := _copies_of("libucm")):
            raise UnavailableError(
                "This NIXL has no libucm.so, so UCX's registration cache cannot be told of "
                "changes. Use a NIXL that links UCX's shared libraries."
            )
        self._reports = [_loaded(path).ucm_vm_munmap for path in paths]
        for report in self._reports:
            report.argtypes, report.restype = (ctypes.c_size_t, ctypes.c_size_t), None
        self._has_devices = _has_devices()
        self._cached: set[int] = set()  # the start of each range that we have left in UCX's cache
        self._agent = agent
        self._page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._page))
        self._spare = agent.get_reg_descs([(address, 1, 0, "")], "DRAM")
        self._cuda: Any = None
        # If UCX's CUDA transports are in use, they have loaded libcuda.
        with contextlib.suppress(OSError):
            self._cuda = _loaded("libcuda.so.1")
        self._unsafe_chunks = cuda_ipc.unsafe_handle_types(_copies_of("libuct_cuda"))

    def check(self, ranges: list[tuple[int, int]], info: MemInfo) -> None:
        """Raises RegistrationError for a range that UCX would take, and then transfer wrongly."""
        may_be_vmm = info.type is not MemType.HOST and info.origin in (Origin.VMM, None)
        if self._unsafe_chunks and self._cuda and may_be_vmm:
            cuda_ipc.require_one_chunk(self._cuda, ranges, self._unsafe_chunks)

    def uncache(self, rows: list[tuple[int, int, int, str]]) -> None:
        if self._has_devices:
            self._report(rows)

    def _report(self, rows: list[tuple[int, int, int, str]]) -> None:
        """Reports the rows, and perhaps some memory between them, as unmapped."""
        rows, step = sorted(rows), len(rows) // MOST_REPORTS + 1
        for first in range(0, len(rows), step):
            start, (last, nbytes, _, _) = rows[first][0], rows[first : first + step][-1]
            for report in self._reports:
                report(start, last + nbytes - start)

    def uncache_now(self, rows: list[tuple[int, int, int, str]]) -> None:
        """Removes the rows from UCX's cache at once. `_report` only queues the removals until UCX's
        next registration, so this method then registers a spare page.
        """
        if not self._has_devices:
            self._cached.update([row[0] for row in rows])
            if len(self._cached) <= MOST_CACHED:
                return
            rows = [(start, 1, 0, "") for start in self._cached]
        self._report(rows)
        self.register_host_memory(self._spare)
        self._agent.deregister_memory(self._spare, ["UCX"])
        self._cached.clear()

    def register_host_memory(self, listed: Any) -> None:
        """Registers with this thread's CUDA contexts popped, or UCX would call `cuMemHostRegister`.

        That call's pin affects every GPU copy in the process. After the memory is freed and its
        address reused, those copies would read the old pages.
        """
        cuda, hidden = self._cuda, []
        try:
            while cuda and not cuda.cuCtxGetCurrent(ctypes.byref(top := ctypes.c_void_p())) and top:
                hidden.append(top)
                if cuda.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p())):
                    hidden.pop()
                    break
            self._agent.register_memory(listed, "DRAM", ["UCX"])
        finally:
            while hidden:
                cuda.cuCtxPushCurrent_v2(hidden.pop())


class _Component(ctypes.Structure):
    """The first fields of `uct_component_attr_t`. `mask` selects the fields that UCX fills in."""

    _fields_ = ("mask", ctypes.c_uint64), ("name", ctypes.c_char * 16), ("devices", ctypes.c_uint)


def _has_devices() -> bool:
    """Whether UCX has a device, not counting the COPYING transports. True if we cannot tell."""
    # If several copies of libuct are loaded, we cannot tell which one NIXL uses, and querying an
    # unused copy would initialise it.
    if len(paths := _copies_of("libuct")) != 1:
        return True
    uct, found, count = _loaded(paths.pop()), ctypes.POINTER(ctypes.c_size_t)(), ctypes.c_uint()
    uct.uct_query_components.restype = uct.uct_component_query.restype = ctypes.c_int8
    if uct.uct_query_components(ctypes.byref(found), ctypes.byref(count)):
        return True
    it = _Component(mask=3)
    try:
        return any(
            uct.uct_component_query(ctypes.c_size_t(component), ctypes.byref(it))
            or (it.devices and it.name not in COPYING)
            for component in found[: count.value]
        )
    finally:
        uct.uct_release_component_list(found)


def _copies_of(library: str) -> set[str]:
    """The paths of the loaded copies of a library. A wheel's copy has a name like
    libucm-f6ca5dec.so.0.0.0.
    """
    with open("/proc/self/maps", "rb") as maps:
        return set(re.findall(rf"/.*/{library}(?:-\w+)?\.so[.\d]*", os.fsdecode(maps.read())))


def _loaded(library: str) -> ctypes.CDLL:
    return ctypes.CDLL(library, os.RTLD_NOLOAD)
