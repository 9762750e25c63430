"""Just enough io_uring for the demo to read a buffer back through its registration."""

import contextlib
import ctypes
import mmap
import os
import struct
from collections.abc import Callable, Iterator

_SETUP, _ENTER = 425, 426
_WRITE_FIXED, _WAIT, _REQUESTS_OFFSET = 5, 1, 0x10000000
_TAIL_OFFSET_AT = 44  # io_uring_params.sq_off.tail


@contextlib.contextmanager
def ring() -> Iterator[tuple[int, Callable[[int, int, int], bytes]]]:
    """Yields a new ring's fd, and a function `send(buffer_index, address, nbytes)`.

    `send` writes from a registered buffer into a pipe, and returns the bytes that come out.
    """
    libc, params = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(120)
    with contextlib.ExitStack() as stack:
        if (fd := libc.syscall(_SETUP, 1, params)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        source, sink = os.pipe2(os.O_NONBLOCK)
        for each in (fd, source, sink):
            stack.callback(os.close, each)
        queues = stack.enter_context(mmap.mmap(fd, mmap.PAGESIZE))
        request = stack.enter_context(mmap.mmap(fd, 64, offset=_REQUESTS_OFFSET))
        (tail_at,) = struct.unpack_from("I", params, _TAIL_OFFSET_AT)
        sent = 0

        def send(index: int, address: int, nbytes: int) -> bytes:
            nonlocal sent
            sent += 1
            request[:] = struct.pack("B3xi8xQI12xH22x", _WRITE_FIXED, sink, address, nbytes, index)
            struct.pack_into("I", queues, tail_at, sent)
            # Completions are never taken off the queue. It has room for two, which is enough for
            # the demo.
            libc.syscall(_ENTER, fd, 1, sent, _WAIT, None, None)
            return os.read(source, nbytes)

        yield fd, send
