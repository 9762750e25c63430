"""The pins that GpuHost has in one driver.

The driver refuses a pin that overlaps another, and fails a copy that runs from one pin into the
next. So registrations that overlap or touch should share one pin. The driver cannot resize a pin
either: it must be "remade", that is, unpinned and pinned again.

If another thread starts a copy while its pin is being removed, the GPU faults, which destroys the
context. So a pin that is in use is remade only when no other thread can run.
"""

import bisect
import contextlib
import mmap
import threading
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from memtype import Cache, DriverError, Guard, extent
from memtype.support import Pinning, vouch
from registry.registrars import _threads
from registry.registrars._refusals import why_no_pages
from registry.registrars._shared import Span

_start, _span, _in_place = attrgetter("start"), attrgetter("span"), attrgetter("in_place")


@dataclass(frozen=True, eq=False)
class Pin:
    """The bytes that one registration keeps pinned."""

    address: int
    nbytes: int
    writes: bool = field(repr=False)
    """Whether the GPU may write to the bytes."""
    read_only: bool = field(repr=False)
    """Whether the bytes are mapped read-only."""
    in_place: Span = field(repr=False)
    """The memory whose pages stay while this registration lasts: the whole array if an allocator
    owns it, and otherwise only these bytes."""
    caches: tuple[Cache, ...] = field(repr=False)
    """Caches that can tell whether the pages have been replaced. Any open cache will do."""

    @property
    def span(self) -> Span:
        return self.address, self.address + self.nbytes


@dataclass(eq=False)
class Run:
    """One pin in the driver, and the handles that share it."""

    start: int
    end: int
    members: dict[Pin, None]
    """An ordered set. The oldest member comes first, and is the likeliest to cover the run."""
    device: int
    guard: Guard | None
    """None if the run's pages cannot be watched for frees."""
    writable: bool = True
    has_ended: bool = False
    leaving: list[Span] = field(default_factory=list)
    """The memory of former members whose deregistration waits for the run to end, or has raised."""

    def __post_init__(self) -> None:
        # This lock is held until the run ends, so that threads can wait on it. A threading.Event
        # would deadlock if a finalizer called `set` on a thread that was already inside `wait`.
        self.standing = threading.Lock()
        self.standing.acquire()

    def wait_for_end(self, seconds: float) -> None:
        if self.standing.acquire(timeout=seconds):
            self.standing.release()

    @property
    def is_stale(self) -> bool:
        return self.guard is not None and not self.guard.valid

    def serves(self, pin: Pin) -> bool:
        inside = self.start <= pin.address and pin.address + pin.nbytes <= self.end
        return inside and (self.writable or not pin.writes) and not self.is_stale

    def admit(self, pin: Pin) -> None:
        # Cut this member's bytes out of `leaving`, so that its own deregistration waits or raises.
        start, end = pin.span
        below = [(low, min(high, start)) for low, high in self.leaving if low < start]
        self.leaving = below + [(max(low, end), high) for low, high in self.leaving if end < high]
        self.members[pin] = None

    def lies_in(self, spans: Iterable[Span]) -> bool:
        """Whether the spans together cover the run."""
        seen = []
        for low, high in spans:
            if low <= self.start and self.end <= high:
                return True
            seen.append((low, high))
        reached = self.start
        for low, high in sorted(seen):
            reached = max(reached, high) if low <= reached else reached
        return reached >= self.end


