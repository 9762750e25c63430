"""Host memory: sealed memfd chunks in a reserved range."""

import ctypes
import errno
import fcntl
import mmap
import os

from memtype import Capability, MemInfo, MemType, Origin
from memtype.heap import _fd
from memtype.heap._backends import pages
from memtype.heap._backends.base import BASE_ALIGN, Backend
from memtype.heap._errors import ShareError
from memtype.heap._undo import Repeatable, Undo, call_into

_FIXED = 0x10
_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_FAILED = ctypes.c_void_p(-1).value
_PLAIN = Capability.CPU_ACCESS | Capability.RDMA

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class Host(Backend):
    name = "host"

    @property
    def granularity(self) -> int:
        return mmap.PAGESIZE

    def reserve(self, nbytes: int, undo: Undo, preferred: int = 0) -> int:
        return self._map_new(nbytes, BASE_ALIGN, undo, protection=0, preferred=preferred)

    def _map_new(
        self,
        nbytes: int,
        align: int,
        undo: Undo,
        protection: int = _READ_WRITE,
        preferred: int = 0,
        fd: int = -1,
    ) -> int:
        starts: list[int] = []
        size, flags = nbytes + align - mmap.PAGESIZE, _ANONYMOUS if fd < 0 else mmap.MAP_SHARED
        undo.append(Repeatable(lambda: self._call(_unmap_once, starts, size)))
        start: int = self._call(_map, preferred, size, protection, flags, fd, starts)
        return start + -start % align

    def create(self, nbytes: int, undo: Undo) -> int:
        fds: list[int] = []
        closed = _fd.closing(fds)
        undo.append(Repeatable(lambda: self._call(list, closed)))
        fd: int = self._call(_fd.memfd, "memtype-heap", fds)
        self._call(os.ftruncate, fd, nbytes)
        seals = _fd.F_SEAL_SHRINK | _fd.F_SEAL_GROW | _fd.F_SEAL_SEAL
        self._call(fcntl.fcntl, fd, _fd.F_ADD_SEALS, seals)
        return fd

    def adopt(self, fd: int, nbytes: int, undo: Undo) -> int:
        _check_file(fd, nbytes)
        return fd

    def map(self, address: int, nbytes: int, handle: int, undo: Undo) -> None:
        # To undo the mapping, map over the chunk. Unmapping would leave a hole in the reservation,
        # which another mmap could take.
        undo.append(Repeatable(lambda: self._call(_map, address, nbytes, 0, _ANONYMOUS | _FIXED)))
        self._call(_map, address, nbytes, _READ_WRITE, mmap.MAP_SHARED | _FIXED, handle)
        pages.advise(address, nbytes)

    def describe_chunk(self, address: int, nbytes: int) -> MemInfo:
        return _describe(address, nbytes, Origin.VMM, _PLAIN | Capability.SHARE_FD)

    def fault_in(self, start: int, end: int) -> None:
        pages.fault_in(start, end - start, shared=True)

    def allocate(
        self, nbytes: int, type: MemType, undo: Undo, node: int = pages.CALLERS_NODE
    ) -> MemInfo:
        if nbytes < BASE_ALIGN:
            address = self._map_new(nbytes, mmap.PAGESIZE, undo)
        else:
            address = self._map_new(nbytes, BASE_ALIGN, undo)
            pages.advise(address, nbytes)
        if nbytes >= pages.LARGE:
            pages.fault_in(address, nbytes, shared=False, node=node)
        return _describe(address, nbytes, Origin.PLAIN, _PLAIN)

    def map_external(self, fd: int, nbytes: int, undo: Undo) -> MemInfo:
        _check_file(fd, nbytes)
        address = self._map_new(nbytes, mmap.PAGESIZE, undo, fd=fd)
        return _describe(address, nbytes, Origin.EXTERNAL, _PLAIN)


def _check_file(fd: int, nbytes: int) -> None:
    """Refuses a file that is too short or could become so: touching it would raise SIGBUS."""
    try:
        seals = fcntl.fcntl(fd, _fd.F_GET_SEALS)
    except OSError:
        seals = 0
    if not seals & _fd.F_SEAL_SHRINK:
        raise ShareError(
            "The fd is not a memfd sealed against shrinking, so its pages could vanish under us. "
            "Create it with MFD_ALLOW_SEALING and add F_SEAL_SHRINK."
        )
    if (size := os.fstat(fd).st_size) < nbytes:
        raise ShareError(f"The fd holds {size} bytes, not the {nbytes} that were stated")


def _describe(address: int, nbytes: int, origin: Origin, capabilities: Capability) -> MemInfo:
    return MemInfo(
        MemType.HOST, address, nbytes, imported=False, origin=origin, capabilities=capabilities
    )


def _map(
    address: int,
    nbytes: int,
    protection: int,
    flags: int,
    fd: int = -1,
    starts: list[int] | None = None,
) -> int:
    results = [] if starts is None else starts
    start: int = call_into(results, _libc.mmap, address, nbytes, protection, flags, fd, 0)
    if start != _FAILED:
        return start
    code = ctypes.get_errno()
    if code == errno.ENOMEM:
        raise MemoryError(
            f"The kernel refused to map {nbytes} bytes. Ask for less, or raise ulimit -v or "
            "vm.max_map_count."
        )
    raise OSError(code, f"mmap of {nbytes} bytes failed: {os.strerror(code)}")


def _unmap_once(starts: list[int], nbytes: int) -> None:
    """Unmaps at most once. A repeat after an interrupt must not unmap someone else's memory."""
    if starts and starts[0] != _FAILED:
        # Python handles signals after a direct call, but not after one made through map(). So no
        # interrupt can come between the munmap and the `del` below.
        (failed,) = map(_libc.munmap, starts, [nbytes])
        if failed:
            code = ctypes.get_errno()
            raise OSError(code, f"munmap of {nbytes} bytes failed: {os.strerror(code)}")
        del starts[0]
