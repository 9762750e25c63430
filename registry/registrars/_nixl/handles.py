"""The handles that `Nixl` gives out, alone or as a bundle."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass
from itertools import repeat, starmap
from typing import Any

from memtype import Guard
from registry.registrars._nixl.ranges import Entry, Ranges


@dataclass(eq=False)
class Registration:
    """What NIXL's descriptors need: `mem_type` ("DRAM" or "VRAM") and `device`.

    `descriptors` is the registered list, for the agent's `get_partial_agent_metadata`.
    """

    mem_type: str
    device: int
    descriptors: Any


class Bundle:
    """The ranges of one batch, registered with one call and known to peers by one key.

    Usually they also end together, so none of them gets an `Entry` or a key of its own. When one is
    wanted apart from the others, the registrar *unbundles* them: it makes those entries and keys.
    """

    def __init__(self, agent: Any, ranges: Ranges, rows: bytes, guards: list[Guard | None]) -> None:
        import numpy  # NIXL has imported it already

        self.agent, self.ranges, self.guards = agent, ranges, guards
        self.table = numpy.ndarray((len(guards), 3), numpy.uint64, rows)
        numbers = memoryview(rows).cast("Q")
        self.starts, self.sizes = numbers[0::3], numbers[1::3]
        self.members: list[Registration] = Member.all_of(self, len(guards))
        self.as_offered: list[Registration] | None = None  # the members, in a batch's order
        self.descriptors: Any = None  # NIXL's own list of the table
        self.key = 0
        self.is_whole = True  # until its unbundling begins
        self.member_keys: list[int] = []  # once it is unbundled

    def overlaps(self, start: int, end: int) -> bool:
        index = bisect_left(self.starts, end) - 1
        return index >= 0 and self.starts[index] + self.sizes[index] > start

    def overlaps_an_entry(self) -> bool:
        near = self.ranges.overlapping(self.starts[0], self.starts[-1] + self.sizes[-1])
        return bool(near) and any(self.overlaps(entry.start, entry.end) for entry in near)

    def descriptors_of(self, index: int) -> Any:
        return self.agent.get_reg_descs(self.table[index : index + 1], self.ranges.mem_type)

    def entry_of(self, index: int) -> Entry:
        """The entry of one range. It is made and added if there is none yet."""
        start, end = self.starts[index], self.starts[index] + self.sizes[index]
        for entry in self.ranges.overlapping(start, end):  # an interrupted call has made it
            return entry
        entry = Entry(self.ranges, start, end, self.guards[index])
        entry.descriptors = self.descriptors_of(index)
        self.ranges.add(entry)
        return entry

    def dissolve(self) -> None:
        """Drops the guards, and the references that would make a cycle."""
        self.guards, self.members, self.as_offered = [], [], None


class Member(Registration):
    """The handle of one range of a bundle. Its fields are made when they are read."""

    __slots__ = ("_index", "bundle")
    _index: int
    bundle: Bundle

    @classmethod
    def all_of(cls, bundle: Bundle, count: int) -> list[Registration]:
        """A handle for each of the bundle's ranges. It skips `__init__`, which is slower."""
        members: list[Any] = list(starmap(object.__new__, repeat((cls,), count)))
        for index, member in enumerate(members):
            member.bundle, member._index = bundle, index
        return members

    def __getattr__(self, name: str) -> Any:
        if name in ("mem_type", "device"):
            return getattr(self.bundle.ranges, name)
        if name != "descriptors":
            raise AttributeError(f"a Registration has no attribute {name!r}")
        self.descriptors = self.bundle.descriptors_of(self._index)
        return self.descriptors
