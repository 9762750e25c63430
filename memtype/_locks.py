"""A re-entrant lock that a KeyboardInterrupt cannot leave locked.

In `with lock:`, Python 3.14 can run a signal handler after a C `__enter__` has returned but before
the block has begun. If the handler raises, nothing releases the lock. Earlier versions run no
handler at that point, so they use the standard RLock.
"""

import _thread
import sys

if sys.version_info < (3, 14):
    RLock = _thread.RLock
else:

    class RLock(_thread.RLock):  # type: ignore[misc]
        def __enter__(self) -> bool:  # type: ignore[override]
            # Python runs signal handlers after calling a C function, but not after unpacking an
            # iterator or returning from a Python function. Calling `acquire` through `map` thus
            # lets no handler run between taking the lock and entering the block. Do not override
            # `__exit__` in Python: a handler could then run before the lock is released.
            (acquired,) = map(_thread.RLock.acquire, (self,))
            return acquired
