"""Chooses the ranges that `publish_many` registers.

It picks as few ranges as it can without giving peers access to any other data.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from memtype import MemInfo, MemType, Origin, support
from registry import _core, _owners
from registry._traits import UNLIMITED, Traits

GPU_PADDING = 512  # the largest unit to which GPU allocators round up a block's size
SMALLEST_BLOCK = 256  # CUDA aligns blocks to this, so a smaller gap before one holds no other block

Range = tuple[int, int]
"""A start and an end."""


class Piece(tuple[int, int]):
    """The address and length of a part of a buffer that is too large for one region."""

    whole: Any
    """The buffer that it is cut from."""


def longest_range(traits: Traits) -> int:
    """The longest range that fits in one region, whatever the range's alignment."""
    if not traits.max_size:
        return UNLIMITED
    whole = traits.max_size - traits.max_size % traits.alignment
    return max(whole - (traits.alignment if traits.alignment > 1 else 0), 1)


def _indivisible(traits: Traits) -> int:
    """The size of the aligned blocks that two regions cannot share."""
    return traits.alignment if traits.flags & _core.NO_OVERLAP else 1


def pieces_of(buffer: Any, address: int, nbytes: int, traits: Traits) -> list[Piece]:
    """Cuts a buffer between its rows, so that a lease on any one row lies in one region. A row here
    is a slice of the array, not an item of a batch.

    If regions cannot share a page, the cuts fall on page boundaries instead.
    """
    most, unit = longest_range(traits), _indivisible(traits)
    is_bare = isinstance(buffer, tuple | list)
    strides = () if is_bare else support.layout(buffer)[2]
    row = max((abs(stride) for stride in strides if 0 < abs(stride) <= most), default=1)
    step = most if unit > 1 else most - most % row
    cuts = [address, *range(address - address % unit + step, address + nbytes, step)]
    ends = [*cuts[1:], address + nbytes]
    pieces = [Piece((start, end - start)) for start, end in zip(cuts, ends, strict=True)]
    for piece in pieces:
        piece.whole = (address, nbytes) if is_bare else buffer
    return pieces


def join(
    rows: Sequence[Range],
    buffers: Sequence[Any],
    traits: Traits,
    detect: Callable[[int], MemInfo] | None,
) -> list[Range | None]:
    """For each row, the range to register for it: None if the row is empty.

    Rows that overlap share a range. With `detect`, so do neighbours in the same memory.
    """
    most, unit = longest_range(traits), _indivisible(traits)
    pools: list[list[int]] = []
    pool_of: list[list[int] | None] = [None] * len(rows)
    last = 0  # the row that ends where pools[-1] ends
    for row in sorted(range(len(rows)), key=rows.__getitem__):
        start, end = rows[row]
        if start == end:
            continue
        pool = pools[-1] if pools else None
        if pool is None or end - pool[0] > most:
            joins = False
        elif start - start % unit < pool[1]:
            joins = True
        else:
            joins = (
                detect is not None
                and start - pool[1] < GPU_PADDING
                and _are_neighbours(buffers[last], pool[1], start, detect)
            )
        if pool is None or not joins:
            pools.append(pool := [start, start])
        if end > pool[1]:
            pool[1], last = end, row
        pool_of[row] = pool
    return [(pool[0], pool[1]) if pool else None for pool in pool_of]


def _are_neighbours(lower: Any, end: int, start: int, detect: Callable[[int], MemInfo]) -> bool:
    """Whether one registration can cover both `lower`, which ends at `end`, and the buffer that
    begins at `start`. False if anything but padding could lie between the two.
    """
    if end != start and start % SMALLEST_BLOCK:
        return False
    a, b = detect(end - 1), detect(start)
    if (a.type, a.backend, a.device, a.origin) != (b.type, b.backend, b.device, b.origin):
        return False
    if a.type is not MemType.HOST and a.origin is not Origin.VMM and a.base != b.base:
        return False  # one registration cannot span two of a driver's allocations
    if end == start:
        return True
    whole = None if isinstance(lower, tuple | list) else _owners.bounds(lower)
    if a.type is not MemType.DEVICE or whole is None or whole[1] != end:
        return False
    return start - end < SMALLEST_BLOCK or (
        start % GPU_PADDING == 0 and _is_from_torchs_allocator(lower)
    )


def _is_from_torchs_allocator(buffer: Any) -> bool:
    """Whether `buffer` comes from torch's caching allocator, which pads to multiples of 512 bytes.

    The `resizable` test rules out a storage that wraps another library's memory.
    """
    torch = sys.modules.get("torch")
    return bool(
        torch
        and isinstance(buffer, torch.Tensor)
        and buffer.is_cuda
        and torch.cuda.get_allocator_backend() == "native"
        and buffer.untyped_storage().resizable()
    )
