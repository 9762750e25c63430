"""The sources of one cache: starting them, taking their events, and replacing failed ones."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import Any

from memtype import _core
from memtype._arguments import checked_range
from memtype._cache import plugins
from memtype._cache.drivers import DriverSet, Slot
from memtype._cache.plugins import Status
from memtype._errors import DriverError
from memtype._fork import late
from memtype._locks import RLock
from memtype._types import MemInfo

_FIRST_RETRY_NS, _NEVER = 10**9, (1 << 64) - 1
_HOST_SOURCES = {_core.LIBC: _core.SOURCE_LIBC, _core.USERFAULTFD: _core.SOURCE_USERFAULTFD}
"""The host sources that C uses directly, keyed by their channel."""
_NO_HOST_SOURCE = "no host source is running: name one, or use Registry.keep"


class Feed:
    """One running source. This object is the `Events` that the source reports to."""

    def __init__(self, sources: SourceSet, source: Any, named: bool) -> None:
        self._sources, self.source, self.named = sources, source, named
        self.name: str = source.name
        self.driver: str | None = getattr(source, "driver", None)
        self.channel = 0
        self.live = True

    def allocated(self, address: int, nbytes: int, info: MemInfo | None = None) -> None:
        address, nbytes = self._report(address, nbytes, freed=False)
        if self.live and nbytes and info is not None:
            self._sources.record(address, nbytes, info)

    def freed(self, address: int, nbytes: int) -> None:
        self._report(address, nbytes, freed=True)

    def _report(self, address: int, nbytes: int, freed: bool) -> tuple[int, int]:
        address, nbytes = checked_range(address, nbytes)
        if self.live and nbytes:
            self._sources.table.report(address, address + nbytes - 1, self.driver == "host", freed)
        return address, nbytes

    def failed(self, reason: str) -> None:
        if self.live:
            self._sources.retire(self, str(reason))
            plugins.warn("the %s source has stopped: %s", self.name, reason)

    def listen(self, channel: int) -> None:
        self.channel = channel

    def ask(self, method: str, otherwise: Any, *args: object) -> Any:
        """Calls an optional method of the source, or returns `otherwise` if it has no such method.

        If the method raises, the source is marked as failed and the result is None.
        """
        if not hasattr(self.source, method):
            return otherwise
        try:
            return getattr(self.source, method)(*args)
        except Exception as error:
            self.failed(plugins.explain(error))
            return None


class SourceSet:
    def __init__(
        self,
        table: _core.Table,
        drivers: DriverSet,
        record: Callable[[int, int, MemInfo], None],
    ) -> None:
        self.table, self._drivers, self.record = table, drivers, record
        self._lock = RLock()  # protects the fields below
        self._starting = RLock()  # held while sources are started on demand
        self._feeds: list[Feed] = []
        self._started: list[Feed] = []
        self.by_driver: dict[str | None, tuple[Feed, ...]] = {}
        """The sources that report events."""
        self._counting: Feed | None = None
        """The source that reports no events, but counts its driver's calls into the kernel."""
        self.complete: tuple[Feed, ...] = ()
        self.watching_answers: tuple[Feed, ...] = ()
        """The host sources that `detect` asks to watch each mapping that it caches.

        Only sources that the user has named do this, and only if the libc hooks are not running.
        """
        self.dormant: list[Any] = []
        """In a forked child: the named host sources, which start again at the first miss."""
        self.failures: dict[str, str] = {}
        self.automatic = False
        self._next_try, self._retry_after = 0, _FIRST_RETRY_NS
        self._tried: set[str] = set()
        """The host sources that we have tried to start automatically, with or without success."""
        self._rewire()

    def start_all(self, chosen: list[Any] | None) -> None:
        named = [item for item in chosen or () if item != plugins.AUTO]
        for item in named:
            if not self._start(item, named=True):
                name = item if isinstance(item, str) else item.name
                plugins.warn("carrying on without the %s source: %s", name, self.failures[name])
        self.automatic = chosen is None or named != chosen
        self.take_in_drivers()

    def take_in_drivers(self) -> None:
        """Takes account of newly loaded drivers, and starts their automatic sources."""
        self._rewire()
        with self._starting:
            for slot in self._drivers.claimants if self.automatic else ():
                for name in plugins.automatic_sources(slot.name) if slot.native else ():
                    if name not in self.failures and all(f.name != name for f in self._started):
                        self._start(name, named=False)

    def _start(self, item: Any, named: bool) -> bool:
        name = item if isinstance(item, str) else item.name
        try:
            feed = Feed(
                self, plugins.load("source", item) if isinstance(item, str) else item, named
            )
            feed.source.start(feed)
        except Exception as error:
            self.failures[name] = plugins.explain(error)
            return False
        with self._lock:
            self._started.append(feed)
            if feed.live:
                self.failures.pop(name, None)
                self._feeds.append(feed)
                self._rewire(feed)
        return feed.live

    def retire(self, feed: Feed, reason: str) -> None:
        with self._lock:
            feed.live = False
            self.failures[feed.name] = reason
            if feed in self._feeds:
                self._feeds.remove(feed)
                self._rewire(feed)

    def _rewire(self, changed: Feed | None = None) -> None:
        """Brings the table in line with the active sources and drivers.

        Other threads keep reading the table meanwhile, so the order matters. First listen for a new
        source's events. Then drop the entries made without that source, which also rejects the
        answers of misses that are under way.

        A hit on host memory normally asks each driver whether it has claimed the address. That is
        needless if the driver's source reports every allocation, but it is turned off only as the
        last step.
        """
        with self._lock:
            drivers = self._drivers
            untracked = [slot for slot in drivers.claimants if not slot.tracked]
            self.table.set_host_checks(_bits(untracked), False, 0)
            if changed is None or changed.live:
                self._listen()
            self._sort_feeds()
            self._tell_of_host_source()
            if changed is not None:
                slots = drivers.by_number.copy().values()
                affected = _bits(slot for slot in slots if slot.name in ("host", changed.driver))
                self.table.drop(affected, changed.driver == "host" and not changed.live)
                self._listen()
            known = {feed.driver for feed in self.complete}
            asked = _bits(slot for slot in untracked if slot.name not in known)
            sourceless = _bits(slot for slot in untracked if slot.name not in self.by_driver)
            self.table.set_host_checks(asked, self._can_miss_in_c(), sourceless)

    def _listen(self) -> None:
        self.table.listen(sum({feed.channel for feed in self._feeds}))

    def _sort_feeds(self) -> None:
        numbers = {slot.name: slot.number for slot in self._drivers.claimants}
        counting = [feed for feed in self._feeds if _counts_calls(feed)]
        feeds = [feed for feed in self._feeds if feed not in counting]
        self.by_driver = {f.driver: tuple(x for x in feeds if x.driver == f.driver) for f in feeds}
        self.complete = tuple(feed for feed in feeds if getattr(feed.source, "complete", False))
        host = self.by_driver.get("host", ())
        hooked = any(feed.channel == _core.LIBC for feed in host)
        self.watching_answers = () if hooked else tuple(feed for feed in host if feed.named)
        feed = next((feed for feed in counting if feed.driver in numbers), None)
        if feed is None:
            self.table.set_activity(0, None)
        elif feed is not self._counting:
            self.table.set_activity(numbers[feed.driver or ""], feed.source.activity)
        self._counting = feed

    def _tell_of_host_source(self) -> None:
        channels = {feed.channel for feed in self.by_driver.get("host", ())}
        other = _core.SOURCE_IN_PYTHON if channels else _core.NO_SOURCE
        source = next((kind for key, kind in _HOST_SOURCES.items() if key in channels), other)
        failures = (self.failures.get(name) for name in ("userfaultfd", "libc"))
        why_none = " ".join(filter(None, failures)) or _NO_HOST_SOURCE
        next_try = 0 if self.dormant else self._next_try if self.automatic else _NEVER
        self.table.set_host_source(source, why_none, next_try, self._untried(source))

    def _untried(self, source: int) -> int:
        """The channel of a host source that C may ask us to start, or 0 if there is none.

        See `start_hooks` and `add_userfaultfd`.
        """
        if not self.automatic or self.dormant:
            return 0
        if source == _core.NO_SOURCE and "libc" not in self._tried:
            return _core.LIBC
        if source == _core.SOURCE_LIBC and "userfaultfd" not in self._tried:
            return _core.USERFAULTFD
        return 0

    def _can_miss_in_c(self) -> bool:
        drivers = self._drivers
        return (
            drivers.host is not None
            and all(slot.native and not slot.tracked for slot in drivers.claimants)
            and not (self.complete or self.watching_answers or self.dormant)
        )

    def counts_free(self, slot: Slot, address: int, info: MemInfo) -> bool:
        """Whether freeing this allocation will raise the count of its driver's kernel calls."""
        feed = self._counting
        if feed is None or feed.driver != slot.name:
            return False
        try:
            return bool(feed.source.counts_free(address, info))
        except DriverError:  # perhaps just freed; False is safe, as every hit is then checked
            return False

    def start_host_source(self) -> None:
        """Starts or repairs a host source, when a guard finds none that is working."""
        self.wake()
        with self._starting:
            for feed in self.by_driver.get("host", ()):
                feed.ask("settled", True)  # the source repairs itself, or reports its failure
            now = time.monotonic_ns()
            if "host" not in self.by_driver and self.automatic and now >= self._next_try:
                if any(map(self._start_automatically, ("libc", "userfaultfd"))):
                    self._retry_after = _FIRST_RETRY_NS
                else:  # back off, because each try takes the GIL
                    self._next_try = now + self._retry_after
                    self._retry_after *= 2
            self._rewire()

    def start_hooks(self) -> bool:
        """Starts or repairs the libc source, for a bare address. False if the source cannot run.

        No other source reports mprotect. So without the libc source, each hit on a bare address
        must check that the address is still readable.
        """
        with self._starting:
            if self.automatic and "host" not in self.by_driver and "libc" not in self._tried:
                self._start_automatically("libc")
                self._rewire()
        hooks = [feed for feed in self.by_driver.get("host", ()) if feed.channel == _core.LIBC]
        return any(feed.ask("settled", True) for feed in hooks)

    def add_userfaultfd(self) -> None:
        """Starts userfaultfd beside the hooks, for memory that a library may free without libc."""
        with self._starting:
            if all(feed.name != "userfaultfd" for feed in self._feeds):
                self._start_automatically("userfaultfd")
            self._tried.add("userfaultfd")
            self._rewire()

    def _start_automatically(self, name: str) -> bool:
        if objection := late(plugins.BUILT_IN["source"][name]).automatic():
            self.failures.setdefault(name, objection)
        started = not objection and self._start(name, named=False)
        self._tried.add(name)
        return started

    def wake(self) -> None:
        with self._starting:
            while self.dormant:
                self._start(self.dormant[-1], named=True)
                self.dormant.pop()
                self._rewire()

    def after_fork(self) -> None:
        """Stops the sources in a forked child.

        Their watches on memory are not inherited, and a child must not call a GPU's driver.
        """
        self._lock, self._starting = RLock(), RLock()
        self._next_try, self._retry_after = 0, _FIRST_RETRY_NS
        self._tried = set()
        # A source that only counts calls keeps running, since the child inherits its hook.
        self._started = [feed for feed in self._feeds if _counts_calls(feed)]
        for feed in [feed for feed in self._feeds if feed not in self._started]:
            if feed.driver == "host" and feed.named:
                self.dormant.append(feed.name if _is_built_in(feed) else feed.source)
            self.retire(feed, "it does not survive a fork")
        self._rewire()

    def close(self) -> None:
        with self._lock:
            started, self._started, self.dormant, self.automatic = self._started, [], [], False
        for feed in reversed(started):
            if feed.live:
                self.retire(feed, "the cache is closed")
            try:
                feed.source.stop()
            except Exception:
                plugins.warn("the %s source failed to stop", feed.name, exc_info=True)

    def status(self) -> list[Status]:
        rows = [Status("source", feed.name, True, None) for feed in list(self._feeds)]
        return rows + [
            Status("source", name, False, why) for name, why in self.failures.copy().items()
        ]


def _bits(slots: Iterable[Slot]) -> int:
    return sum(1 << slot.number for slot in slots)


def _is_built_in(feed: Feed) -> bool:
    return type(feed.source).__module__ == plugins.BUILT_IN["source"].get(feed.name)


def _counts_calls(feed: Feed) -> bool:
    return _is_built_in(feed) and hasattr(feed.source, "activity")
