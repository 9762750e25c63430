"""The memory-type cache. C answers hits and hints, and this file has the rest of `Cache`."""

from __future__ import annotations

import atexit
import functools
import os
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self, SupportsInt

from memtype import _buffers, _core, _settings
from memtype._arguments import checked_range, whole_number
from memtype._errors import HintError, MemtypeError
from memtype._fork import importing, late
from memtype._locks import RLock
from memtype._types import MemInfo, MemType

if TYPE_CHECKING:
    from ctypes import c_void_p

    from memtype._cache.miss import Answer, Resolver
    from memtype._cache.plugins import DriverName, SourceName, Status
    from memtype._cache.stats import CacheStats
    from memtype._cache.subscribers import Callback, Subscribers, Subscription
    from memtype.drivers import Driver
    from memtype.sources import Source

    Address = SupportsInt | c_void_p

_HINTED = {kind: MemInfo(kind) for kind in MemType} | {
    MemType.UNKNOWN: MemInfo(MemType.UNKNOWN, reason="the caller's hint")
}
_caches: weakref.WeakSet[Cache] = weakref.WeakSet()


@functools.lru_cache(maxsize=256, typed=True)
def _template(type: MemType, device: int | None, imported: bool | None) -> MemInfo:
    return MemInfo(type, device=device, imported=imported)


def _read_stats(resolver: Resolver) -> CacheStats:
    snapshot = late("memtype._cache.snapshot")  # late, because dataclasses load slowly
    stats: CacheStats = snapshot.cache_stats(resolver)
    return stats


def _shut(resolver: Resolver, subscribers: Subscribers) -> None:
    subscribers.remove()
    resolver.sources.close()
    resolver.table.close()


