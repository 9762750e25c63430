"""Drivers: the slow path, which says what an address is when the table cannot."""

from typing import Protocol

from memtype._types import MemInfo

__all__ = ["Driver"]


class Driver(Protocol):
    """Says what one address is. Pass it to `Cache(drivers=...)`, or offer it as an entry point.

    An entry point in the group `memtype.drivers` names a class or function that takes no argument.
    Drivers are asked in order, and `host` last. A driver must not ask its own cache about the
    address. Optional members:

    - `stamp(address) -> int`: the allocation's id, which is never reused for another allocation, or
      0 for memory that is not this driver's. With it, answers are cached and checked on each hit.
    - `native_stamp`: the same in C. It is a capsule named "memtype.stamp" that holds `int (*)(void
      *context, uint64_t address, uint64_t *id)`, where `context` is the capsule's context. The
      function returns 0 unless it fails, and runs with or without the GIL.
    - `tracked: bool`: every allocation and free reaches the cache through `record` and `forget`, so
      hits need no check.
    - `vouches(info) -> bool`: False where the pages can change while the stamp stays the same. Such
      memory gets no guard.
    - `query_in(context, address)`: for a driver that needs a context. It is asked in place of
      `query`, and only about objects that carry one.
    - `note: str`: a remark for `memtype doctor`.
    """

    @property
    def name(self) -> str: ...

    def query(self, address: int, /) -> MemInfo | None:
        """The allocation or mapped chunk at `address`, or None if it is not this driver's.

        A failure must raise. An answer of size 0 is not cached, and PINNED memory with no `origin`
        gets no guard.
        """
