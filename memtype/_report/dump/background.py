"""Helpers that report from inside a job, without raising errors in it or taking its signals."""

import _thread
import contextlib
import signal
from collections.abc import Callable, Iterator

from memtype import _settings

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE}


@contextlib.contextmanager
def harmless(what: str) -> Iterator[None]:
    """Turns an exception in the block into one warning, so that the job goes on."""
    try:
        yield
    except Exception as error:
        _settings.warn(what, f"{what}: {error}")


def start_thread(work: Callable[[], None]) -> None:
    """Starts a thread that takes none of the job's signals.

    `threading` does not list the new thread, so a job that joins all threads does not wait for this
    one.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
    try:
        _thread.start_new_thread(work, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
