"""How an exporter learns that its importers have let go, or died.

Sending a block is called a loan. Each loan is assigned one byte of a memfd, the LoanFile. Every
send opens that file anew, takes a shared lock on the byte, and passes the fd along. The lock
belongs to the open file description, so the kernel drops the lock when the last reference to that
description goes. That happens when the importer drops its Ticket, when the importer dies, or when a
socket closes with the message unread. Neither side keeps an fd for each buffer.

Each lock call makes the kernel walk all the locks on that file, so we limit the number of loans in
one file.
"""

import fcntl
import itertools
import os
import struct
import weakref

from memtype.heap._fd import F_OFD_GETLK, F_OFD_SETLK, Fd, memfd
from memtype.heap._undo import call_into

_FLOCK = struct.Struct("hhqqi4x")
_LOANS_PER_FILE = 256

_files: "weakref.WeakValueDictionary[int, LoanFile]" = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_files.clear)


class LoanFile:
    """A memfd with one byte for each loan. It stays open while a heap or a loan refers to it."""

    def __init__(self) -> None:
        self.fd = Fd(memfd("memtype-loans"))
        self.bytes = itertools.count()  # a byte is never reused: an importer may outlast its Loan
        self.loans: weakref.WeakSet[Loan] = weakref.WeakSet()

    @staticmethod
    def with_room() -> "LoanFile":
        for reference in reversed(_files.valuerefs()):
            if (file := reference()) and len(file.loans) < _LOANS_PER_FILE:
                return file
        file = LoanFile()
        _files[id(file)] = file
        return file


class Loan:
    """Tracks whether any importer still holds a block. All sends of the block share one Loan."""

    def __init__(self) -> None:
        self._file = LoanFile.with_room()
        self._byte = next(self._file.bytes)
        self._file.loans.add(self)
        self._probe = self._lock(fcntl.F_WRLCK)

    def ticket(self, fds: list[int]) -> None:
        """Adds a new fd to `fds`. The loan lasts while any process has that fd open or mapped."""
        fd = call_into(fds, os.open, f"/proc/self/fd/{self._file.fd.number}", os.O_RDONLY)
        fcntl.fcntl(fd, F_OFD_SETLK, self._lock(fcntl.F_RDLCK))

    def outstanding(self) -> bool:
        answer = fcntl.fcntl(self._file.fd.number, F_OFD_GETLK, self._probe)
        kind, *_ = _FLOCK.unpack(answer)
        return bool(kind != fcntl.F_UNLCK)

    def _lock(self, kind: int) -> bytes:
        return _FLOCK.pack(kind, os.SEEK_SET, self._byte, 1, 0)