class Cache(_core.Detector):
    """Says what memory an address is, from a table that drivers fill and events update.

    `drivers` and `sources` are lists of names and objects. None takes the MEMTYPE_* setting, which
    by default chooses automatically; "auto" in a list adds the automatic choices to that list. With
    two empty lists, the cache is only a table. When there are more than `max_ranges` entries, the
    oldest ones that a driver can supply again are evicted. `name` labels the cache's statistics. A
    cache is safe to use from any thread.

    Ranges are half-open and exact to the byte. A query of 0 bytes is treated as a query of 1 byte.
    An empty array is answered from the device that it names, and that counts as a hint. A query
    that spans adjacent entries gets one answer if they agree in type, back end and device. A mix of
    HOST and CPU-accessible PINNED memory is HOST, and any other mix is UNKNOWN. The bounds of a
    HOST answer can be less than the whole mapping.
    """

    __slots__ = (
        "__weakref__",
        "_check_hints",
        "_resolver",
        "_shutdown",
        "_subscribers",
        "name",
    )
    __module__ = "memtype"

    def __init__(
        self,
        drivers: Iterable[DriverName | str | Driver] | None = None,
        sources: Iterable[SourceName | str | Source] | None = None,
        max_ranges: int | None = None,
        *,
        name: str | None = None,
    ) -> None:
        with importing():  # imported late, so that `import memtype` stays fast
            from memtype import _instances
            from memtype._cache import plugins
            from memtype._cache.counters import Counters
            from memtype._cache.miss import Resolver
            from memtype._cache.subscribers import Subscribers

        limit = _settings.get("MAX_RANGES") if max_ranges is None else max_ranges
        if not (limit := whole_number(limit, "max_ranges")):
            raise ValueError("max_ranges must be at least 1")
        chosen_drivers = plugins.choose("driver", drivers)
        chosen_sources = plugins.choose("source", sources)
        table = _core.Table(limit)
        self._check_hints = bool(_settings.get("CHECK_HINTS"))
        self._attach(table, self._check_hints)
        resolver = self._resolver = Resolver(
            table, chosen_drivers, Counters(_settings.get("ADVICE"))
        )
        self._subscribers = Subscribers(table)
        self._shutdown = weakref.finalize(self, _shut, resolver, self._subscribers)
        self._shutdown.atexit = False  # daemon threads and exit handlers may still detect
        _caches.add(self)
        read = functools.partial(_read_stats, resolver)
        self.name: str = _instances.enrol("cache", name, self, read, status=resolver.status)
        resolver.sources.start_all(chosen_sources)

    @property
    def _closed(self) -> bool:
        return not self._shutdown.alive

    def _open(self) -> Resolver:
        if not self._shutdown.alive:
            raise MemtypeError("this cache is closed: make a new one")
        return self._resolver

    # The next six methods are called from C.

    def _miss(self, address: int, nbytes: int, bare: bool) -> MemInfo:
        return self._open().detect(address, nbytes, bare)

    def _fill(self, address: int, last: int) -> Answer:
        return self._open().fill(address, last + 1, keep=True, bare=False)

    def _start_host_source(self) -> None:
        self._open().sources.start_host_source()

    def _add_userfaultfd(self) -> None:
        self._open().sources.add_userfaultfd()

    def _watch(self, address: int, start: int, nbytes: int) -> str | None:
        return self._open().watch_pages(address, _HINTED[MemType.HOST]._at(start, nbytes))

    def _detect(self, target: Any, nbytes: Any, hint: object) -> MemInfo:
        """`detect`, for the arguments that C does not handle."""
        resolver, view = self._open(), None
        if hint is not None and not isinstance(hint, MemType | MemInfo):
            raise TypeError(f"hint must be a MemType or a MemInfo, not {hint!r}")
        if nbytes is not None or isinstance(target, int):
            address, nbytes = checked_range(target, 1 if nbytes is None else nbytes)
            nbytes = nbytes or 1
        else:
            view = _buffers.view(target)
            address, nbytes = checked_range(view.address, view.nbytes)
        if hint is not None:
            answer = _HINTED[hint] if isinstance(hint, MemType) else hint
            if self._check_hints and nbytes:
                truth = resolver.resolve(address, nbytes, keep=False, bare=view is None)[0]
                _verify(answer, truth, address, nbytes)
        elif view and not nbytes:
            reason = None if view.type else "an empty buffer that names no device"
            memory = view.type or MemType.UNKNOWN
            answer = MemInfo(memory, backend=view.backend, device=view.device, reason=reason)
        elif view:
            has_context = view.context is not None
            found = resolver.detect_in(view.context, address, nbytes) if has_context else None
            return found or self._detect_held(address, address + nbytes - 1)
        else:
            return self.detect(address, nbytes)
        _core.add(resolver.counters.counts, "hints", 1)
        return answer

    def lookup(self, address: Address, nbytes: int = 1) -> MemInfo | None:
        """The answer from the table alone, or None. No driver is asked and nothing is counted."""
        start, nbytes = checked_range(address, nbytes)
        return self._open().lookup(start, nbytes or 1)

    def record(
        self,
        address: Address,
        nbytes: int,
        type: MemType | MemInfo,
        device: int | None = None,
        imported: bool | None = False,
        trusted: bool = True,
    ) -> None:
        """Reports an allocation, which replaces what it overlaps.

        If `type` is a `MemInfo`, it supplies every field except the bounds. If `type` is UNKNOWN,
        the first `detect` asks the drivers.

        The entry stays until `forget`, unless you pass `trusted=False`. An untrusted entry is
        checked and evicted like a driver's answer. If no driver can check it, it is UNKNOWN.
        """
        start, nbytes = checked_range(address, nbytes)
        if not isinstance(type, MemInfo):
            info = _template(type, device, imported)
        elif device is None and not imported:
            info = type
        else:
            raise TypeError("with a MemInfo, give device and imported inside it")
        resolver = self._open()
        if nbytes and trusted:
            trust = _core.PENDING if info.type is MemType.UNKNOWN else _core.RECORDED
            resolver.table.record(start, nbytes, (info, trust, 0, 0, 0))
        elif nbytes:
            resolver.record_untrusted(start, nbytes, info)

    def forget(self, address: Address, nbytes: int, *, teardown: bool = False) -> None:
        """Reports a free, and runs the subscribers. On a closed cache it does nothing.

        Pass `teardown` if the memory is about to be unmapped. Registries then also deregister their
        idle regions in the range before this returns.
        """
        start, nbytes = checked_range(address, nbytes)
        if nbytes:
            self._resolver.table.forget(start, nbytes)
            self._subscribers.tell(start, nbytes, teardown)

    def guard(self, address: Address, nbytes: int) -> _core.Guard | None:
        """A guard on the pages under a range, or None if a change to them could go unnoticed.

        Memory that is known only from a hint gets no guard. Memory that was pinned after its
        allocation needs a host source, since its stamp does not change with its pages. A guard can
        turn false even though the pages are unchanged, if:

        - a call that would free the pages fails, or lets the kernel free them later (`MADV_FREE`);
        - the guard's source stops, or may have missed a call;
        - `max_ranges` evicts the guarded entry, with the cupti source or a source of your own.
        """
        guard = self._vouch(address, nbytes)
        return None if isinstance(guard, str) else guard

    def _vouch(self, address: Address, nbytes: int, owner: object = None) -> _core.Guard | str:
        """A guard, or the reason why there is none. For an array, `owner` is its View's owner."""
        start, nbytes = checked_range(address, nbytes)
        self._open()
        return _core.Guard._make(self, start, start + (nbytes or 1) - 1, owner, False, False)

    def _observe(self, address: Address, nbytes: int, skip_files: bool = False) -> _core.Guard:
        """A guard for the checker.

        Unlike `guard`, this also accepts pages that cannot be fully watched, so the result may miss
        a change. The result goes on recording frees after it has turned false.
        """
        start, nbytes = checked_range(address, nbytes)
        self._open()
        guard = _core.Guard._make(self, start, start + (nbytes or 1) - 1, None, True, skip_files)
        assert not isinstance(guard, str)
        return guard

    def subscribe(self, callback: Callback, *, teardown: bool = False) -> Subscription:
        """Calls `callback(address, nbytes)` on frees, until the result is closed.

        `forget` runs the callbacks before it returns. Other frees reach them later, from a thread,
        with overlapping ranges joined, and may include watched memory that this cache never held.
        If more than 16,384 events are waiting, the callback gets `(0, 2**64 - 1)`. The callback's
        errors go to the logger "memtype". With `teardown`, the callback is called only for
        `forget(..., teardown=True)`.
        """
        if not callable(callback):
            raise TypeError(f"callback must be callable, not {callback!r}")
        resolver = self._open()
        sources = resolver.sources
        can_hear = resolver.drivers.claimants or sources.automatic or sources.by_driver
        return self._subscribers.add(callback, teardown, bool(can_hear or sources.dormant))

    def ranges(self) -> list[MemInfo]:
        """The entries, in address order."""
        return self._resolver.table.ranges()

    def stats(self) -> CacheStats:
        """A snapshot of the counters."""
        return _read_stats(self._resolver)

    def status(self) -> list[Status]:
        """`(kind, name, active, reason)` for each driver and source that was tried."""
        return self._resolver.status()

    def close(self) -> None:
        """Stops the sources, empties the table and ends every guard. Safe to call twice."""
        self._shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<memtype.Cache {self.name!r}{', closed' if self._closed else ''}>"


