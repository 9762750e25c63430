"""Events for all CUDA memory, from CUPTI's callbacks. It locks profilers out of the process.

A cache drops a range when its free or unmap begins, when its context ends, when a graph that frees
it is launched, or when its last import is closed. Subscribers are told of these events, but not of
unpinning. A call that fails after it began to free still ends the guards on that allocation.

Hits are still checked on module variables, graphics interop, and imports opened before the source
started. So are hits on host memory, unless the source started before cuInit. cuMemFreeAsync of
plain memory takes effect later, with no callback, so after that call hits on the allocation are
checked too.

The source uses the libcupti that is loaded, or else the one that cuda-pathfinder finds. The source
refuses to start if that libcupti lists allocation calls newer than CUDA 13.5's.
"""

import ctypes
import os

from memtype import _core
from memtype._locks import RLock
from memtype._types import Capability, MemInfo, MemType, Origin
from memtype._vendors.cuda import _cupti, api, profiling
from memtype._vendors.cuda.cupti_calls import action_of
from memtype.sources import Events


class _Subscription:
    """The process's one CUPTI subscription, held while any cache uses it."""

    def __init__(self) -> None:
        self.sources: set[_Cupti] = set()
        self.from_the_start = False
        self._subscriber: ctypes.c_void_p | None = None
        self._lock = RLock()  # covers subscribing and unsubscribing; callbacks never take it
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        """Drops the sources, since a child cannot rely on the inherited subscription."""
        self._lock, self.sources, self.from_the_start = RLock(), set(), False

    def join(self, source: "_Cupti") -> None:
        with self._lock:
            if self._subscriber is None:
                self._subscriber = _subscribe()
                self.from_the_start = not api.started()
            self.sources.add(source)

    def leave(self, source: "_Cupti") -> None:
        with self._lock:
            self.sources.discard(source)
            if not self.sources and self._subscriber is not None:
                profiling.unsubscribe(self._subscriber)
                self._subscriber = None

    def lose(self) -> list["_Cupti"]:
        """Forgets a subscription that another tool has ended. Returns the sources that used it."""
        with self._lock:
            sources, self.sources, self._subscriber = self.sources, set(), None
        return list(sources)


def _subscribe() -> ctypes.c_void_p:
    numbers = {name: number for number, name in enumerate(_cupti.ACTIONS.split())}
    actions = bytearray(_cupti.CALLBACK_LIMIT)
    entry_points = api.entry_point("cuPointerGetAttributes"), api.entry_point("cuDriverGetVersion")
    for callback_id, function in profiling.driver_functions(len(actions)):
        actions[callback_id] = numbers[action_of(function) or "IGNORE"]
    subscriber = profiling.subscribe(_cupti.prepare(_core.PUBLISH, *entry_points, bytes(actions)))
    try:
        profiling.enable(subscriber, profiling.RESOURCE, profiling.CONTEXT_DESTROY_STARTING)
        for callback_id, action in enumerate(actions):
            if action:
                profiling.enable(subscriber, profiling.DRIVER_API, callback_id)
    except BaseException:
        profiling.unsubscribe(subscriber)
        raise
    return subscriber


_subscription = _Subscription()


class _Cupti:
    name = "cupti"
    driver = "cuda"
    complete = False

    def start(self, events: Events) -> None:
        self._events = events
        _subscription.join(self)
        events.listen(_core.CUPTI)
        self.complete = _subscription.from_the_start

    def stop(self) -> None:
        self.complete = False
        _subscription.leave(self)

    def covers(self, address: int, info: MemInfo) -> bool:
        return self._is_attached() and _cupti.watch(address, info.base, info.origin is Origin.VMM)

    def gap(self, address: int) -> tuple[int, int]:
        if api.started() and not self._is_attached():
            return address, address
        return _cupti.gap(address)

    def _is_attached(self) -> bool:
        if _cupti.is_attached():
            return True
        for source in _subscription.lose():
            source.complete = False
            source._events.failed(
                "CUPTI's callbacks have stopped, so hits are checked again. "
                "Look for a profiler that calls cuptiFinalize."
            )
        return False

    def amend(self, info: MemInfo) -> MemInfo:
        """Adds how the memory was made. CUPTI saw that, but no pointer attribute shows it."""
        flags = _cupti.flags(info.base)
        if flags & _cupti.HOST_ALLOCATED and info.type is MemType.PINNED:
            return info.replace(imported=False, origin=Origin.PLAIN)
        if flags & _cupti.LOCAL:
            return info if info.imported is False else info.replace(imported=False)
        if flags & (_cupti.IPC | _cupti.EXTERNAL):
            origin = Origin.IPC if flags & _cupti.IPC else Origin.EXTERNAL
            return info.replace(imported=True, origin=origin)
        if flags & _cupti.IMPORTED and info.origin is Origin.POOL and info.capabilities:
            return info.replace(imported=True, capabilities=info.capabilities & ~Capability.DMA_BUF)
        return info.replace(imported=True) if flags & _cupti.IMPORTED else info


def load() -> _Cupti:
    """The source named "cupti"."""
    return _Cupti()
