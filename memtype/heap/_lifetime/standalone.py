"""Blocks that belong to no heap: plain allocations, imports, and foreign memory that was sent."""

import os
import warnings

from memtype import MemInfo, MemType
from memtype.heap._core import Block, Ref, drop_freed_segments
from memtype.heap._lifetime.reclaim import Reclaimer
from memtype.heap._undo import Undo

_NOTHING_YET = MemInfo(MemType.UNKNOWN)

torch_segments: dict[int, Ref] = {}
"""The blocks that heaps have given to torch's pools, by address."""


class _Standalone(Reclaimer):
    """Reclaims standalone blocks without a lock.

    `block.undo` is a list that holds one Undo. The thread that removes the Undo runs it.
    """

    eager = True

    def __init__(self) -> None:
        super().__init__()
        self._failed: list[Block] = []
        # The latest import's reserved addresses, kept for reuse until `poll(everything=True)`.
        self.spare: Ref | None = None

    def start(self, undo: Undo) -> Ref:
        """Returns a Ref to a new block, whose fields the caller fills in.

        Once the block's last Ref has gone, the next poll runs `undo`.
        """
        block = Block(self, self.dead, _NOTHING_YET, 0, 0, 0)
        block.undo = [undo]
        ref = block.ref()
        assert ref
        return ref

    def poll(self, *, everything: bool = False) -> None:
        if torch_segments:
            drop_freed_segments(torch_segments)
        if self._failed:
            failed, self._failed = self._failed, []
            for block in failed:
                self._give_back(block, warn=False)
        if everything:
            self.spare = None
        if self.dead or self.waiting:
            super().poll(everything=everything)

    def collect(self) -> None:
        while self.dead:
            try:
                block = self.dead[-1]
            except IndexError:
                return
            del self.dead[-1]  # not pop(): an interrupt just after that call would lose the block
            try:
                if block.holders:
                    self.waiting[block] = None
                    self.unmarked.append(block)
                else:
                    self.waiting.pop(block, None)
                    self._give_back(block, warn=True)
            except BaseException:
                self.dead.append(block)
                raise
            del block

    def _give_back(self, block: Block, *, warn: bool) -> None:
        if not block.undo:
            return
        undo = block.undo[0]
        # Threads switch only at calls, and there is no call between the test above and this `del`.
        # So only one thread gets the Undo.
        del block.undo[0]
        try:
            # Two imports of one buffer have the same address, so the entry may be another block's.
            if self.live.get(block.address) is block:
                self.live.pop(block.address, None)
            block.ticket = None
            undo.run()
        except BaseException as error:
            block.undo.append(undo)
            self._failed.append(block)
            if not isinstance(error, Exception):
                raise
            if warn:
                message = f"Freeing {block.address:#x} failed, and will be tried again: {error!r}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)


standalone = _Standalone()
os.register_at_fork(after_in_child=lambda: _Standalone.__init__(standalone))
