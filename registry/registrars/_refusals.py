"""Explains why the kernel refused to pin or lock a range. One errno can have many causes."""

import contextlib
import errno
import mmap
import os
import resource
from collections.abc import Callable

from memtype import support
from registry._traits import _is_exempt
from registry.registrars._shared import MADV_POPULATE_READ, on_pages, size_text

# A mapping has huge pages if any of these fields of /proc/self/smaps exceeds the value given here.
HUGE_ABOVE_KIB = {
    b"AnonHugePages:": 0,
    b"ShmemPmdMapped:": 0,
    b"KernelPageSize:": mmap.PAGESIZE >> 10,
}


class Refusal(OSError):
    """An OSError that searches for its cause only when printed.

    The search can take milliseconds, and most refusals are followed by an eviction and a retry.
    """

    explain: Callable[[], str] = str

    def __str__(self) -> str:
        return f"{super().__str__()}. {self.explain()}".strip()


def refusal(
    code: int, address: int, nbytes: int, *, writes: bool, charges: Callable[[], str] = str
) -> OSError:
    """Builds the error for an errno. `charges` returns a note on how the back end counts memory
    against RLIMIT_MEMLOCK, for back ends where that is surprising.
    """
    error = Refusal(code, os.strerror(code))
    if code == errno.EFAULT:
        cause = why_no_pages(address, nbytes, writes)  # check now, before the mappings change
        error.explain = lambda: cause
    elif code in (errno.ENOMEM, errno.EPERM):
        error.explain = lambda: _why_no_room(charges)
    return error


def why_no_pages(address: int, nbytes: int, writes: bool) -> str:
    """Why a range cannot be faulted in and pinned, or "" if no cause is found."""
    reached, otherwise = address, ""
    for part in support.mappings(address, nbytes):
        if not part.readable:
            return f"The pages at {part.start:#x} cannot be read (PROT_NONE)."
        if writes and not part.writable:
            return f"The pages at {part.start:#x} are read-only: copy the data to writable memory."
        if not part.anonymous:
            if on_pages("madvise", part.start, part.end, MADV_POPULATE_READ) == errno.EFAULT:
                return _why_the_file_fails(part.name)
            if part.shared:
                otherwise = (
                    f"Pages of a file on disk, as {part.name} may be, cannot be pinned for "
                    "writing: copy the data to anonymous or shared memory."
                )
        reached = part.end
    if reached < address + nbytes:
        return f"The pages at {reached:#x} are unmapped."
    return otherwise if writes else ""


def has_huge_pages(address: int, nbytes: int) -> bool:
    """Whether any mapping under the range has huge pages."""
    inside = False
    with contextlib.suppress(OSError), open("/proc/self/smaps", "rb") as lines:
        for line in lines:
            key, value = line.split()[:2]
            if not key.endswith(b":"):
                start, end = (int(edge, 16) for edge in key.split(b"-"))
                inside = start < address + nbytes and address < end
            elif inside and key in HUGE_ABOVE_KIB and int(value) > HUGE_ABOVE_KIB[key]:
                return True
    return False


def _why_the_file_fails(path: str) -> str:
    folder = os.path.dirname(path)
    with contextlib.suppress(OSError):
        space = os.statvfs(folder)
        if space.f_blocks and not space.f_bavail:
            return f"{folder} is full, so {path} cannot get its pages: make room there."
    return f"{path} cannot supply the pages: it is shorter than its mapping, or has no room."


def _why_no_room(charges: Callable[[], str]) -> str:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY or _is_exempt():
        return "No memlock limit applies, so the system or the device is out of memory."
    advice = f"RLIMIT_MEMLOCK is {size_text(limit)}: raise it (ulimit -l) or release some leases."
    return f"{advice} {charges()}"
