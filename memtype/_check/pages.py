"""What the checker knows about the pages under a registration."""

import ctypes
import functools
import mmap
from typing import Any

from memtype import Cache, Guard, MemType, Origin, _instances, _mappings, _vendors, extent
from memtype._report.units import size

CACHE_NAME = "memtype run --check"
_LARGE = 64 << 20
_SAMPLES = 8
_ON_A_GPU = (MemType.DEVICE, MemType.MANAGED)

# A call through PyDLL keeps the GIL. Once released, the GIL could take 5 ms to get back.
_mincore = ctypes.PyDLL(None).mincore
_mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]


@functools.cache
def cache() -> Cache:
    """The checker's own cache, so that checking does not change the program's counters."""
    made = Cache(name=CACHE_NAME)
    _instances.hide("cache", made.name)
    return made


class Pages:
    """The pages that a range had when it was registered."""

    __slots__ = ("_calls", "_file", "end", "gap", "guard", "info", "lost", "start")

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end
        self.info = cache().detect(start, 1)
        self.lost: tuple[int, int] | None = None
        """The start and end of the part that has certainly gone."""
        self.gap = ""
        """If a change to the pages could go unseen, the reason."""
        self.guard: Guard | None = None
        self._file: _mappings.Mapping | None = None
        self._calls: Guard | None = None
        """For a mapped file, a second guard that ignores changes to the file, such as truncation.

        It ends only when this process makes a call such as munmap, mmap or madvise on the range.
        """
        self._watch()

    @property
    def on_a_gpu(self) -> bool:
        return self.info.type in _ON_A_GPU

    @property
    def are_unchanged(self) -> bool:
        return bool(self.guard and self.guard.valid)

    def _watch(self) -> None:
        if self.info.type is MemType.UNKNOWN:
            self.gap = f"the memory is UNKNOWN: {self.info.reason}"
            return
        start, nbytes = self.start, self.end - self.start
        mapping = None if self.on_a_gpu else _mappings.find(start)
        if mapping and not mapping.anonymous and not mapping.is_gpu:
            self._file = mapping
            self._calls = cache()._observe(start, nbytes, skip_files=True)
        # Watching a file allocates its untouched pages, and the checker must not add to the
        # program's memory use.
        sparse = bool(self._file) and not _all_resident(start, self.end)
        self.guard = cache()._observe(start, nbytes, skip_files=sparse)
        if sparse:
            self.gap = "a file with untouched pages is not watched for truncation"
        elif not self.on_a_gpu and not _hears_frees():
            self.gap = "no source reports frees of host memory: see `memtype doctor`"

    def update(self) -> bool:
        """If the guard has seen a free, stores the freed range in `self.lost`.

        Returns False if the guard has ended without proof that the pages are gone, and otherwise
        True.
        """
        if self.guard is None or self.guard.valid:
            return True
        freed = self.guard._freed_range
        # A free in a GPU's pool does not prove that the pages are gone: the pool keeps them for the
        # next allocation.
        if not freed or self.info.origin is Origin.POOL or self._maps_the_same_pages(freed[0]):
            self.guard = self._calls = self._file = None
            self._watch()
            return False
        self.lost = max(freed[0], self.start), min(sum(freed), self.end)
        if self._file:
            self.guard = None  # a guard would keep the file's memory from being freed
        return True

    def _is_same_file(self, address: int) -> bool:
        now = _mappings.find(address)
        return bool(self._file and now and now.shared and now.backing == self._file.backing)

    def _maps_the_same_pages(self, address: int) -> bool:
        """Whether a call that seemed to free a file's pages has left those same pages mapped.

        Shared pages belong to their file, so they survive madvise, or a new mmap of that file.
        """
        return bool(self._calls and not self._calls.valid and self._is_same_file(address))

    def has_lost(self, start: int, end: int) -> bool:
        """Whether any of a range has lost its pages."""
        if not self.lost or self.lost[1] <= start or end <= self.lost[0]:
            return False
        return not self._maps_the_same_pages(max(start, self.lost[0]))

    def share_refilled(self) -> float:
        """How much of the lost part has new pages, from 0 to 1."""
        if not self.lost or self._maps_the_same_pages(self.lost[0]):
            return 0
        pages = _samples(*self.lost)
        if self.on_a_gpu:
            found = [page for page in pages if cache().detect(page, 1).type in _ON_A_GPU]
        else:
            # An import may map a library into the freed range, which is not the program reusing it.
            # To leave libraries out, count only writable pages.
            found = [page for page in pages if _is_resident(page) and _is_writable(page)]
        return len(found) / len(pages)

    def describe(self) -> str:
        info = self.info
        if self.on_a_gpu:
            kind = f"{info.type.name.lower()} memory on {info.backend}:{info.device}"
        else:
            kind = self._file.name if self._file else "host memory"
        return f"{size(self.end - self.start)} of {kind} at {self.start:#x}"

    def describe_change(self) -> str:
        """The words that follow "its pages" in a report."""
        start, end = self.lost or (self.start, self.end)
        if self.on_a_gpu:
            how = "unmapped" if self.info.origin is Origin.VMM else "freed"
        elif self._calls and self._calls.valid:
            how = "cut out of that file"
        else:
            how = "unmapped or discarded, as a free does"
        part = (
            "" if end - start == self.end - self.start else f" ({size(end - start)} at {start:#x})"
        )
        return f"were {how}{part}" + (", and new ones lie there" if self.share_refilled() else "")


def _hears_frees() -> bool:
    return "host" in cache()._resolver.sources.by_driver


def _all_resident(start: int, end: int) -> bool:
    start &= -mmap.PAGESIZE
    for at in range(start, end, _LARGE):
        nbytes = min(end - at, _LARGE)
        answer = ctypes.create_string_buffer(-(-nbytes // mmap.PAGESIZE))
        if _mincore(at, nbytes, answer) or 0 in answer.raw:
            return False
    return True


def _samples(start: int, end: int) -> set[int]:
    step = (end - start) / _SAMPLES
    return {(start + int((n + 0.5) * step)) & -mmap.PAGESIZE for n in range(_SAMPLES)}


def _is_resident(page: int) -> bool:
    return _all_resident(page, page + 1)


def _is_writable(page: int) -> bool:
    mapping = _mappings.find(page)
    return bool(mapping and mapping.writable)


def is_cold(address: int, nbytes: int) -> bool:
    """Whether a range is large, and is host memory that has mostly not been touched."""
    if nbytes < _LARGE:
        return False
    pages = _samples(address, address + nbytes)
    return 2 * sum(map(_is_resident, pages)) < len(pages) and _is_writable(address)


def may_be_pinned(address: int) -> bool:
    """False if a GPU's driver says that it has no pin at an address."""
    vendors = _vendors.having("pinning")
    can_ask = any(status.active and status.name in vendors for status in cache().status())
    return not can_ask or cache().detect(address, 1).type is MemType.PINNED


def address_of(pointer: Any) -> int:
    """The address in an argument of cuda-python, which may be a number, a handle or a buffer."""
    is_number = hasattr(pointer, "__int__") and not getattr(pointer, "ndim", 0)
    return int(pointer) if is_number else extent(pointer)[0]