_core.install_detect(Cache, tuple(_HINTED.values()))


@_core.provide
def libc_memory(owner: object) -> tuple[int, int]:
    return late("memtype._cache.allocators").libc_memory(owner) or (0, 0)


def _verify(hint: MemInfo, truth: MemInfo, address: int, nbytes: int) -> None:
    pairs = ((hint.backend, truth.backend), (hint.device, truth.device))
    differs = any(said != known for said, known in pairs if None not in (said, known))
    if MemType.UNKNOWN not in (hint.type, truth.type) and (hint.type is not truth.type or differs):
        raise HintError(
            f"the hint for {nbytes} bytes at {address:#x} is {hint!r}, but the memory is "
            f"{truth!r}. Correct the hint or leave it out."
        )


_default: Cache | None = None
_default_lock = RLock()


@_core.provide
def default_cache() -> Cache:
    """The cache that `memtype.detect` uses. It is made on first use, and remade after a close."""
    global _default
    with _default_lock:
        if _default is None or _default._closed:
            _default = Cache(name="default")
        return _default


def _after_fork() -> None:
    global _default_lock
    _default_lock = RLock()
    for cache in list(_caches):
        resolver = cache._resolver
        resolver.drivers.inside.clear()
        resolver.sources.after_fork()
        cache._subscribers.after_fork()
        resolver.table.end_guards()
        resolver.table.drop((1 << _core.MAX_DRIVERS) - 1, True)


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_core.begin_exit)
