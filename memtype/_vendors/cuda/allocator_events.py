"""What the adapters for CUDA allocators share: turning their blocks into events."""

import functools

from memtype._types import MemInfo
from memtype._vendors.cuda import driver as cuda
from memtype.sources import Events


class Adapter:
    """A source that sees only some allocations and frees, so hits are still checked.

    Its methods that report events run inside the application's allocator, so they never raise.
    """

    driver = "cuda"

    def __init__(self) -> None:
        self._events: Events | None = None
        self._cuda = cuda.load()
        # The allocator does not know the memory type, so ask the driver. Cache the answer, because
        # a pool cuts many blocks from one allocation.
        self._describe = functools.lru_cache(256)(lambda address, _: self._cuda.query(address))

    def covers(self, address: int, info: MemInfo) -> bool:
        return False

    def _allocated(self, address: int, nbytes: int) -> None:
        events = self._events
        if events is None or not address or not nbytes:
            return
        try:
            info = self._describe(address, self._cuda.stamp(address))
            whole = info is not None and address + nbytes <= info.base + info.size
            events.allocated(address, nbytes, info if whole else None)
        except Exception as error:
            self._fail(events, error)

    def _freed(self, address: int, nbytes: int) -> None:
        events = self._events
        if events is None or not address or not nbytes:
            return
        try:
            events.freed(address, nbytes)
        except Exception as error:
            self._fail(events, error)

    def _fail(self, events: Events, error: Exception) -> None:
        self._events = None
        events.failed(f"reporting an allocator event raised {error!r}")
