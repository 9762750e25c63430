"""What the checker keeps for the whole process: its Owners, its findings, a lock and a thread.

A finalizer or a signal handler may deregister at any point, on a thread that holds any lock. So if
our lock is taken, a change is queued, and the lock's holder runs it.

A remote peer can use a registration without any call in this process, so checking at each call is
not enough. Twice a second the thread therefore checks all registrations, which is called a *sweep*.
"""

import contextlib
import dataclasses
import functools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator

from memtype._check.owners import MOST_KEYS, Owner, Registration
from memtype._check.pages import Pages, cache
from memtype._fork import late
from memtype._report.dump import signals, supervisor, triggers
from memtype._report.dump.background import start_thread
from memtype._report.dump.schema import CheckRecord, Finding

_SWEEP_SECONDS = 0.5
_REST = 50
"""A sweep that uses t seconds of CPU is followed by at least `_REST * t` seconds of sleep."""
_PATIENCE_SECONDS = 0.2
_REMEMBERED = 4096


class Ledger:
    def __init__(self) -> None:
        self.records: dict[str, CheckRecord] = {}
        self.quickest: dict[str, float] = {}
        self.remembered: dict[Hashable, Pages] = {}
        """The ranges that were deregistered, so that registering one again counts as a repeat."""
        self.finished = False
        self._findings: dict[Hashable, Finding] = {}
        self._news: deque[tuple[str, Finding]] = deque()
        self._jobs: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()
        self._sweeper: int | None = None
        """The thread that is sweeping.

        It holds none of the program's locks, so others can safely wait for it.
        """
        self._unstarted = [True]

    def start(self) -> None:
        with contextlib.suppress(IndexError):
            self._unstarted.pop()  # atomic, so only one thread goes on
            # Import the reporting module now. A later import could map a library at the address of
            # a freed buffer, and so change the very pages that are being reported on.
            late("memtype._report.render.findings")
            cache()
            triggers.report_checks(self.snapshot, self._finish)
            start_thread(self._keep_sweeping)

    def run(self, job: Callable[[bool], None]) -> None:
        """Runs `job(True)` now if the lock can be taken.

        Otherwise queues `job(False)`. False tells the job that it runs late, so the program may
        have freed more pages in the meantime.
        """
        behind_a_sweep = self._sweeper not in (None, threading.get_ident())
        with self.turn(_PATIENCE_SECONDS if behind_a_sweep else 0) as have_it:
            if have_it:
                with never_failing("the checker"):
                    job(True)
                return
        self._jobs.append(functools.partial(job, False))
        self._run_jobs()

    @property
    def is_behind(self) -> bool:
        return bool(self._jobs)

    def _run_jobs(self) -> None:
        while self._jobs and self._lock.acquire(blocking=False):
            try:
                self._drain()
            finally:
                self._lock.release()
        if self._news:
            self._announce()

    def _drain(self) -> None:
        while self._jobs:
            with never_failing("the checker"):
                self._jobs.popleft()()

    @contextlib.contextmanager
    def turn(self, seconds: float = _PATIENCE_SECONDS) -> Iterator[bool]:
        """Takes the lock, and first runs the queued changes. Yields False if the wait timed out."""
        if not self._lock.acquire(timeout=seconds):
            yield False
            return
        try:
            self._drain()
            yield True
        finally:
            self._lock.release()
            self._run_jobs()

    def remember(self, library: str, pages: Pages) -> None:
        self.remembered[library, pages.start, pages.end] = pages
        if len(self.remembered) > 2 * _REMEMBERED:
            self.remembered = dict(list(self.remembered.items())[_REMEMBERED:])

    def find(self, record: CheckRecord, kind: str, stale: Registration, used: str = "") -> None:
        key = record.name, kind, stale.stack, used
        if key not in self._findings and len(record.findings) >= MOST_KEYS:
            key = record.name, kind, "", ""
        if key in self._findings:
            self._findings[key].count += 1
            return
        finding = self._findings[key] = Finding(
            kind=kind,
            memory=stale.pages.describe(),
            change=stale.pages.describe_change(),
            registered=key[2],
            used=key[3],
        )
        record.findings.append(finding)
        if finding.is_error:
            self._news.append((record.name, finding))

    def _announce(self) -> None:
        """Prints and stores new errors at once: the transfer that comes next may crash."""
        with contextlib.suppress(IndexError):
            while True:
                text = late("memtype._report.render.findings").error_notice(*self._news.popleft())
                with contextlib.suppress(OSError):
                    os.write(2, text.encode())
        if not self.finished:
            triggers.dump_findings()

    def snapshot(self) -> list[CheckRecord]:
        return [
            dataclasses.replace(
                record,
                repeats=record.repeats.copy(),
                joinable=record.joinable.copy(),
                cold=record.cold.copy(),
                unwatched=record.unwatched.copy(),
                findings=[dataclasses.replace(finding) for finding in list(record.findings)],
            )
            for record in list(self.records.values())
        ]

    def _keep_sweeping(self) -> None:
        rest, told = 0.0, None
        while not self.finished:
            time.sleep(max(rest, _SWEEP_SECONDS))
            began, self._sweeper = time.thread_time(), threading.get_ident()
            with never_failing("the checker"), self.turn() as have_it:
                if have_it and not self.finished:
                    self._sweep()
            self._sweeper = None
            # Store the counts now, so that the command can still report on a process that is
            # killed.
            if not self.finished and (now := self.snapshot()) != told:
                supervisor.send(told := now)
            rest = _REST * (time.thread_time() - began)

    def _sweep(self) -> None:
        for each in list(owners.values()):
            each.sweep()
        for key in [key for key, pages in self.remembered.items() if not pages.are_unchanged]:
            del self.remembered[key]

    def _finish(self) -> None:
        with self.turn(signals.PATIENCE) as have_it:
            self.finished = True
            for each in list(owners.values()) if have_it else ():
                each.judge()


_ledger = Ledger()
owners: dict[int, Owner] = {}
"""Each Owner, keyed by the `id` of the library's object that holds the registrations."""


def known(holder: object) -> Owner | None:
    return owners.get(id(holder))


def owner(library: str, holder: object, *, ends_with_holder: bool = False) -> Owner:
    """The Owner for an object.

    With `ends_with_holder`, its registrations end when the object is garbage-collected.
    """
    if found := known(holder):
        return found
    _ledger.start()
    new = Owner(_ledger, _ledger.records.setdefault(library, CheckRecord(name=library)))
    if (found := owners.setdefault(id(holder), new)) is new:
        weakref.finalize(holder, _collected, id(holder), new, ends_with_holder).atexit = False
    return found


def _collected(key: int, ended: Owner, by_deregistering: bool) -> None:
    if owners.get(key) is ended:  # false in a forked child, if the owner came from the parent
        del owners[key]
        _ledger.run(functools.partial(ended.end, by_deregistering))


_failed: set[str] = set()


def note_failure(what: str, error: Exception) -> None:
    if what not in _failed:
        _failed.add(what)
        supervisor.tell_the_command(f"a call of {what} was not checked: {error!r}")


class never_failing:
    """Catches the checker's own errors, so that the program never sees them.

    The command reports them at the end.
    """

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            note_failure(self._what, error)
        return isinstance(error, Exception)


def _after_fork() -> None:
    """A forked child starts afresh, because the registrations belong to its parent."""
    global _ledger
    _ledger = Ledger()
    owners.clear()


os.register_at_fork(after_in_child=_after_fork)
