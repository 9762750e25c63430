"""A registrar's lock, made safe against finalizers and signal handlers.

A finalizer or signal handler can run between any two lines of a registrar and release a lease. The
release calls a registrar again on the same thread. That nested call could deadlock if it waited for
a lock: this thread may already hold the lock, or the lock's holder may have been interrupted in the
same way.
"""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from registry import RegistrationError

T = TypeVar("T")


class _Thread(threading.local):
    postponed: list[Callable[[], object]] | None = None
    """The calls to make once this thread leaves `locked`. None if the thread is not in `locked`."""


_thread = _Thread()


def locked(lock: Any, work: Callable[..., T], *arguments: Any) -> T:
    """Calls `work` under `lock`. Raises if this thread is already inside `locked`."""
    if _thread.postponed is not None:
        raise RegistrationError(
            "A finalizer or signal handler has interrupted a registrar, and cannot register "
            "memory: leave that to ordinary code."
        )
    acquired: list[bool] = []
    postponed = _thread.postponed = []
    try:
        # Not `with lock`: on Python 3.14, a KeyboardInterrupt just after its `__enter__` leaves the
        # lock held. No signal handler can run between this `acquire` and the append of its result.
        acquired += map(type(lock).acquire, (lock,))
        return work(*arguments)
    finally:
        try:
            if acquired:
                lock.release()
        finally:
            _thread.postponed = None
        for call in postponed:
            try:
                call()
            except Exception:  # the postponed call's caller has returned, so nobody can catch this
                logging.getLogger("memtype").warning("A deregistration failed.", exc_info=True)


def postpone(work: Callable[..., object], *arguments: Any) -> bool:
    """If this thread is inside `locked`, calls `work` once that ends. Otherwise returns False."""
    if _thread.postponed is None:
        return False
    _thread.postponed.append(partial(work, *arguments))
    return True


def locked_or_postponed(lock: Any, work: Callable[[T], object], handle: T) -> None:
    """Like `locked`, but a nested call postpones `work` until the outer `locked` ends."""
    if not postpone(locked, lock, work, handle):
        locked(lock, work, handle)
