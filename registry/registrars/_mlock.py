"""Pages kept in RAM by mlock."""

import errno
import mmap
import os
import threading
from dataclasses import dataclass
from itertools import pairwise

from sortedcontainers import SortedDict

from memtype import MemInfo, support
from registry import Access
from registry.registrars._locking import locked, locked_or_postponed
from registry.registrars._refusals import refusal
from registry.registrars._shared import (
    CPU_TYPES,
    MADV_POPULATE_READ,
    MADV_POPULATE_WRITE,
    Span,
    on_pages,
)

MS_INVALIDATE = 2
MLOCK_ONFAULT = 1


@dataclass(frozen=True, eq=False)
class Lock:
    """The whole pages that one registration keeps locked."""

    address: int
    nbytes: int


class Mlock:
    """Locks host memory in RAM, for as long as a lease or a keep holds it.

    An allocator cannot give locked pages back, so no region is left idle outside a keep. A page
    stays locked until the process's last region over it ends. Pages that someone else had locked
    before are left locked. The pages of a mapped file are locked where they are, and not copied.
    """

    types = CPU_TYPES
    locks_pages = True
    holds_owner = True

    def register(self, address: int, nbytes: int, info: MemInfo, access: Access) -> Lock:
        start = address - address % mmap.PAGESIZE
        end = address + nbytes + -(address + nbytes) % mmap.PAGESIZE
        handle = Lock(start, end - start)
        try:
            locked(_pages.lock, _pages.add, handle)
            _fault_in(start, end, writes=bool(access & (Access.WRITE | Access.REMOTE_WRITE)))
        except BaseException:
            if handle in _pages.handles:
                self.deregister(handle)
            raise
        return handle

    def deregister(self, handle: Lock) -> None:
        locked_or_postponed(_pages.lock, _pages.remove, handle)


class _Pages:
    """Counts the regions on each page, process-wide, because the kernel does not count locks."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # Held across mlock and munlock, or a delayed munlock could undo a later mlock of the page.
        self.lock = threading.Lock()
        self.handles: set[Lock] = set()
        # Maps an address to the state of the pages from there to the next key: the number of
        # regions on them, and whether someone else had locked them.
        self._steps: SortedDict[int, tuple[int, bool]] = SortedDict({0: (0, False)})

    def add(self, handle: Lock) -> None:
        """Counts a handle, and has its pages locked as they are faulted in.

        After a failure the handle may still be counted, and the caller must then remove the handle.
        """
        start, end = handle.address, handle.address + handle.nbytes
        # ENOMEM here means unmapped pages, so evicting would not help.
        if on_pages("msync", start, end, 0) == errno.ENOMEM:
            raise refusal(errno.EFAULT, start, end - start, writes=False)
        for low, high in self._cut(start, end):
            if not self._steps[low][0]:
                for foreign in _locked_parts(low, high):
                    self._cut(*foreign)
                    self._steps[foreign[0]] = (0, True)
        self._count(start, end, +1)
        self.handles.add(handle)
        # Lock even the pages that were already counted, because they may have been remapped.
        if code := on_pages("mlock2", start, end, MLOCK_ONFAULT):
            raise refusal(code, start, end - start, writes=False)

    def remove(self, handle: Lock) -> None:
        if handle not in self.handles:
            raise ValueError(f"{handle} is not registered in this process.")
        self.handles.remove(handle)
        self._count(handle.address, handle.address + handle.nbytes, -1)

    def _cut(self, start: int, end: int) -> list[Span]:
        """Adds a key to `_steps` at each end of a range, and returns the spans between the keys in
        that range.
        """
        for edge in (start, end):
            self._steps[edge] = self._steps.peekitem(self._steps.bisect_right(edge) - 1)[1]
        return list(pairwise(self._steps.irange(start, end)))

    def _count(self, start: int, end: int, change: int) -> None:
        """Changes a range's counts. Unlocks pages that reach 0, unless others had locked them."""
        spans = self._cut(start, end)
        for low, high in spans:
            before, foreign = self._steps[low]
            regions = before + change
            if not regions and not foreign:
                _unlock(low, high)
            self._steps[low] = (regions, foreign and regions > 0)
        for edge in (start, *(high for _, high in spans)):
            previous = self._steps.index(edge) - 1
            if previous >= 0 and self._steps.peekitem(previous)[1] == self._steps[edge]:
                del self._steps[edge]


def _fault_in(start: int, end: int, writes: bool) -> None:
    """Faults the pages in with madvise. A plain mlock is only the fallback, because it faults pages
    in for writing, which copies the pages of a privately mapped file.
    """
    for part in support.mappings(start, end - start):
        for_writing = writes and part.anonymous and part.writable
        advice = MADV_POPULATE_WRITE if for_writing else MADV_POPULATE_READ
        code = on_pages("madvise", part.start, part.end, advice)
        if code == errno.EINVAL:  # an older kernel, a device's mapping or PROT_NONE
            code = on_pages("mlock", part.start, part.end)
            # ENOMEM can mean the memlock limit or a bad address. These pages have already passed
            # the limit, in the mlock2 call of `_Pages.add`, so the address is bad.
            if code == errno.ENOMEM:
                code = errno.EFAULT
        if code == errno.EFAULT:
            raise refusal(code, start, end - start, writes=False)
        if code:
            raise OSError(code, f"{os.strerror(code)}. The pages could not be brought into RAM.")


def _has_lock(start: int, end: int) -> bool:
    """Whether any page is locked. On Linux, MS_INVALIDATE's only effect is to fail in that case."""
    return on_pages("msync", start, end, MS_INVALIDATE) == errno.EBUSY


def _locked_parts(start: int, end: int) -> list[Span]:
    if not _has_lock(start, end):
        return []
    parts = ((part.start, part.end) for part in support.mappings(start, end - start))
    return [part for part in parts if _has_lock(*part)]


def _unlock(start: int, end: int) -> None:
    """Unlocks a range. munlock stops at the first unmapped page, so after a failure each half is
    unlocked separately.
    """
    pages = (end - start) // mmap.PAGESIZE
    if on_pages("munlock", start, end) and pages > 1 and _has_lock(start, end):
        middle = start + pages // 2 * mmap.PAGESIZE
        _unlock(start, middle)
        _unlock(middle, end)


_pages = _Pages()
os.register_at_fork(after_in_child=_pages.reset)  # a child inherits no locked page
