"""io_uring's fixed buffers."""

import ctypes
import errno
import functools
import os
import struct
import threading
import weakref
from collections import deque
from typing import Self

from memtype import MemInfo, UnavailableError
from registry import Access
from registry.registrars._copies import watch_for_copies
from registry.registrars._refusals import has_huge_pages, refusal
from registry.registrars._shared import CPU_TYPES, libc
from registry.registrars._uring import set_buffer

SYS_SETUP, SYS_REGISTER = 425, 427
UNREGISTER_BUFFERS, REGISTER_BUFFERS2 = 1, 15
SPARSE = 1
PARAMS_SIZE = 120
MAX_SLOTS = 1 << 14

SINGLE_ISSUER = "It was set up with IORING_SETUP_SINGLE_ISSUER: use it from its own thread only."
INHERITED = "This IoUring shares its ring with the parent process: make a new one."
ADVICE = {
    errno.EBUSY: "It has fixed buffers already: unregister them, or share one IoUring.",
    errno.EEXIST: SINGLE_ISSUER,
    errno.EINVAL: "Sparse buffer tables need Linux 5.19 or later.",
    errno.EOPNOTSUPP: "Pass the descriptor that io_uring_setup returned.",
}


class IoUring:
    """Registers host memory as fixed buffers of a ring. A handle is the `buf_index` of an SQE.

    `ring` is the ring's descriptor, or an object with `fileno()`, `ring_fd` or `fd`; if `ring` is
    omitted, a small ring is made. This registrar owns the ring's buffer table, which has `slots`
    entries, until `close`.
    """

    types = CPU_TYPES
    max_size = 1 << 30
    locks_pages = True

    def __init__(self, ring: object = None, *, slots: int = MAX_SLOTS) -> None:
        if not hasattr(slots, "__index__"):
            raise TypeError(f"slots must be an integer, not {slots!r}")
        if not 1 <= slots <= MAX_SLOTS:
            raise ValueError(f"slots must be from 1 to {MAX_SLOTS}, not {slots}")
        # Duplicate the descriptor, because the caller could close the original and a new ring could
        # reuse that number.
        self._fd = _new_ring() if ring is None else os.dup(_descriptor(ring))
        if code := _control(
            self._fd, REGISTER_BUFFERS2, struct.pack("IIQQQ", slots, SPARSE, 0, 0, 0)
        ):
            os.close(self._fd)
            advice = ADVICE.get(code, "Use another ring, or another registrar.")
            raise UnavailableError(
                f"The ring refused a buffer table: {os.strerror(code)}. {advice}"
            )
        self._pid = _pid
        self.copied_bytes = 0
        self._slots = slots
        self._free = deque(range(slots))
        self._used: set[int] = set()
        self._finalizer = weakref.finalize(self, _give_up, self._fd, self._pid)
        self._finalizer.atexit = False
        self.single_thread = ring is not None and _refuses_other_threads(self._fd)

    def register(self, address: int, nbytes: int, info: MemInfo, access: Access) -> int:
        if self._pid != _pid:
            raise ValueError(INHERITED)
        if self._fd < 0:
            raise ValueError("This IoUring is closed: make a new one.")
        copied = watch_for_copies(address, nbytes)
        try:
            slot = self._free.popleft()
        except IndexError:
            raise OSError(
                errno.ENOSPC, f"All {self._slots} fixed buffers are in use: release some leases."
            ) from None
        if code := set_buffer(self._fd, slot, address, nbytes):
            self._free.append(slot)
            if code == errno.EEXIST:
                raise OSError(code, f"The ring refused this thread. {SINGLE_ISSUER}")
            charges = functools.partial(_charges, address, nbytes)
            raise refusal(code, address, nbytes, writes=True, charges=charges)
        self._used.add(slot)
        if copied:
            self.copied_bytes += copied()
        return slot

    def deregister(self, handle: int) -> None:
        if self._pid != _pid:
            raise ValueError(INHERITED)
        try:
            self._used.remove(handle)
        except KeyError:
            raise ValueError(f"Fixed buffer {handle!r} is not registered.") from None
        code = set_buffer(self._fd, handle, 0, 0) if self._fd >= 0 else 0
        self._free.append(handle)  # also after a failure: the slot's next use replaces its pages
        if code:
            raise OSError(code, f"io_uring kept fixed buffer {handle}: {os.strerror(code)}.")

    def close(self) -> None:
        """Unregisters the ring's buffer table. Close the registry first."""
        self._fd = -1
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _charges(address: int, nbytes: int) -> str:
    if has_huge_pages(address, nbytes):
        return (
            "This memory has huge pages, and io_uring counts a whole one for any part of it, so "
            "even small regions use up the limit."
        )
    return "io_uring counts overlapping regions in full, and all of this user's processes together."


def _descriptor(ring: object) -> int:
    for source in (ring, *(getattr(ring, name, None) for name in ("fileno", "ring_fd", "fd"))):
        fd = source() if callable(source) else source
        if isinstance(fd, int) and not isinstance(fd, bool):
            return fd
    raise TypeError(
        f"ring must be a descriptor, or have fileno(), ring_fd or fd; not {type(ring).__name__}"
    )


def _new_ring() -> int:
    params = ctypes.create_string_buffer(PARAMS_SIZE)
    fd: int = libc.syscall(ctypes.c_long(SYS_SETUP), ctypes.c_long(4), params)
    if fd < 0:
        raise UnavailableError(
            f"io_uring_setup failed: {os.strerror(ctypes.get_errno())}. Allow it in the seccomp "
            "profile and in the sysctl kernel.io_uring_disabled, or use another registrar."
        )
    return fd


def _refuses_other_threads(fd: int) -> bool:
    """Whether the ring has SINGLE_ISSUER set. No system call reports the flag, so this tries to
    clear an empty slot from another thread.
    """
    codes = []
    probe = threading.Thread(target=lambda: codes.append(set_buffer(fd, 0, 0, 0)))
    probe.start()
    probe.join()
    return codes == [errno.EEXIST]


def _control(fd: int, operation: int, argument: bytes | None) -> int:
    """Calls io_uring_register. Returns 0 or the errno."""
    numbers = map(ctypes.c_long, (SYS_REGISTER, fd, operation))
    failed = libc.syscall(*numbers, argument, ctypes.c_long(len(argument or b""))) < 0
    return ctypes.get_errno() if failed else 0


def _give_up(fd: int, pid: int) -> None:
    if os.getpid() == pid:
        _control(fd, UNREGISTER_BUFFERS, None)
    os.close(fd)


def _note_fork() -> None:
    global _pid
    _pid = os.getpid()


_pid = os.getpid()  # cached, because getpid would add a system call to every registration
os.register_at_fork(after_in_child=_note_fork)
