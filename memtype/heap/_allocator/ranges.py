"""Arithmetic on sorted, disjoint ranges, and the choice of where a heap maps new chunks."""

from collections.abc import Iterable, Iterator

Range = tuple[int, int]


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def join(ranges: Iterable[Range]) -> list[Range]:
    """The union of the ranges, in order. Adjacent ranges are merged."""
    joined: list[Range] = []
    for start, end in sorted(ranges):
        if joined:
            last_start, last_end = joined[-1]
            if start <= last_end:
                joined[-1] = last_start, max(end, last_end)
                continue
        joined.append((start, end))
    return joined


def gaps(whole: Range, ranges: Iterable[Range]) -> Iterator[Range]:
    """The parts of `whole` that are not in `ranges`. All the ranges lie inside `whole`."""
    position, limit = whole
    for start, end in join(ranges):
        if position < start:
            yield position, start
        position = end
    if position < limit:
        yield position, limit


def plan(
    free: Iterable[Range],
    holes: list[Range],
    size: int,
    align: int,
    unit: int,
    chunk_size: int,
    step: int,
    grid: int,
) -> tuple[int, list[Range]] | None:
    """Finds the lowest address at which a block fits, in free or unmapped space.

    Returns that address and the chunks that must be mapped for the block, or None.

    Each chunk's size is a multiple of `unit`, and at most `chunk_size`. As far as its hole has
    room, the last chunk is enlarged to `step` bytes, and each chunk ends at a multiple of `grid`.
    `grid` must divide `chunk_size`.
    """
    for start, end in join([*free, *holes]):
        address = round_up(start, align)
        if address + size <= end:
            break
    else:
        return None
    chunks = []
    for start, end in holes:
        low = max(start, address - (address - start) % unit)
        high = min(end, start + round_up(address + size - start, unit))
        while low < high:
            wanted = round_up(max(high, low + step), grid)
            chunks.append((low, low := min(wanted, low - low % grid + chunk_size, end)))
    return address, chunks
