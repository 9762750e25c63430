"""The process's memory mappings: PROCMAP_QUERY where the kernel has it, else /proc/self/maps."""

from collections.abc import Iterator
from typing import NamedTuple

from memtype import _core


class Mapping(NamedTuple):
    start: int
    end: int
    readable: bool
    writable: bool
    anonymous: bool
    """Private, with no file behind it."""
    name: str
    """The file's path. `find` may leave it empty for an anonymous mapping, such as "[heap]"."""
    shared: bool = False
    backing: tuple[int, int, int] = (0, 0, 0)
    """The file's device and inode, and the address where the file's offset 0 would be mapped."""

    @property
    def is_gpu(self) -> bool:
        """Whether it maps a GPU's device node or a dma-buf."""
        return not self.anonymous and _core.mapping_is_gpu(self.name)


def find(address: int) -> Mapping | None:
    """The mapping at an address."""
    fields = _core.mapping(address)
    return None if fields is None else Mapping._make(fields)


def under(address: int, nbytes: int) -> Iterator[Mapping]:
    """The mappings under a range, each clipped to the range. Stops at the first unmapped byte."""
    end = address + nbytes
    while address < end and (fields := _core.mapping(address)):
        start, address = address, min(fields[1], end)
        yield Mapping(start, address, *fields[2:])


def every() -> list[Mapping]:
    """All mappings, in order of address."""
    return [Mapping._make(fields) for fields in _core.mappings()]


def can_query() -> bool:
    """Whether PROCMAP_QUERY works here."""
    return _core.mappings_can_query()
