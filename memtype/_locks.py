"""A re-entrant lock that a KeyboardInterrupt cannot leave locked.

In `with lock:`, Python 3.14 can run a signal handler after a C `__enter__` has returned but before
the block has begun. If the handler raises, nothing releases the lock. Earlier versions cannot.
"""

import _thread
import sys

if sys.version_info < (3, 14):
    RLock = _thread.RLock
else:

    class RLock(_thread.RLock):  # type: ignore[misc]
        def __enter__(self) -> bool:  # type: ignore[override]
            # Python runs signal handlers after calling a C function, but not after unpacking an
            # iterator or returning from a Python function. So `acquire` is called through `map`.
            # `__exit__` must stay in C.
            (acquired,) = map(_thread.RLock.acquire, (self,))
            return acquired
