"""Writes dumps and advice when the settings say so. A failure only warns, once.

- exit: when Python exits, when a multiprocessing child returns, and on an unhandled SIGTERM.
- timer: at each interval, and also in all the cases listed for exit.
- signal: on that signal, or at exit if none came. A handler that was set before memtype's import
  still runs, and a handler that is set later replaces the trigger. TERM, INT, HUP and QUIT then
  have their usual effect.

If a thread keeps the GIL there is no dump, and SIGTERM ends the process after 5 seconds. After
SIGKILL, a crash or os._exit, only a timer's last dump remains. A forked child's dumps leave out
what was counted before the fork.

Under `memtype run --check`, every process that imports torch imports memtype too. Such a process
stays dormant, with no thread, handler or dump, until it makes a cache or a registration.
"""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from memtype import _instances, _settings
from memtype._fork import late
from memtype._report.dump import import_check, launcher, live, signals, supervisor
from memtype._report.dump.background import harmless, start_thread

if TYPE_CHECKING:
    from memtype._report.dump.schema import CheckRecord, Dump, Sample

ROOT = "_MEMTYPE_RUN_PID"
"""The variable that holds the program's pid, so that a child can tell that it is a child.

If the command may be a launcher, `memtype run` sets the variable to "". Each rank then stores its
own pid there, so that the ranks are not mistaken for children.
"""

_SAMPLES = 120


class History:
    """Keeps evenly spaced samples of a run of any length, plus the latest sample."""

    def __init__(self) -> None:
        self._kept: list[Sample] = []
        self._stride = 1
        self._seen = 0

    def add(self, sample: "Sample") -> "list[Sample]":
        self._seen += 1
        samples = [*self._kept, sample]
        if self._seen % self._stride == 0:
            self._kept = samples
            if len(samples) == _SAMPLES:
                self._kept = samples[1::2]
                self._stride *= 2
        return samples


def snapshot(*, thorough: bool = False) -> "Dump":
    """A dump of this process, marked with its run."""
    dump: Dump = late("memtype._report.dump.collect").snapshot(thorough=thorough)
    dump.process.run = launcher.run()
    if _reporter:
        dump.process.exiting = _reporter.done
        dump.checks = _reporter.checks()
    return dump


