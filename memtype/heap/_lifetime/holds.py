"""What a block must wait for once nothing in this process refers to it: queues and importers."""

import os
import warnings
from collections.abc import Hashable
from typing import Self

from memtype._locks import RLock
from memtype._vendors.protocols import Marker, Queue
from memtype.heap._core import Block
from memtype.heap._errors import INHERITED, HeapError
from memtype.heap._lifetime.queues import destroy_spent
from memtype.heap._sharing.loans import Loan

_lock = RLock()  # re-entrant, since a finalizer may release a Hold


def _renew_lock() -> None:
    global _lock
    _lock = RLock()


os.register_at_fork(after_in_child=_renew_lock)


class _Wait:
    """One queue's use of a block.

    Once the queue has been unbound, the first call to `done()` puts a marker in the queue.
    """

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.count = 0
        self._marker: Marker | None = None
        self._warned = False

    def done(self) -> bool:
        try:
            if self._marker is None:
                self._marker = self.queue.mark()
            return self._marker is not None and self._marker.done()
        except Exception as error:
            if not self._warned:
                self._warned = True
                message = (
                    f"A freed buffer cannot be reused while its queue raises errors: {error!r}"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            return False


class Holders:
    """The queues that are bound to one block, and the Loan that tracks the block's importers."""

    def __init__(self) -> None:
        self.loan: Loan | None = None
        self._bound: dict[Hashable, _Wait] = {}
        self._ended: dict[_Wait, None] = {}  # unbound but perhaps still running; oldest first

    @staticmethod
    def of(block: Block) -> "Holders":
        """A block's Holders. The caller must hold a Ref to the block."""
        if not block.holders:
            fresh = Holders()
            with _lock:
                block.holders = block.holders or fresh
        return block.holders

    def lend(self) -> Loan:
        if not self.loan:
            fresh = Loan()
            with _lock:
                self.loan = self.loan or fresh
        return self.loan

    def bind(self, key: Hashable, queue: Queue) -> _Wait:
        fresh = _Wait(queue)
        with _lock:
            wait = self._bound.setdefault(key, fresh)
            wait.count += 1
        return wait

    def unbind(self, key: Hashable, wait: _Wait) -> None:
        with _lock:
            wait.count -= 1
            if wait.count or self._bound.get(key) is not wait:
                return
            self._ended[wait] = None
            self._bound.pop(key, None)
        wait.done()
        # prune, so that a long-lived buffer does not accumulate markers
        for old in list(self._ended):
            if not old.done():
                break
            self._ended.pop(old, None)
        destroy_spent()

    def passed(self, *, importers: bool = True) -> bool:
        """Unbinds every queue, and returns whether the block may be reused. Never blocks."""
        if self._bound:
            with _lock:
                self._ended.update(dict.fromkeys(list(self._bound.values())))
                self._bound.clear()
        for wait in list(self._ended):
            if wait.done():
                self._ended.pop(wait, None)
        return not self._ended and not (importers and self.loan and self.loan.outstanding())


class Hold:
    """The result of `Buffer.bind`. The queue stays bound until `release`, or the buffer's free."""

    __module__ = "memtype.heap"
    __slots__ = ("_block", "_once")

    def __init__(self, block: Block, key: Hashable, queue: Queue) -> None:
        holders = Holders.of(block)
        self._block = block
        self._once = [(holders, key, holders.bind(key, queue))]

    def release(self) -> None:
        """Says that work queued from now on will not use the buffer. Earlier work still may."""
        if self._block.inherited:
            raise HeapError(INHERITED)
        try:
            holders, key, wait = self._once.pop()
        except IndexError:
            return
        holders.unbind(key, wait)
        # If the block has no references left, its marker may be waiting for the next poll. Poll
        # now, because the caller may destroy the queue as soon as we return.
        if self._block.ended:
            self._block.reclaimer.poll()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
