"""Holds the buffers that peers may still write to, after their regions have ended.

Over TCP and shared memory UCX checks no key, so a late write lands wherever its address points.
"""

import contextlib
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from registry.registrars._locking import locked
from registry.registrars._nixl.messages import Heard

HOLD_SECONDS = 10.0


@dataclass(slots=True)
class _Hold:
    key: int
    peers: set[bytes] = field(default_factory=set)  # b"" represents peers that sent no `heard`
    version: int = 0  # the first update version that no longer has the key
    deadline: float = 0.0


class WriteHolds:
    """Keeps a registration's buffers alive after it ends, if peers were sent its key for writing.

    The buffers are let go when all those peers have dropped the key, or after HOLD_SECONDS. The
    caller must hold `lock` for every method. Each `handle` comes from the registrar.
    """

    def __init__(self, lock: object) -> None:
        self._lock = lock
        self.buffers: dict[object, dict[object, object]] = {}
        """For each handle, the buffers to keep alive, keyed by range. When a lease on the handle is
        released, the registry adds the lease's buffer here.
        """
        self._open: dict[object, _Hold] = {}
        self._ended: dict[object, _Hold] = {}  # in the order of their deadlines
        self._timer: threading.Thread | None = None

    def offer(self, handle: object, key: int, peer: bytes) -> None:
        self._open.setdefault(handle, _Hold(key)).peers.add(peer)
        self.buffers.setdefault(handle, {})

    def end(self, handles: Iterable[object], version: int) -> None:
        for handle in filter(self._open.__contains__, handles if self._open else ()):
            hold = self._open[handle]
            hold.version, hold.deadline = version, time.monotonic() + HOLD_SECONDS
            self._ended[handle] = hold
            del self._open[handle]
        if self._ended and not (self._timer and self._timer.is_alive()):
            self._timer = threading.Thread(target=self._watch, name="memtype-nixl", daemon=True)
            with contextlib.suppress(RuntimeError):  # Python is exiting
                self._timer.start()

    def hear(self, heard: Heard) -> None:
        """Records which keys a peer holds, and frees the buffers that no peer can still write to.

        A peer that lacks a key may still be about to receive that key, unless the peer knows that
        the key has ended.
        """
        for handle, hold in list(self._ended.items()):
            if heard.version >= hold.version and hold.key not in heard.keys:
                hold.peers.discard(heard.peer)
                if not hold.peers:
                    self._let_go(handle)

    def _let_go(self, handle: object) -> None:
        self.buffers.pop(handle, None)
        del self._ended[handle]

    def _watch(self) -> None:
        while seconds := locked(self._lock, self._expire):
            time.sleep(seconds)

    def _expire(self) -> float:
        """Returns the seconds until the next deadline, or 0 if there is none."""
        for handle, hold in list(self._ended.items()):
            if (seconds := hold.deadline - time.monotonic()) > 0:
                return max(seconds, 0.1)
            self._let_go(handle)
        self._timer = None
        return 0.0
