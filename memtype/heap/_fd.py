"""Helpers for memfds and fds.

Some names that `os` and `fcntl` normally have are defined here, because Pythons built against an
old libc, such as conda-forge's, lack them.
"""

import ctypes
import os
from collections.abc import Callable, Iterator

from memtype.heap._undo import call_into

F_OFD_GETLK, F_OFD_SETLK = 36, 37
F_ADD_SEALS, F_GET_SEALS = 1033, 1034
F_SEAL_SEAL, F_SEAL_SHRINK, F_SEAL_GROW = 1, 2, 4

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_libc = ctypes.CDLL(None, use_errno=True)


def closing(fds: list[int]) -> Iterator[None]:
    """An iterator that closes `fds` when `list()` consumes it.

    That is one call into C, so no interrupt can come between two of the closes.
    """
    return map(os.close, filter((0).__le__, fds))


def memfd(name: str, fds: list[int] | None = None) -> int:
    """A new, empty memfd that can be sealed. It is appended to `fds`, for the caller to close."""
    flags = _MFD_CLOEXEC | _MFD_ALLOW_SEALING
    fd: int = call_into([] if fds is None else fds, _libc.memfd_create, name.encode(), flags)
    if fd < 0:
        code = ctypes.get_errno()
        raise OSError(
            code,
            f"memfd_create failed: {os.strerror(code)}. Each host chunk takes an fd: raise "
            "ulimit -n, or chunk_size.",
        )
    return fd


class Fd:
    """An fd that closes when its last reference goes, so never while another thread is using it."""

    number = -1

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.number >= 0:
            close(self.number)
