"""What happens to a block between the loss of its last reference and the reuse of its memory.

    held --finalizer--> dead --> waiting (for queues and importers) --> given back

A finalizer only appends the block to `dead`. Later calls into the heap do the rest.
"""

import abc
from collections import OrderedDict

from memtype.heap._core import Block
from memtype.heap._lifetime.queues import destroy_spent

_FEW = 32  # if at most this many blocks wait, check them all before growing the heap
_BYTES_PER_CHECK = 64 << 10
_LEAST_CHECKS = 4


class Reclaimer(abc.ABC):
    """The owner of some blocks: a heap's Arena, or `standalone`."""

    device: int | None = None  # the GPU whose kernels use the blocks, if it is the same for all
    eager = False  # if True, free() gives a block back at once instead of leaving it in `dead`
    waits_for_importers = True

    def __init__(self) -> None:
        self.live: dict[int, Block] = {}  # the blocks not yet given back, by address
        self.dead: list[Block] = []
        self.waiting: OrderedDict[Block, None] = OrderedDict()
        self.unmarked: list[Block] = []  # waiting, with no marker in their queues yet
        self._checks_earned = 0

    @abc.abstractmethod
    def collect(self) -> None:
        """Empties `dead`: a block with holders goes to `waiting`, any other is given back."""

    def poll(self, *, everything: bool = False) -> None:
        """Gives back the waiting blocks whose queues and importers are done.

        Without `everything`, stops at the first block that is still in use.
        """
        self.collect()
        if not self.waiting:
            return
        while self.unmarked:
            try:
                self._check(self.unmarked.pop())
            except IndexError:  # another thread took the last block
                break
        if everything:
            for block in list(self.waiting):
                self._check(block)
        else:
            self._check_oldest()
        self.collect()
        destroy_spent()

    def poll_before_growth(self, nbytes: int) -> None:
        """Checks every waiting block before the heap grows, unless too many blocks are waiting.

        Each growth earns a number of checks, in proportion to its size. Once there are enough to
        check every waiting block, we spend them and do so. The average cost of an allocation
        therefore does not depend on how many blocks wait. Yet the heap can grow only by a bounded
        amount before every block is checked again.
        """
        self._checks_earned += max(_LEAST_CHECKS, nbytes // _BYTES_PER_CHECK)
        everything = len(self.waiting) <= max(_FEW, self._checks_earned)
        if everything:
            self._checks_earned = 0
        self.poll(everything=everything)

    def _check_oldest(self) -> None:
        try:
            for block in self.waiting:
                if not self._check(block):
                    # Move the block to the back, so that one slow queue does not hold up the other
                    # blocks.
                    self.waiting.move_to_end(block)
                    return
        except (KeyError, RuntimeError):  # another thread changed `waiting`
            pass

    def _check(self, block: Block) -> bool:
        holders = block.holders
        if holders and not holders.passed(importers=self.waits_for_importers):
            return False
        block.holders = None
        self.dead.append(block)
        return True
