"""Faults in a large host buffer's pages at allocation, as huge pages and on several threads.

Pinning new memory spends most of its time in page faults. A driver handles those faults on one
thread, and a GPU's driver blocks every other thread's calls meanwhile.
"""

import ctypes
import errno
import mmap
import time

from memtype import _core

LARGE = 32 << 20
"""A buffer of this size or more gets its pages when it is allocated."""
CALLERS_NODE = -1

# The work is done in slices, between which Python handles signals.
_FIRST_SLICE, _LARGEST_SLICE = 128 << 20, 1 << 30
# If huge pages fault in at fewer bytes a second than this, we try small pages. Even on one thread,
# small pages are several times faster than this.
_SLOW = 256 << 20
_HUGE_PAGES, _SMALL_PAGES, DONT_FORK = 14, 15, 10  # for madvise

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def advise(address: int, nbytes: int, advice: int = _HUGE_PAGES) -> None:
    """Calls madvise. A kernel that lacks the advice refuses it, which does no harm."""
    _libc.madvise(address, nbytes, advice)


def check_room(nbytes: int) -> None:
    """Raises MemoryError where faulting the pages in would start the kernel's OOM killer."""
    if nbytes > (available := _core.available_memory()):
        raise MemoryError(
            f"{nbytes} more bytes of host memory are needed, and {available} are available to this "
            "process. Ask for less, or raise the container's memory limit."
        )


def fault_in(address: int, nbytes: int, *, shared: bool, node: int = CALLERS_NODE) -> None:
    """Faults in a mapping that has been advised to use huge pages, near a NUMA node.

    Where memory is fragmented the kernel can take very long to make huge pages. So each slice uses
    whichever size of page was faster when it was last tried.
    """
    speeds = {True: float("inf"), False: float(_SLOW)}  # by whether the pages are huge
    start, end, step = address - address % mmap.PAGESIZE, address + nbytes, _FIRST_SLICE
    while start < end:
        check_room(end - start)  # each time, as other ranks are filling their pools too
        size = min(end, start + step - start % LARGE) - start
        huge = speeds[True] >= speeds[False]
        if not huge:
            advise(start, size, _SMALL_PAGES)
        began = time.monotonic()
        code = _core.fault_in(start, size, huge and shared, node)
        if code in (errno.ENOMEM, errno.EFAULT):
            raise MemoryError(f"The kernel ran out of pages for {nbytes} bytes. Ask for less.")
        if code:  # Linux before 5.14 cannot populate pages, so they fault in on first use
            return
        speeds[huge] = size / max(time.monotonic() - began, 1e-9)
        start, step = start + size, min(2 * step, _LARGEST_SLICE)
