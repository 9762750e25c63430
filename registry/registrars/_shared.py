"""What several registrars need: libc, sizes as text, and a GPU's identity."""

import ctypes
import mmap

import memtype
from memtype import MemInfo, MemType

CPU_TYPES = frozenset({MemType.HOST, MemType.PINNED})
MADV_POPULATE_READ, MADV_POPULATE_WRITE = 22, 23  # from Linux 5.14

Span = tuple[int, int]

libc = ctypes.CDLL(None, use_errno=True)


def size_text(nbytes: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >> shift:
            return f"{nbytes / (1 << shift):.4g} {unit}"
    return f"{nbytes} bytes"


def on_pages(name: str, start: int, end: int, *flags: int) -> int:
    """Calls a libc function on the whole pages under a range. Returns 0 or the errno."""
    start -= start % mmap.PAGESIZE
    failed = getattr(libc, name)(ctypes.c_void_p(start), ctypes.c_size_t(end - start), *flags)
    return ctypes.get_errno() if failed else 0


def located(address: int, nbytes: int, info: MemInfo) -> MemInfo:
    """Adds the back end and device to `info` for GPU memory. An `info` that came from a bare hint
    lacks both.
    """
    if info.backend is not None and info.device is not None:
        return info
    # Rounding to pages may have put either end of the range outside the allocation.
    for probe in (address, address + nbytes // 2, address + nbytes - 1):
        found = memtype.detect(probe)
        if found.type is info.type and found.backend is not None:
            return found
    return info
