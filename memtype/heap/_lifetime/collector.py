"""A thread that gives memory back when the program makes no further call into the heap.

A finalizer can only queue a block, and nothing announces that a stream or a receiver has finished
with a block. So the thread polls. It starts once enough memory is waiting to be given back, and
ends when no memory is waiting.
"""

import atexit
import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable

from memtype._locks import RLock

ENOUGH = 64 << 20
_PAUSE = 0.2
_LONGEST_WAIT = 5.0


class Collector:
    """Calls `collect`, which gives memory back and returns whether any is still waiting."""

    def __init__(self, collect: Callable[[], bool]) -> None:
        self._collect = collect
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._stop)

    def _reset(self) -> None:
        self._lock = RLock()
        self._exiting = threading.Event()
        self._thread: threading.Thread | None = None
        self._bytes = 0  # the bytes passed to watch() since the thread's last round
        self._collecting = False

    def watch(self, nbytes: int = ENOUGH) -> None:
        """Notes that `nbytes` more bytes may need to be given back later.

        The thread starts once the total reaches ENOUGH, so a call with no argument starts it.
        """
        with self._lock:
            self._bytes += nbytes
            if self._bytes >= ENOUGH and not self._thread:
                thread = threading.Thread(target=self._run, name="memtype-heap", daemon=True)
                # If no thread can be started, the next call into the heap collects instead.
                with contextlib.suppress(RuntimeError):
                    thread.start()
                    self._thread = thread

    def wait(self) -> None:
        """Lets the thread finish a round that it has begun.

        The wait has a limit, because the thread may be in a registrar that needs the caller's lock.
        """
        end = time.monotonic() + _LONGEST_WAIT
        while self._collecting and time.monotonic() < end and not self._is_caller():
            time.sleep(0.001)

    def _is_caller(self) -> bool:
        return self._thread is threading.current_thread()

    def _run(self) -> None:
        with self._lock:
            # If watch() was interrupted before it recorded this thread, a later watch() will start
            # another. Exit, so that there are never two.
            if not self._is_caller():
                return
        pause = _PAUSE
        while not self._exiting.wait(pause):
            self._bytes, self._collecting, began = 0, True, time.thread_time()
            try:
                more = self._collect()
            except BaseException:
                logging.getLogger("memtype").warning("giving memory back failed", exc_info=True)
                more = False
            self._collecting = False
            # With very many blocks to poll, leave most of the interpreter's time to the program.
            pause = max(_PAUSE, 4 * (time.thread_time() - began))
            with self._lock:
                if not (more or self._bytes):
                    self._thread = None
                    return

    def _stop(self) -> None:
        """Stops the thread, so that it is not in a driver when the driver's exit handler runs."""
        self._exiting.set()
        if thread := self._thread:
            thread.join()
