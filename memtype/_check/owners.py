"""The registrations of one owner, and the verdicts on those whose pages have gone.

An *owner* is what holds registrations: a NIXL agent, a Mooncake engine, a memory region, or the GPU
driver. A registration is *stale* once its pages have certainly gone. A stale registration alone is
only a note, because many programs free a buffer just before they deregister it. The note becomes an
error in three ways:

- the program transfers from the part that has gone;
- new pages lie at its address for more than `_GRACE` sweeps, which is long enough for a peer or a
  GPU to use the registration;
- it is never deregistered, and when the process or its owner ends, new pages fill most of it.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from sortedcontainers import SortedList

from memtype import Guard
from memtype._check.pages import Pages
from memtype._report.dump.schema import CheckRecord, Cost

if TYPE_CHECKING:
    from memtype._check.ledger import Ledger

Row = tuple[Hashable, int, int]
"""The key that will deregister a range, its address and its length."""

MOST_KEYS = 256
"""A record stores at most this many distinct call stacks, reasons or findings."""
_GRACE = 4
_LOOKING_SECONDS = 0.01
"""How long one sweep looks for new pages under an owner's stale registrations."""
_TESTS_A_LOOKUP = 32
"""Looking up one range takes about as long as testing this many guards."""
_MOST_FOUND = 4096
_GPU_PADDING = 512

_serials = itertools.count()
guarded_by_the_program: set[int] = set()
"""The start addresses of the program's own guards.

It is not an error to hold a stale registration of such a buffer, because the guard tells the
program not to use the registration.
"""


@dataclasses.dataclass(slots=True, eq=False)
class Registration:
    pages: Pages
    stack: str
    serial: int
    sweeps: int = 0
    """How many sweeps (see ledger.py) have found new pages where this registration's have gone."""
    reported: bool = False