class _Reporter:
    def __init__(self) -> None:
        self.destination: str | None = None
        self.triggers = _settings.get("STATS_TRIGGER")
        # A timer also dumps at exit. Otherwise everything after its last tick would be lost, and a
        # short job would leave no dump at all.
        self.at_exit = self.triggers.at_exit or bool(self.triggers.period)
        self.pid = os.getpid()
        self.shares_file = False
        self.listener: signals.Listener | None = None
        self.server: live.Server | None = None
        self.dormant = [True]
        """Non-empty until `wake`. A list's `pop` is atomic, so only one thread can do the waking.
        """
        self._reset()

    def _reset(self) -> None:
        self.done = self.written = False
        self.checks: Callable[[], list[CheckRecord]] = list
        self.finish_checks: Callable[[], None] | None = None
        self.history = History()
        # Orders the dumps, so that an older one never replaces a newer. Nothing else takes this
        # lock.
        self.turn = threading.Lock()

    def start(self) -> None:
        atexit.register(self.finish)
        os.register_at_fork(after_in_child=self._forked)
        if supervisor.folder:
            _instances.on_enrol.append(self.wake)
        else:
            self.wake()

    def wake(self) -> None:
        try:
            self.dormant.pop()
        except IndexError:
            return
        import_check.report_import()
        os.environ.setdefault(launcher.RUN, launcher.run())
        if os.environ.get(ROOT) == "":
            os.environ[ROOT] = str(os.getpid())
        self._outlive_multiprocessing()
        # Import now, not at the first dump: a launcher's SIGKILL follows SIGTERM within a second.
        late("memtype._report.dump.collect")
        writer = late("memtype._report.dump.writer")
        if destination := _settings.get("STATS"):
            with harmless("MEMTYPE_STATS is ignored"):
                shared = (launcher.placement()[1] or 1) > 1
                self.destination = writer.anchor(destination, shared=shared)
                target = writer.expand(self.destination)
                self.shares_file = not launcher.take("_MEMTYPE_STATS_TAKEN", target)
                with self._warn_of_failure():
                    writer.check(target)
        if self.destination and (self.at_exit or self.triggers.signals):
            self.listener = signals.Listener(self.dump, lambda: self.done)
        self._start_threads()
        if self.listener:
            for number in self.triggers.signals:
                self.listener.listen(number)
            if self.at_exit:
                with harmless("no dump on SIGTERM"):
                    self.listener.catch_termination()
        if os.getpid() == self.pid and (address := _settings.get("PROMETHEUS")):
            with harmless("MEMTYPE_PROMETHEUS is ignored"):
                late("memtype._report.dump.exporter").serve(address)

    def _forked(self) -> None:
        if self.server:
            self.server.close_in_child()
            self.server = None
        if self.done:
            return
        self._reset()
        if supervisor.folder and not _instances.entries():
            self.dormant = [True]
        elif not self.dormant:
            with harmless("a forked child's dump repeats its parent's counts"):
                for entry in _instances.entries():
                    entry.inherited = entry.read()
            self._outlive_multiprocessing()
            self._start_threads()

    def _outlive_multiprocessing(self) -> None:
        """Arranges the exit dump of a multiprocessing child, which skips atexit."""
        if util := sys.modules.get("multiprocessing.util"):

            def at_exit(_: object) -> None:
                util.Finalize(None, self.finish, exitpriority=-1000)

            # As a child starts, multiprocessing clears its finalizers and then runs the after-fork
            # hooks. So a hook adds our finalizer, in case that clearing is still to come.
            util.register_after_fork(self, at_exit)
            if sys.modules["multiprocessing"].parent_process():
                at_exit(None)

    def _start_threads(self) -> None:
        if self.listener:
            with harmless("no dumps on signals"):
                self.listener.start()
        if self.destination and self.triggers.period:
            with harmless("the timer of MEMTYPE_STATS_TRIGGER cannot start"):
                start_thread(self._tick)
        with harmless("`memtype top` will not see this process"):
            as_json = late("memtype._report.dump.writer").as_json
            self.server = live.Server(lambda: as_json(snapshot(), indent=None))

    def _tick(self) -> None:
        while not self.done:
            time.sleep(self.triggers.period)
            self.dump()

    def _is_child(self) -> bool:
        pid = os.getpid()
        multiprocessing = sys.modules.get("multiprocessing")
        return (
            pid != self.pid
            or os.environ.get(ROOT, str(pid)) != str(pid)
            or bool(multiprocessing and multiprocessing.parent_process())
            # The fork server imports the program too, and has no parent_process().
            or any("multiprocessing.forkserver import main" in word for word in sys.orig_argv)
        )

    def _warn_of_failure(self) -> AbstractContextManager[None]:
        return harmless(f"cannot write statistics to {self.destination} (MEMTYPE_STATS)")

    def dump(self, final: bool = False) -> None:
        if not self.destination:
            return
        with self._warn_of_failure():
            if not self.turn.acquire(timeout=signals.PATIENCE):
                raise TimeoutError("the dump before this one is still being written")
            try:
                if final or not self.done:
                    self._write(self.destination, thorough=final and self.done)
            finally:
                self.turn.release()

    def _write(self, destination: str, *, thorough: bool) -> None:
        from memtype._report.dump import collect, writer

        dump = snapshot(thorough=thorough)
        dump.history = self.history.add(collect.sample(dump))
        child = self.shares_file or self._is_child()
        writer.write(dump, writer.expand(destination, child=child))
        self.written = True

    def finish(self) -> None:
        if self.done or self.dormant:
            return
        if self.finish_checks:
            with harmless("the check has no last verdict"):
                self.finish_checks()
                supervisor.send(self.checks())
        if self.listener:
            self.listener.settle()
        self.done = True
        if self.at_exit or (self.triggers.signals and not self.written):
            self.dump(final=True)
        # Wait for any dump that another thread is writing. If the exit cut that dump short, its
        # scratch file would be left behind.
        if self.turn.acquire(timeout=signals.PATIENCE):
            self.turn.release()
        if self.listener:
            self.listener.stop()
        if _settings.get("ADVICE"):
            with harmless("cannot print advice (MEMTYPE_ADVICE)"):
                self._advise()

    def _advise(self) -> None:
        from memtype._report.analysis import advice
        from memtype._report.render import text

        dump = snapshot()
        found = advice.advise(
            dump.caches, dump.registries, uptime=dump.process.uptime, exiting=True
        )
        # Every process prints its advice. But only the job's first process says that there is none.
        if found or not (dump.process.rank or self._is_child()):
            sys.stderr.write(text.advice_list(found, f"memtype advice ({launcher.who()})") + "\n")
            sys.stderr.flush()


_reporter: _Reporter | None = None


def _is_the_command() -> bool:
    """Whether this process is `memtype ...` or `python -m memtype ...`."""
    program = sys.orig_argv[-len(sys.argv) :][:1] if sys.argv else []
    return any(os.path.basename(word) in ("memtype", "-mmemtype") for word in program)


def install(*, in_command: bool = False) -> None:
    """Starts what the settings ask for, once.

    In the `memtype` command itself, this does nothing without `in_command`. The command inherits
    the job's settings, and would otherwise take the job's files or port.
    """
    global _reporter
    if _reporter is None and (in_command or not _is_the_command()):
        _reporter = _Reporter()
        _reporter.start()


def report_checks(checks: "Callable[[], list[CheckRecord]]", finish: Callable[[], None]) -> None:
    """Puts the checker's records into this process's dumps. `finish` runs before the last one."""
    install(in_command=True)
    assert _reporter
    _reporter.checks, _reporter.finish_checks = checks, finish
    _reporter.wake()


def dump_findings() -> None:
    """Sends the checker's records to `memtype run --check` now, and writes a dump.

    If dumps go to stdout or stderr, none is written until its usual trigger.
    """
    if _reporter:
        supervisor.send(_reporter.checks())
        if not late("memtype._report.dump.writer").is_stream(_reporter.destination or "-"):
            _reporter.dump()


def cancel() -> None:
    """Turns off this process's dumps and advice."""
    if _reporter:
        _reporter.done = True
        _reporter.destination = None
        if _reporter.listener:
            _reporter.listener.stop()
