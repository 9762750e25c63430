"""Host memory pinned for fast copies to and from a GPU."""

import bisect
import contextlib
import os
import threading
import time
from dataclasses import dataclass, field
from operator import attrgetter

from memtype import Cache, DriverError, Guard, MemInfo, UnavailableError
from memtype.support import GpuName, Pinning, pinning_vendors, readonly, vendor, vouch
from registry import Access, RegistrationError, Registry
from registry.registrars._copies import watch_for_copies
from registry.registrars._locking import locked, locked_or_postponed
from registry.registrars._refusals import why_no_pages
from registry.registrars._shared import CPU_TYPES

BACKENDS = pinning_vendors()
PATIENCE = 2.0
"""How many seconds to wait for other threads to release a pin that is in the way."""
_start = attrgetter("start")


@dataclass(frozen=True, eq=False)
class Pin:
    """The bytes that one registration keeps pinned."""

    address: int
    nbytes: int
    writes: bool = field(repr=False)
    """Whether the GPU may write to the bytes."""
    read_only: bool = field(repr=False)
    """Whether the bytes are mapped read-only."""
    array: tuple[int, int] = field(repr=False)
    """The address and size of the array that the bytes belong to, or else of the bytes alone."""
    caches: tuple[Cache, ...] = field(repr=False)
    """Caches that can tell whether the pages have been replaced. Any open cache will do."""


class GpuHost:
    """Pins host memory with cuMemHostRegister or hipHostRegister. Creating a GpuHost starts the GPU
    runtime.

    `backend` is "cuda" or "hip" (default: the first that works). Pins serve every GPU, but belong
    to the primary context of `device` (default: this thread's device, or else 0).

    Pinning changes how every library in the process copies those bytes. So a range is never
    widened, and is unpinned at its last release unless it is under `Registry.keep`. Memory that
    someone else has pinned, even in part, is left as it is.

    Ranges that overlap share one pin, as do touching parts of one array. A pin cannot be resized
    safely while the program has other threads. In that case, a request that partly overlaps a pin
    waits up to two seconds for the pin to end, and is refused if the pin is still there.
    """

    types = CPU_TYPES
    alignment = 1
    exact = True
    holds_owner = True
    _caches: tuple[Cache, ...] = ()

    def __init__(self, backend: GpuName | None = None, *, device: int | None = None) -> None:
        if backend is not None and backend not in BACKENDS:
            raise ValueError(f"backend must be one of {BACKENDS} or None, not {backend!r}")
        if device is not None and device < 0:
            raise ValueError(f"device must not be negative, not {device}")
        reasons = []
        for name in [backend] if backend else BACKENDS:
            try:
                calls: Pinning = vendor(f"{name}.pinning")
                current = calls.current_device()
            except UnavailableError as error:
                reasons.append(f"{name}: {error}")
                continue
            self._pins = _by_backend.setdefault(name, _Pins(calls))
            self._device: int = current if device is None else device
            self.copied_bytes = 0
            return
        raise UnavailableError("GpuHost needs a GPU. " + " ".join(reasons))

    def _serve(self, registry: Registry) -> None:
        """Called by each Registry that is created with this registrar."""
        self._caches = tuple(c for c in {*self._caches, registry._cache} if not c._closed)

    def register(self, address: int, nbytes: int, info: MemInfo, access: Access) -> Pin:
        writes = bool(access & (Access.WRITE | Access.REMOTE_WRITE))
        read_only = not writes and readonly(address, nbytes)
        array = (info.base, info.size) if info.size else (address, nbytes)
        handle = Pin(address, nbytes, writes, read_only, array, self._caches)
        copied = watch_for_copies(address, nbytes)
        try:
            self._add(handle)
            self.copied_bytes += copied() if copied else 0
        except BaseException:  # for example from a signal handler, after the pin was made
            if handle in self._pins.live:
                self.deregister(handle)
            raise
        return handle

    def _add(self, handle: Pin) -> None:
        deadline = time.monotonic() + PATIENCE
        while run := locked(self._pins.lock, self._pins.add, handle, self._device):
            if not run.wait_for_end(deadline - time.monotonic()):
                raise RegistrationError(
                    f"The {handle.nbytes} bytes at {handle.address:#x} overlap a pin of "
                    f"{run.end - run.start} bytes at {run.start:#x} that is in use. The driver "
                    "cannot extend a pin while other threads may be copying from it. Release its "
                    "leases first, or hold `reg.keep(array)` on the whole array round them all."
                )

    def deregister(self, handle: Pin) -> None:
        try:
            locked_or_postponed(self._pins.lock, self._pins.remove, handle)
        finally:
            # Finish the removal if a signal handler interrupted it. If the pin stayed and its
            # address were reused, copies would read the old pages.
            if handle in self._pins.live:
                locked_or_postponed(self._pins.lock, self._pins.finish_removing, handle)


@dataclass(eq=False)
class _Run:
    """One pin in the driver, and the handles that share it."""

    start: int
    end: int
    members: list[Pin]
    device: int
    guard: Guard | None
    """None if the run's pages cannot be watched for frees."""
    writable: bool = True

    def __post_init__(self) -> None:
        # This lock is held until the run ends, so that threads can wait on it. A threading.Event
        # would deadlock if a finalizer called `set` on a thread that was already inside `wait`.
        self.standing = threading.Lock()
        self.standing.acquire()

    def wait_for_end(self, seconds: float) -> bool:
        if ended := self.standing.acquire(timeout=max(seconds, 0)):
            self.standing.release()
        return ended

    @property
    def is_stale(self) -> bool:
        return self.guard is not None and not self.guard.valid

    def covers(self, pin: Pin) -> bool:
        inside = self.start <= pin.address and pin.address + pin.nbytes <= self.end
        return inside and (self.writable or not pin.writes)


