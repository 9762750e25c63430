"""The slow path: walks a range entry by entry, and fills the gaps from the drivers.

C answers two kinds of miss itself: those on plain host memory (_core/cache/host_miss.h), and those
on a GPU allocation that resembles an earlier one (_core/cache/driver_miss.h).
"""

from __future__ import annotations

from time import perf_counter
from typing import Any, NamedTuple

from memtype import _core, _mappings, _vendors
from memtype._cache.counters import Counters
from memtype._cache.drivers import DriverSet, Slot
from memtype._cache.merge import describe_mix, merge
from memtype._cache.plugins import Status
from memtype._cache.sources import Feed, SourceSet
from memtype._errors import DriverError
from memtype._types import MemInfo, MemType
from memtype.drivers import host

_UNKNOWN = MemType.UNKNOWN


class Answer(NamedTuple):
    """An entry for the table. _core/cache/cache.h defines the values of `trust` and `flags`."""

    info: MemInfo
    trust: int
    driver: int = 0
    stamp: int = 0
    flags: int = 0


def unknown(reason: str) -> MemInfo:
    return MemInfo(_UNKNOWN, reason=reason)


class Resolver:
    def __init__(self, table: _core.Table, drivers: list[Any] | None, counters: Counters) -> None:
        self.table, self.counters = table, counters
        self.drivers = DriverSet(table, drivers, counters.counts)
        self.sources = SourceSet(table, self.drivers, self._record_reported)
        if counters.by_caller:
            table.report_misses(counters.count_caller)

    def detect(self, address: int, nbytes: int, bare: bool) -> MemInfo:
        """Answers and counts a query that C could not answer.

        `bare` means that no object holds the memory.
        """
        started = perf_counter()
        info, driver, missed = None, 0, True
        try:
            info, driver, missed = self.resolve(address, nbytes, keep=True, bare=bare)
            return info
        finally:
            self.counters.count(info, driver, missed, nbytes, started)

    def detect_in(self, context: object, address: int, nbytes: int) -> MemInfo | None:
        """Asks the drivers that are bound to a context. Their answers are never cached."""
        started = perf_counter()
        if not self.drivers.contextual and self.drivers.load_latecomers(at_once=True):
            self.sources.take_in_drivers()
        for slot in self.drivers.contextual:
            if (info := slot.query(address, context)) is not None:
                self.counters.count(info, slot.number, True, nbytes, started)
                self.counters.uncached(f"the {slot.name} driver is bound to a context")
                return info if info.size else info._at(address, nbytes)
        return None

    def resolve(
        self, address: int, nbytes: int, keep: bool, bare: bool
    ) -> tuple[MemInfo, int, bool]:
        """Returns the answer, a driver's number, and whether any part of the range was a miss.

        If the range spans several entries, the driver is that of the last entry read.
        """
        entry, end = self.table.entry, address + nbytes
        parts: list[MemInfo] = []
        missed = False
        while True:
            if found := entry(address, True, bare):
                info, _, driver = found
            else:
                missed = True
                info, _, driver, _, _ = self.fill(address, end, keep, bare)
            if info.type is _UNKNOWN:
                return info, driver, True
            address = info.base + info.size
            if address >= end and not parts:
                return info, driver, missed
            parts.append(info)
            if address >= end:
                return merge(parts) or unknown(describe_mix(parts)), driver, missed

    def status(self) -> list[Status]:
        return self.drivers.status() + self.sources.status()

    def lookup(self, address: int, nbytes: int) -> MemInfo | None:
        end, parts = address + nbytes, []
        while address < end:
            if (found := self.table.entry(address, False)) is None:
                return None
            info, _, _ = found
            parts.append(info)
            address = info.base + info.size
        return merge(parts)

    def fill(self, address: int, end: int, keep: bool, bare: bool) -> Answer:
        """Asks the drivers about one address, and offers the answer to the table."""
        if self.sources.dormant:
            self.sources.wake()
        # the table rejects the answer if a change comes after this line
        since = self.table.changes()
        for slot in self.drivers.claimants:
            if (answer := self._ask(slot, since, address, end, keep)) is not None:
                return answer
        if (answer := self._ask_host(since, address, end, keep)) is not None:
            if bare and keep and not answer.flags & _core.HOOKED and self.sources.start_hooks():
                self.table.report(
                    answer.info.base, answer.info.base + answer.info.size - 1, False, False
                )
                # The hooks are running now, so ask again to get an entry that they watch.
                return self.fill(address, end, keep, bare=False)
            return answer
        objection, maybe_gpu = host.objection(address) if self.drivers.host else ("", False)
        if maybe_gpu and self.drivers.load_latecomers():
            self.sources.take_in_drivers()
            return self.fill(address, end, keep, bare)
        if self.drivers.by_number and (refuted := self.table.entry(address, False)):
            _, trust, _ = refuted
            if trust in (_core.UNVERIFIED, _core.HOST, _core.HOST_UNWATCHED):
                self.table.report(address, address, False, False)
        return Answer(unknown(self._why_unknown(address, objection, maybe_gpu)), _core.UNVERIFIED)

    def _why_unknown(self, address: int, objection: str, maybe_gpu: bool) -> str:
        reason = f"no driver claims {address:#x}" + (f", and {objection}." if objection else ".")
        if maybe_gpu:
            for name, vendor in _vendors.having("memory").items():
                if why := self.drivers.absent.get(name):
                    reason += f" The {name} driver (memtype[{vendor.extra}]) is absent: "
                    reason += f"{why.rstrip('.')}."
        return f"{reason} If you know what it is, record it or pass hint=."

    def stamp(self, slot: Slot, address: int) -> int:
        stamp = self.table.stamp(slot.number, address)
        if stamp is None:
            slot.query(address)  # this fails too, and raises the driver's own error
            raise DriverError(f"the {slot.name} driver could not read the stamp of {address:#x}")
        return stamp

    def _ask(self, slot: Slot, since: int, address: int, end: int, keep: bool) -> Answer | None:
        feeds = self.sources.by_driver.get(slot.name, ())
        settled = all(feed.ask("settled", True) for feed in feeds) if feeds else True
        trust, stamp, info = _core.UNVERIFIED, 0, None
        if slot.tracked or feeds:
            if (info := slot.query(address)) is None:
                return None
            if slot.tracked or any(feed.ask("covers", False, address, info) for feed in feeds):
                trust = _core.WATCHED
        if trust != _core.WATCHED and (slot.stamped or info is None):
            # Read the stamp before the query. A stamp that is read afterwards could belong to a
            # newer allocation.
            stamp = self.stamp(slot, address) if slot.stamped else 0
            if (slot.native and not stamp) or (info := slot.query(address)) is None:
                return None
            trust = _core.CHECKED if stamp else trust
        assert info is not None
        for feed in feeds:
            info = feed.ask("amend", info, info) or info
        if info.type is _UNKNOWN:
            why = info.reason or f"the {slot.name} driver cannot say what {address:#x} is"
            return Answer(unknown(why), _core.UNVERIFIED, slot.number)
        if not info.size:
            info, trust = info._at(address, end - address), _core.UNVERIFIED
            self.counters.uncached(f"the {slot.name} driver does not give the allocation's bounds")
        elif trust == _core.UNVERIFIED:
            self.counters.uncached(f"the {slot.name} driver has neither a stamp nor tracking")
        elif trust == _core.WATCHED and not settled:
            trust = _core.UNVERIFIED
            self.counters.uncached("a free was under way")
        flags = slot.flags(info)
        if trust == _core.CHECKED and self.sources.counts_free(slot, address, info):
            flags |= _core.COUNTED
        learn = trust == _core.CHECKED and not feeds and slot.follows_from_signature(address, info)
        answer = Answer(info, trust, slot.number, stamp, flags)
        return self._offer(since, address, answer, keep, learn)

    def _ask_host(self, since: int, address: int, end: int, keep: bool) -> Answer | None:
        slot = self.drivers.host
        if slot is None:
            return None
        try:
            if (found := self.table.describe_host(address, end - 1, keep)) is None:
                return None
            info, trust, flags, keep = found
            if feeds := self.sources.watching_answers:
                watched = self._watch_answer(feeds, address, info)
                if isinstance(watched, str):
                    self.counters.uncached(watched)
                    keep = False
                else:
                    info = watched
        except OSError as error:
            raise DriverError(f"the host driver failed at {address:#x}: {error}") from error
        for feed in self.sources.complete:
            low, high = feed.ask("gap", None, address) or (address, address)
            if low <= address < high and feed.ask("settled", True):
                info = _clipped(info, low, high)
            else:
                keep = False
        return self._offer(since, address, Answer(info, trust, slot.number, 0, flags), keep)

    def watch_pages(self, address: int, mapping: MemInfo) -> str | None:
        """Asks a source written in Python to watch a mapping. Returns None, or why it refused."""
        return _refusal(self.sources.by_driver.get("host", ()), address, mapping)

    def _watch_answer(self, feeds: tuple[Feed, ...], address: int, info: MemInfo) -> MemInfo | str:
        """Asks a source to watch a host mapping.

        Returns the part that is still mapped, or the reason for a refusal.
        """
        if why := _refusal(feeds, address, info):
            return why
        mapping = _mappings.find(address)
        if mapping is None or not mapping.readable:
            return "the mapping changed while it was being watched"
        return _clipped(info, mapping.start, mapping.end)

    def _offer(
        self, since: int, address: int, answer: Answer, keep: bool, learn: bool = False
    ) -> Answer:
        keep = keep and answer.trust != _core.UNVERIFIED
        info, kept = self.table.fill(since, address, answer, keep, learn)
        if keep and not kept:
            self.counters.uncached("the range changed while its driver was asked")
        return answer if info is answer.info else answer._replace(info=info)

    def record_untrusted(self, address: int, nbytes: int, info: MemInfo) -> None:
        """Records a range without taking `info` on trust.

        If a driver gives the same stamp for both ends of the range, hits check that stamp. If none
        does, the first `detect` asks the drivers what the memory is.
        """
        answer = Answer(info, _core.UNVERIFIED)
        if info.type not in (MemType.HOST, _UNKNOWN):
            for slot in self.drivers.claimants:
                if slot.stamped and (stamp := self.stamp(slot, address)):
                    if stamp == self.stamp(slot, address + nbytes - 1):
                        answer = Answer(info, _core.CHECKED, slot.number, stamp, slot.flags(info))
                    break
        self.table.record(address, nbytes, answer)

    def _record_reported(self, address: int, nbytes: int, info: MemInfo) -> None:
        if self.table.entry(address, False) is None:  # an entry from `Cache.record` takes priority
            self.record_untrusted(address, nbytes, info)


def _refusal(feeds: tuple[Feed, ...], address: int, mapping: MemInfo) -> str | None:
    """Asks each host source in turn to watch a mapping. Returns why all refused, or None."""
    why = "the host source has stopped"
    for feed in feeds:
        if feed.ask("settled", True) and feed.ask("covers", False, address, mapping):
            return None
        why = getattr(feed.source, "refusal", "") or f"the {feed.name} source does not cover it"
    return why


def _clipped(info: MemInfo, start: int, end: int) -> MemInfo:
    start, end = max(start, info.base), min(end, info.base + info.size)
    return info._at(start, end - start)