class Owner:
    def __init__(self, ledger: Ledger, record: CheckRecord) -> None:
        self._ledger, self.record = ledger, record
        self.live: dict[Hashable, deque[Registration]] = {}
        """The registrations for each key.

        If a key has several, NIXL uses and deregisters the oldest.
        """
        self.handles: dict[int, Any] = {}
        """The library's transfer handles. Only its wrappers use them."""
        self.stands: Callable[[int], bool] = lambda address: True
        """Says whether the registration at an address may still exist.

        It returns False if the registration was ended by a call that the checker does not wrap.
        """
        self._guards: dict[Registration, Guard] = {}
        self._found: dict[tuple[int, int], Guard] = {}
        """For the range of each recent transfer, the guard of the registration that covered it."""
        self._stale: dict[Registration, None] = {}
        self._by_size: dict[int, SortedList] = {}
        """The registrations, grouped by the bit length of their size.

        Each group has a maximum size, which limits how far below an address a search for overlaps
        must look.
        """
        self._count = self._count_at_sweep = 0

    # The wrappers call the next five.

    def register(self, rows: list[Row], cold: list[bool], seconds: float, stack: str) -> None:
        self._ledger.run(lambda _: self._register(rows, cold, seconds, stack))

    def deregister(self, keys: list[Hashable] | None) -> None:
        self._ledger.run(functools.partial(self._deregister, keys))

    def is_sound(self, lookups: int = 1) -> bool:
        """True if no registration is stale.

        This is a shortcut. If testing every guard would take longer than `lookups` searches by
        range, the shortcut is not worth taking, and this returns False without testing.
        """
        guards = self._guards
        if self._stale or len(guards) > lookups * _TESTS_A_LOOKUP:
            return False
        try:
            for guard in guards.values():
                if not guard.valid:
                    return False
        except Exception:  # another thread has changed the registrations
            return False
        return True

    def was_sound(self, span: tuple[int, int]) -> bool:
        """Whether `use` recently accepted this range, and nothing has changed since."""
        guard = self._found.get(span)
        return guard is not None and guard.valid

    def use(self, ranges: Iterable[tuple[int, int]], stack: Callable[[], str]) -> None:
        """Checks a transfer.

        It must run now, not from the queue, because the program may free the buffers once the
        transfer is done.
        """
        if not (doubtful := list(itertools.filterfalse(self.was_sound, ranges))):
            return
        with self._ledger.turn() as have_it:
            blamed: dict[str, Registration] = {}
            for address, nbytes in doubtful if have_it else ():
                if stale := self._stale_under(address, address + nbytes):
                    blamed[stale.stack] = stale
                    stale.reported = True
            for stale in blamed.values():
                self._ledger.find(self.record, "used", stale, stack())

    # The rest runs with the ledger's lock held.

    def _register(self, rows: list[Row], cold: list[bool], seconds: float, stack: str) -> None:
        record, nbytes = self.record, sum(row[2] for row in rows)
        record.seconds += seconds
        quickest = self._ledger.quickest[record.name] = min(
            self._ledger.quickest.get(record.name, seconds), seconds / len(rows)
        )
        for (key, address, length), is_cold in zip(rows, cold, strict=True):
            if not length:
                continue
            share = seconds * length / nbytes
            pages = self._ledger.remembered.pop((record.name, address, address + length), None)
            if pages and pages.are_unchanged:
                _count(record.repeats, stack, share, length)
            else:
                pages = Pages(address, address + length)
                if is_cold and not pages.on_a_gpu:
                    _count(record.cold, stack, share, length)
                if self._touches_another(pages):
                    _count(record.joinable, stack, quickest, length)
            self._add(key, Registration(pages, stack, next(_serials)))

    def _add(self, key: Hashable, new: Registration) -> None:
        length = new.pages.end - new.pages.start
        self.live.setdefault(key, deque()).append(new)
        if length.bit_length() not in self._by_size:
            self._by_size[length.bit_length()] = SortedList()
        self._by_size[length.bit_length()].add((new.pages.start, new.serial, new))
        if new.pages.guard:
            self._guards[new] = new.pages.guard
        if new.pages.gap:
            _note_gap(self.record, new.pages.gap)
        self._count += 1
        self.record.registrations += 1
        self.record.bytes += length
        self.record.live += 1
        self.record.live_bytes += length

    def _overlapping(self, start: int, end: int) -> Iterator[Registration]:
        """The registrations that overlap a range.

        Within one size class, they are ordered by address, and then by age.
        """
        for bits, ordered in self._by_size.items():
            for _, _, registration in ordered.irange((start - (1 << bits),), (end,)):
                if registration.pages.end > start:
                    yield registration

    def _touches_another(self, new: Pages) -> bool:
        gap = _GPU_PADDING if new.on_a_gpu else 1
        near = itertools.islice(self._overlapping(new.start - gap, new.end + gap), 8)
        return any(r.pages.end <= new.start or r.pages.start >= new.end for r in near)

    def _refresh(self, registration: Registration) -> None:
        pages = registration.pages
        if not pages.update():
            _note_gap(self.record, "memtype could not tell whether the pages had changed")
        if pages.guard and not pages.lost:
            self._guards[registration] = pages.guard
        else:
            self._guards.pop(registration, None)
        if pages.lost:
            self._stale.setdefault(registration)

    def _stale_under(self, start: int, end: int) -> Registration | None:
        """The stale registration that a transfer of this range would use.

        None if the range is not registered, or if a registration still has its pages there.
        """
        covering: dict[tuple[int, int], Registration] = {}
        for each in self._overlapping(start, end):
            if each.pages.start <= start < end <= each.pages.end:
                covering.setdefault((each.pages.start, each.pages.end), each)
        for each in covering.values():
            self._refresh(each)
            if not each.pages.has_lost(start, end):
                if each in self._guards and len(self._found) < _MOST_FOUND:
                    self._found[start, end - start] = self._guards[each]
                return None
        return next(iter(covering.values()), None)

    def _deregister(self, keys: list[Hashable] | None, at_once: bool) -> None:
        if keys is None:
            keys = [key for key, same in self.live.items() for _ in same]
        for key in filter(self.live.__contains__, keys):
            ended = self._remove(key)
            self.record.deregistrations += 1
            if at_once and ended.pages.lost and not ended.reported:
                self._ledger.find(self.record, "freed first", ended)

    def _remove(self, key: Hashable) -> Registration:
        ended = self.live[key].popleft()
        if not self.live[key]:
            del self.live[key]
        pages = ended.pages
        length = pages.end - pages.start
        self._by_size[length.bit_length()].discard((pages.start, ended.serial, ended))
        self._count -= 1
        self._found.clear()
        self.record.live -= 1
        self.record.live_bytes -= length
        self._refresh(ended)
        self._stale.pop(ended, None)
        if self._guards.pop(ended, None):
            self._ledger.remember(self.record.name, pages)
        return ended

    def _refresh_all(self) -> None:
        self._found.clear()
        for registration in [r for r, guard in self._guards.items() if not guard.valid]:
            self._refresh(registration)

    def _share_refilled(self, stale: Registration) -> float:
        """The fraction of the registration's lost range where new pages now lie.

        Returns 0 if there is nothing to report: the registration was reported already, or may have
        ended, or the program has its own guard on the range.
        """
        if stale.reported or stale.pages.start in guarded_by_the_program:
            return 0
        stale.pages.update()
        share = stale.pages.share_refilled()
        stands = share and self.stands(stale.pages.start) and not self._ledger.is_behind
        return share if stands else 0

    def sweep(self) -> None:
        self._refresh_all()
        shrinking, self._count_at_sweep = self._count < self._count_at_sweep, self._count
        if shrinking:
            # The program is deregistering, and may be about to reach the stale registrations. So do
            # not count this sweep against them.
            return
        deadline = time.thread_time() + _LOOKING_SECONDS
        for stale in list(self._stale):
            if time.thread_time() > deadline:
                break
            # move it to the back, so that each has a turn
            self._stale[stale] = self._stale.pop(stale)
            stale.sweeps += bool(self._share_refilled(stale))
            if stale.sweeps > _GRACE and not stale.reported:
                stale.reported = True
                self._ledger.find(self.record, "replaced", stale)

    def judge(self) -> None:
        """Reports the stale registrations that the program never deregistered."""
        self._refresh_all()
        for stale in list(self._stale):
            if not self.stands(stale.pages.start):
                continue
            self.record.leaks += 1
            self.record.leaked_bytes += stale.pages.end - stale.pages.start
            if not stale.reported:
                refilled = self._share_refilled(stale) > 0.5
                self._ledger.find(self.record, "replaced" if refilled else "leaked", stale)

    def end(self, by_deregistering: bool, at_once: bool) -> None:
        if by_deregistering:
            self._deregister(None, at_once)
        elif at_once and not self._ledger.finished:
            self.judge()
        while self.live:
            self._remove(next(iter(self.live)))


def _count(costs: dict[str, Cost], stack: str, seconds: float, nbytes: int) -> None:
    cost = costs.setdefault(stack if stack in costs or len(costs) < MOST_KEYS else "", Cost())
    cost.count += 1
    cost.seconds += seconds
    cost.bytes += nbytes


def _note_gap(record: CheckRecord, reason: str) -> None:
    if reason in record.unwatched or len(record.unwatched) < MOST_KEYS:
        record.unwatched[reason] = record.unwatched.get(reason, 0) + 1