class _Pins:
    """Our pins in one driver, for the whole process.

    The driver refuses a pin that overlaps another, and fails a copy that runs from one pin into the
    next. So handles that overlap or touch should share one pin. The driver cannot resize a pin
    either: the range must be unpinned and pinned again.

    A copy that another thread starts at that moment can fault, which destroys the context. So while
    there are other threads, a pin stays as it is until its last handle ends. The one exception is a
    pin whose pages have been replaced, because copies through that pin would read the old pages.
    """

    def __init__(self, calls: Pinning) -> None:
        self._calls = calls
        self.reset()

    def reset(self) -> None:
        # Held across the driver's calls: between unpin and pin, the range must not look free.
        self.lock = threading.Lock()
        self.live: set[Pin] = set()
        self._runs: list[_Run] = []  # sorted; a plain list, so that an interrupt cannot corrupt it

    def add(self, handle: Pin, device: int) -> _Run | None:
        """Pins a handle's bytes and returns None. If one of our runs is in the way, pins nothing
        and returns that run, so that the caller can wait for it to end.
        """
        alone, shared = _is_only_thread(), None
        for run in self._runs_at(handle):
            # Pages that cannot be watched may have been replaced, so pin them again if no other
            # thread could be copying.
            if run.is_stale or (alone and not run.guard):
                continue
            if run.covers(handle):
                shared = run
            elif not alone:
                return run
        old = [] if shared else self._runs_at(handle, touching=alone)
        others = [member for run in old for member in run.members]
        try:
            self.live.add(handle)
            if shared:
                shared.members.append(handle)
                return None
            for run in old:
                self._unpin(run)
            group = next(each for each in _groups([*others, handle], alone) if handle in each)
            # Pinning the group can fail because a neighbour's memory is gone. The new handle must
            # still get its pin.
            if len(group) == 1 or not self._try_pin(group, device):
                self._pin([handle], device)
            self._restore(others, device)
        except BaseException:
            self.finish_removing(handle)
            self._restore(others, device)
            raise
        return None

    def remove(self, handle: Pin) -> None:
        if handle not in self.live:
            raise ValueError(f"{handle} is not registered in this process.")
        self.finish_removing(handle)

    def finish_removing(self, handle: Pin) -> None:
        """Removes a handle. Safe to repeat: the handle stays in `live` until the last step."""
        if handle not in self.live:
            return
        for run in self._runs_at(handle):
            run.members = [member for member in run.members if member is not handle]
            if run.members and not run.is_stale and not _is_only_thread():
                continue
            needed = [_bounds(group) for group in _groups(run.members, touching=True)]
            if needed != [(run.start, run.end)]:
                self._unpin(run)
                self._restore(run.members, run.device)
        self.live.remove(handle)

    def _runs_at(self, handle: Pin, touching: bool = False) -> list[_Run]:
        """The runs that a handle overlaps. With `touching`, also the adjacent runs with which the
        handle may share a pin.
        """
        start, end = _bounds([handle])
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
        start, end = _bounds(members)
        if self._calls.is_pinned(start):
            return False
        cache = next((cache for cache in members[0].caches if not cache._closed), None)
        guard = cache and vouch(cache, start, end - start)
        run = _Run(start, end, members, device, guard if isinstance(guard, Guard) else None)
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

    def _ask_driver(self, run: _Run) -> bool:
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

    def _restore(self, members: list[Pin], device: int) -> None:
        """Re-pins as many members as possible. Copies of unpinned memory still work, but slower."""
        unpinned = [member for member in members if not self._runs_at(member)]
        for group in _groups(unpinned, _is_only_thread()):
            with contextlib.suppress(MemoryError):
                if not self._try_pin(group, device) and len(group) > 1:
                    for member in sorted(group, key=lambda pin: -pin.nbytes):
                        self._try_pin([member], device)

    def _unpin(self, run: _Run) -> None:
        self._calls.unpin(run.start, run.device)
        self._forget(run)

    def _forget(self, run: _Run) -> None:
        del self._runs[bisect.bisect_left(self._runs, run.start, key=_start)]
        run.standing.release()


def _bounds(members: list[Pin]) -> tuple[int, int]:
    return min(pin.address for pin in members), max(pin.address + pin.nbytes for pin in members)


def _is_only_thread() -> bool:
    """Whether no other Python thread could start a copy. memtype's own threads start none."""
    this = threading.get_ident()
    return all(t.ident == this or t.name.startswith("memtype") for t in threading.enumerate())


def _may_join(a: Pin, b: Pin) -> bool:
    """Whether two handles should share a pin if they touch.

    Separate arrays do not share, because one array could be freed while the other keeps the pin.
    Nor does read-only memory join writable memory: the pin would be read-only.
    """
    return a.array == b.array and a.read_only == b.read_only


def _groups(members: list[Pin], touching: bool) -> list[list[Pin]]:
    """Groups the handles that overlap, directly or through other handles. With `touching`, adjacent
    handles are grouped too.
    """
    groups: list[list[Pin]] = []
    end = -1
    for pin in sorted(members, key=lambda pin: pin.address):
        joins = touching and pin.address == end and _may_join(pin, groups[-1][-1])
        if pin.address >= end and not joins:
            groups.append([])
        groups[-1].append(pin)
        end = max(end, pin.address + pin.nbytes)
    return groups


def _forget_the_parent() -> None:
    for pins in _by_backend.values():
        pins.reset()


_by_backend: dict[str, _Pins] = {}
os.register_at_fork(after_in_child=_forget_the_parent)
