"""What the heap asks of a back end."""

import abc
import contextlib
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from memtype import Cache, Capability, MemInfo, MemType
from memtype.heap._undo import Repeatable, Undo

BASE_ALIGN = 2 << 20  # the alignment of every reservation
_ALL_BUT_EXPORTING = ~(Capability.SHARE_FD | Capability.LEGACY_IPC)


class Backend(abc.ABC):
    """Memory of one kind, on one device.

    A method that takes an `Undo` runs inside `active()`, and appends a step to the Undo for each
    thing that the method sets up. The caller runs the Undo to free the result, or to clean up after
    a failure.
    """

    name: str
    device: int | None = None
    numa_node: int | None = None
    uniform = False  # whether all the chunks of a reservation must have one size
    unmap_frees_memory = True  # if False, memory is freed only with the whole reservation
    calls = 0
    seconds = 0.0

    def active(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def synchronize(self) -> None:  # noqa: B027
        """Waits for all work on every device that can reach this memory."""

    @property
    def uuid(self) -> bytes:
        """Names the device in every process."""
        return bytes(16)

    @property
    @abc.abstractmethod
    def granularity(self) -> int:
        """Chunks start and end at multiples of this."""

    @abc.abstractmethod
    def reserve(self, nbytes: int, undo: Undo, preferred: int = 0) -> int:
        """Reserves addresses, aligned to BASE_ALIGN. They need not start at `preferred`."""

    @abc.abstractmethod
    def create(self, nbytes: int, undo: Undo) -> Any:
        """The handle of a new chunk."""

    @abc.abstractmethod
    def adopt(self, fd: int, nbytes: int, undo: Undo) -> Any:
        """The handle of a peer's chunk. The caller closes the fd once the chunk is mapped."""

    @abc.abstractmethod
    def map(self, address: int, nbytes: int, handle: Any, undo: Undo) -> None:
        """Puts a chunk in a reservation and opens it for reading and writing."""

    @abc.abstractmethod
    def describe_chunk(self, address: int, nbytes: int) -> MemInfo:
        """What `detect` is to say about a chunk that has been mapped."""

    def fault_in(self, start: int, end: int) -> None:  # noqa: B027
        """Faults in the pages of a range in new chunks. Does nothing for GPU memory."""

    @abc.abstractmethod
    def allocate(self, nbytes: int, type: MemType, undo: Undo) -> MemInfo:
        """A plain allocation."""

    @abc.abstractmethod
    def map_external(self, fd: int, nbytes: int, undo: Undo) -> MemInfo:
        """Maps memory that another API exported. The fd stays the caller's."""

    def _call(self, function: Callable[..., Any], *args: object) -> Any:
        self.calls += 1
        start = time.perf_counter()
        try:
            return function(*args)
        finally:
            self.seconds += time.perf_counter() - start


def record(cache: Cache, info: MemInfo, undo: Undo, *, imported: bool = False) -> MemInfo:
    """Records new memory in the cache.

    The undo step that forgets the memory is appended last, so it runs first. That way,
    registrations end before the memory is unmapped.
    """
    capabilities = info.capabilities
    if imported and capabilities is not None:
        capabilities &= _ALL_BUT_EXPORTING
    if info.imported is not imported or info.capabilities is not capabilities:
        info = info.replace(imported=imported, capabilities=capabilities)
    undo.append(Repeatable(cache.forget, info.base, info.size, teardown=True))
    try:
        cache.record(info.base, info.size, info)
    except Exception:
        undo.pop()
        raise
    return info
