from typing import Any, Self, final

from memtype import MemInfo
from memtype.heap._lifetime.holds import Holders
from memtype.heap._lifetime.reclaim import Reclaimer

@final
class Block:
    """One allocation of one range. When its last Handle or Ref goes, it joins the list `dead`."""

    address: int
    nbytes: int  # the size that was asked for
    size: int  # the size that the block occupies
    info: MemInfo
    # the GPU whose kernels use the block; None means the same as `reclaimer.device`
    device: int | None
    holders: Holders | None
    undo: Any  # what its reclaimer needs to give the memory back
    ticket: Ticket | None
    def __new__(
        cls,
        reclaimer: Reclaimer,
        dead: list[Block],
        info: MemInfo,
        address: int,
        nbytes: int,
        size: int,
        /,
    ) -> Self: ...
    @property
    def reclaimer(self) -> Reclaimer: ...
    @property
    def ended(self) -> bool: ...
    @property
    def usable(self) -> bool: ...
    @property
    def inherited(self) -> bool: ...
    def ref(self) -> Ref | None: ...
    def give_up(self) -> bool: ...

@final
class Ref:
    """A counted reference: its block is not given back while it exists."""

    @property
    def block(self) -> Block: ...

class Handle:
    """The base class of Buffer. It holds its block until dropped, or until `Block.give_up`."""

    def __new__(cls, block: Block, /) -> Self: ...
    @property
    def _block(self) -> Block: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Ticket:
    """Holds a loan's file lock (see _sharing/loans.py) without keeping an fd open."""

    def __new__(cls, fd: int, /) -> Self: ...

def dlpack(ref: Ref, device_type: int, device_id: int, versioned: bool, /) -> object: ...
def free_segment_function() -> int:
    """The address of a C function that torch calls to free a segment.

    The function only records the segment's address, so it needs no GIL.
    """

def drop_freed_segments(segments: dict[int, Ref], /) -> None:
    """Deletes from `segments` the addresses that torch has freed since the last call."""
