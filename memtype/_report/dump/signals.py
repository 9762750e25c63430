"""Dumps on a signal. A separate thread writes them, even if the main thread is stuck in C."""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from types import FrameType

from memtype._report.dump import _signals
from memtype._report.dump.background import harmless, start_thread

PATIENCE = 5
"""How many seconds a fatal signal, or the exit, waits for a dump."""
_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class Listener:
    """Calls `dump(last)` for each signal. `last` is true if the signal will end the process.

    The caller's `exiting()` must return true once the exit dump has begun.
    """

    def __init__(self, dump: Callable[[bool], None], exiting: Callable[[], bool]) -> None:
        self._dump, self._exiting = dump, exiting
        self._answered = 0

    def start(self) -> None:
        """Starts the thread that waits for signals. A forked child must call this again."""
        self._answered = 0
        _signals.start(self._hold, PATIENCE)
        try:
            start_thread(self._serve)
        except RuntimeError:
            _signals.stop()
            raise

    def _serve(self) -> None:
        while True:
            _signals.wait()
            asked, last = _signals.asked(), bool(_signals.ending())
            try:
                self._dump(last)
            finally:
                self._answered = asked
                if last:
                    _signals.end()

    def _hold(self) -> None:
        """After a fatal signal, keeps the program's main thread from running on during the dump."""
        if _signals.ending() and not self._exiting():
            time.sleep(PATIENCE + 1)
            _signals.end()

    def settle(self) -> None:
        """Waits for the dumps that signals have asked for so far."""
        asked, deadline = _signals.asked(), time.monotonic() + PATIENCE
        while self._answered < asked and time.monotonic() < deadline:
            time.sleep(0.002)

    def stop(self) -> None:
        _signals.stop()
        _signals.end()

    def catch_termination(self) -> None:
        """Dumps before a SIGTERM that the program does not handle.

        The handler is set only in C, so `signal.getsignal` still gives SIG_DFL. Frameworks rely on
        that value to decide whether to install their own handler.
        """
        if _signals.is_default(signal.SIGTERM) and os.getpid() != 1:  # process 1 ignores it
            _signals.listen(signal.SIGTERM, True)

    def listen(self, number: int) -> None:
        previous = signal.getsignal(number)
        ends = number in _ENDING and _signals.is_default(number)

        def handle(number: int, frame: FrameType | None) -> None:
            # Normally our C handler has already asked for a dump. But the program may have replaced
            # the C handler, and then restored or called this Python handler. In that case, ask for
            # the dump here.
            if not _signals.listening(number):
                _signals.ask()
            if number in _ENDING:
                self.settle()
            if callable(previous):
                previous(number, frame)
            elif ends:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

        with harmless(f"no dumps on {signal.Signals(number).name}"):
            # If a library has set a handler in C, skip signal.signal, which would remove it.
            if callable(previous) or previous == signal.SIG_IGN or _signals.is_default(number):
                with contextlib.suppress(ValueError):  # only the main thread may set a handler
                    signal.signal(number, handle)
            _signals.listen(number, ends)