class Pins:
    """Our pins in one driver, for the whole process. Call the methods with `lock` held."""

    def __init__(self, calls: Pinning) -> None:
        self._calls = calls
        self.reset()

    def reset(self) -> None:
        # Held across the driver's calls: between unpin and pin, the range must not look free.
        self.lock = threading.Lock()
        self.live: set[Pin] = set()
        self._runs: list[Run] = []  # sorted; a plain list, so that an interrupt cannot corrupt it

    def add(self, handle: Pin, device: int) -> Run | None:
        """Pins a handle's bytes and returns None. If one of our runs is in the way, pins nothing
        and returns that run, so that the caller can wait for it to end.
        """
        overlapping = self._runs_at(handle)
        shared = next((run for run in overlapping if run.serves(handle)), None)
        # Pages that cannot be watched may have been replaced, so remake their pin if we can.
        old = [] if shared and shared.guard else self._runs_at(handle, touching=True)
        if old and not self._may_remake(device):
            if overlapping and not shared:
                return overlapping[0]
            old = []
        others = [member for run in old for member in run.members]
        try:
            self.live.add(handle)
            if shared and not old:
                shared.admit(handle)
                return None
            for run in old:
                self._unpin(run)
            group = next(each for each in _groups([*others, handle]) if handle in each)
            # Pinning the group can fail because a neighbour's memory is gone. The new handle must
            # still get its pin.
            if len(group) == 1 or not self._try_pin(group, device):
                self._pin([handle], device)
            self._restore(others, device)
        except BaseException:
            self.finish_removing([handle])
            self._restore(others, device)
            raise
        return None

    def remove(self, handles: Collection[Pin]) -> list[Run]:
        """Removes handles. Returns the runs that the caller must `trim` before it may let the
        program replace the handles' pages.
        """
        for handle in handles:
            if handle not in self.live:
                raise ValueError(f"{handle} is not registered in this process.")
        return self.finish_removing(handles)

    def finish_removing(self, handles: Collection[Pin]) -> list[Run]:
        """`remove`, but safe to repeat: the handles stay in `live` until the last step."""
        left: dict[Run, list[Pin]] = {}
        for handle in filter(self.live.__contains__, handles):
            for run in self._runs_at(handle):
                run.members.pop(handle, None)
                left.setdefault(run, []).append(handle)
        untrimmed, failure = [], None
        for run, gone in left.items():
            try:
                # Bytes that an earlier deregistration waits for are not this one's concern.
                if self.trim(run) and not run.lies_in([*run.leaving, *map(_in_place, run.members)]):
                    run.leaving += map(_in_place, gone)
                    untrimmed.append(run)
            except DriverError as error:  # the other runs must still end
                failure = error
        if failure:
            raise failure
        self.live.difference_update(handles)
        return untrimmed

    def trim(self, run: Run) -> Run | None:
        """Unpins the bytes that no member needs, if that is safe. Returns the run if it still pins
        pages that the program may replace, because copies would then read the old pages.
        """
        if run.has_ended or run.lies_in(map(_span, run.members)):
            return None
        if run.members and not self._may_remake(run.device):
            return None if run.lies_in(map(_in_place, run.members)) else run
        self._unpin(run)
        self._restore(run.members, run.device)
        return None

    def _may_remake(self, device: int) -> bool:
        try:
            return _threads.is_alone(lambda: self._drain(device))
        except (DriverError, MemoryError, OSError):  # draining failed, or /proc cannot be read
            return False

    def _drain(self, device: int) -> None:
        """Waits for the GPU's queued work, by pinning and unpinning a spare page. Synchronizing
        the context would break a graph capture.
        """
        with mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as page:
            address, nbytes = extent(page)
            try:
                self._calls.pin(address, nbytes, device)
            finally:
                self._calls.unpin(address, device)

    def _runs_at(self, handle: Pin, touching: bool = False) -> list[Run]:
        """The runs that a handle overlaps. With `touching`, also the adjacent runs with which the
        handle may share a pin.
        """
        start, end = handle.span
        found = []
        for index in reversed(range(bisect.bisect(self._runs, end, key=_start))):
            if (run := self._runs[index]).end < start:
                break
            overlaps = run.start < end and start < run.end
            if overlaps or (touching and any(_may_join(handle, pin) for pin in run.members)):
                found.append(run)
        return found

    def _pin(self, members: list[Pin], device: int) -> bool:
        """Pins the union of `members`. False if another pin is in the way."""
        start, end = min(pin.address for pin in members), max(pin.span[1] for pin in members)
        if self._calls.is_pinned(start):
            return False
        cache = next((cache for cache in members[0].caches if not cache._closed), None)
        guard = cache and vouch(cache, start, end - start)
        watch = guard if isinstance(guard, Guard) else None
        run = Run(start, end, dict.fromkeys(members), device, watch)
        # Record the run before pinning, or an interrupt could lose track of the pin. After an
        # interrupt we may then unpin a run that was never pinned. That cannot remove another
        # library's pin, because `is_pinned` has just found none at this address.
        bisect.insort(self._runs, run, key=_start)
        try:
            ours = self._ask_driver(run)
        except (DriverError, MemoryError):
            self._forget(run)
            raise
        if not ours:
            self._forget(run)
        return ours

    def _ask_driver(self, run: Run) -> bool:
        start, nbytes = run.start, run.end - run.start
        writes = any(member.writes for member in run.members)
        try:
            try:
                return self._calls.pin(start, nbytes, run.device)
            except DriverError:
                if writes:
                    raise
                # Try a read-only pin only now. If the memory were writable, such a pin would make
                # other code's copies into that memory fail.
                run.writable = False
                return self._calls.pin(start, nbytes, run.device, read_only=True)
        except DriverError as error:
            raise DriverError(f"{error}. {why_no_pages(start, nbytes, writes)}") from None

    def _try_pin(self, members: list[Pin], device: int) -> bool:
        with contextlib.suppress(DriverError):
            return self._pin(members, device)
        return False

    def _restore(self, members: Iterable[Pin], device: int) -> None:
        """Re-pins as many members as possible. Copies of unpinned memory still work, but slower."""
        unpinned = [member for member in members if not self._runs_at(member)]
        for group in _groups(unpinned):
            with contextlib.suppress(MemoryError):
                if not self._try_pin(group, device) and len(group) > 1:
                    for member in sorted(group, key=lambda pin: -pin.nbytes):
                        self._try_pin([member], device)

    def _unpin(self, run: Run) -> None:
        self._calls.unpin(run.start, run.device)
        self._forget(run)

    def _forget(self, run: Run) -> None:
        del self._runs[bisect.bisect_left(self._runs, run.start, key=_start)]
        run.has_ended = True
        run.standing.release()


def _may_join(a: Pin, b: Pin) -> bool:
    """Whether two handles should share a pin if they touch.

    The pin may outlast either handle, so each must keep the other's pages in place. Nor does
    read-only memory join writable memory: the pin would be read-only.
    """
    return a.in_place == b.in_place and a.read_only == b.read_only


def _groups(members: list[Pin]) -> list[list[Pin]]:
    """Groups the handles that overlap, or that touch and may join, directly or through others."""
    groups: list[list[Pin]] = []
    end = -1
    for pin in sorted(members, key=lambda pin: pin.address):
        joins = pin.address == end and any(_may_join(pin, each) for each in reversed(groups[-1]))
        if pin.address >= end and not joins:
            groups.append([])
        groups[-1].append(pin)
        end = max(end, pin.address + pin.nbytes)
    return groups
