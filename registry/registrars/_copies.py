"""Measures how much of a mapped file a pin copies.

To pin a page of a private file mapping, the kernel first replaces the page with an anonymous copy,
which stays after the pin has ended. Loaders such as safetensors map their weights that way.
"""

import mmap
from collections.abc import Callable

from memtype import support
from registry.registrars._shared import Span

SMALLEST = 1 << 20  # for a smaller region, measuring would cost as much as registering
NOT_FILES = ("/dev/zero", "/anon_hugepage")

# Flags in the top byte of a /proc/self/pagemap entry. The table maps that byte to 1 for a copy.
PRESENT, SWAPPED, FILE_PAGE = 0x80, 0x40, 0x20
IS_COPY = bytes(bool(top & (PRESENT | SWAPPED)) and not top & FILE_PAGE for top in range(256))


def watch_for_copies(address: int, nbytes: int) -> Callable[[], int] | None:
    """Returns a function that reports how many bytes have been copied since this call. Returns None
    if the range is small or has no private file mapping.
    """
    if nbytes < SMALLEST:
        return None
    spans = [
        (part.start, part.end)
        for part in support.mappings(address, nbytes)
        if not (part.anonymous or part.shared or part.name.startswith(NOT_FILES))
    ]
    if not spans:
        return None
    before = _copied_bytes(spans)
    return lambda: max(_copied_bytes(spans) - before, 0)


def _copied_bytes(spans: list[Span]) -> int:
    pages = 0
    try:
        with open("/proc/self/pagemap", "rb") as pagemap:
            for start, end in spans:
                first, last = start // mmap.PAGESIZE, (end - 1) // mmap.PAGESIZE
                pagemap.seek(8 * first)
                pages += pagemap.read(8 * (last - first + 1))[7::8].translate(IS_COPY).count(1)
    except OSError:  # some sandboxes lack the file, and a statistic must not fail a registration
        return 0
    return pages * mmap.PAGESIZE
