"""The free ranges of a heap: best fit, with splitting and coalescing.

An extent is one such range. Extents of one size share a bin, and only the sizes are sorted: there
are few distinct sizes, however many extents there are. The same calls always give the same answers,
which SymmetricHeap relies on.
"""

from collections.abc import Iterable
from itertools import islice

from sortedcontainers import SortedList

from memtype.heap._allocator.ranges import Range

QUANTUM = 256  # every extent starts and ends at a multiple of this

_TRIES = 16  # how many of the smallest extents to try for an aligned block
_SPARE = 8  # empty bins to keep, since the same few sizes are soon needed again


class FreeList:
    __slots__ = ("_bins", "_empty", "_ends", "_sizes", "_starts")

    def __init__(self, ranges: Iterable[Range] = ()) -> None:
        self._sizes = SortedList()
        self._bins: dict[int, dict[int, None]] = {}  # size -> starts
        self._empty: dict[int, None] = {}  # the sizes whose bins are empty, oldest first
        self._ends: dict[int, int] = {}  # each extent's end, keyed by its start
        self._starts: dict[int, int] = {}  # each extent's start, keyed by its end
        for start, end in ranges:
            self.give(start, end)

    def take(self, size: int, align: int) -> int:
        """Cuts `size` bytes from the smallest extent with room. Returns the address, or 0."""
        bins = self._bins
        if align > QUANTUM:
            if not (start := self._aligned(size, align)):
                return 0
        else:
            if not (starts := bins.get(size)):
                for larger in self._sizes.irange(size):
                    if starts := bins[larger]:
                        break
                else:
                    return 0
            # Use popitem, because peeking at a dict's last key gets slow after many deletions.
            start = starts.popitem()[0]
        end = self._ends[start]
        self._remove(start, end)
        address = start + -start % align
        if address != start:
            self._add(start, address)
        if address + size != end:
            self._add(address + size, end)
        return address

    def give(self, start: int, end: int) -> None:
        if before := self._starts.get(start):
            self._remove(before, start)
            start = before
        if after := self._ends.get(end):
            self._remove(end, after)
            end = after
        self._add(start, end)

    def cut(self, start: int, end: int, holes: list[Range]) -> None:
        """Removes the free parts of [start, end).

        `holes` must either be empty, or list every part of the range that is not free. Given that
        list, we examine only the extents next to a hole, instead of all extents.
        """
        for low, high in sorted(set(self.beside(holes))) if holes else self.all():
            if low < end and start < high:
                self._remove(low, high)
                if low < start:
                    self._add(low, start)
                if end < high:
                    self._add(end, high)

    def all(self) -> list[Range]:
        return list(self._ends.items())

    def beside(self, holes: list[Range]) -> list[Range]:
        """The extents that touch one of `holes`."""
        before = [(self._starts[start], start) for start, _ in holes if start in self._starts]
        return before + [(end, self._ends[end]) for _, end in holes if end in self._ends]

    def _add(self, start: int, end: int) -> None:
        self._ends[start] = end
        self._starts[end] = start
        size = end - start
        starts = self._bins.get(size)
        if starts is None:
            starts = self._bins[size] = {}
            self._sizes.add(size)
        elif not starts:
            del self._empty[size]
        starts[start] = None

    def _remove(self, start: int, end: int) -> None:
        del self._ends[start], self._starts[end]
        starts = self._bins[end - start]
        starts.pop(start, None)
        if not starts:
            empty = self._empty
            empty[end - start] = None
            if len(empty) > _SPARE:
                oldest = next(iter(empty))
                del empty[oldest], self._bins[oldest]
                self._sizes.remove(oldest)

    def _aligned(self, size: int, align: int) -> int:
        """The start of an extent with room for an aligned block, or 0.

        Tries a few of the smallest extents, and then an extent so large that the block fits at any
        alignment.
        """
        for least in (size, size + align - QUANTUM):
            fits = (
                start for fit in self._sizes.irange(least) for start in reversed(self._bins[fit])
            )
            for start in islice(fits, _TRIES):
                if start + -start % align + size <= self._ends[start]:
                    starts = self._bins[self._ends[start] - start]
                    if next(reversed(starts)) == start:
                        starts.popitem()  # unlike pop, this keeps later peeks at the last key fast
                    return start
        return 0
