"""Sending memory to another process."""

import socket

from memtype import Cache, MemInfo
from memtype._buffers.waiting import wait_for
from memtype.heap import _arguments
from memtype.heap._allocator.arena import Arena, arena_at, collector, sweep
from memtype.heap._buffer import Buffer, block_of, ref_to
from memtype.heap._core import Ref
from memtype.heap._errors import PeerTimeoutError, ShareError
from memtype.heap._fd import closing
from memtype.heap._lifetime.holds import Holders
from memtype.heap._lifetime.standalone import standalone
from memtype.heap._sharing import frames
from memtype.heap._sharing.export import IMPORTED, OTHER_USER, offer_foreign, offer_heap
from memtype.heap._undo import Undo
from memtype.support import caveat, view


def send(
    sock: socket.socket,
    buffer: object,
    *,
    wait: object = True,
    timeout: float | None = None,
    cache: Cache | None = None,
) -> None:
    """Lets the process at the other end of a Unix socket `receive` this memory, with no copy.

    `buffer` is a heap's Buffer, a writable view of one in C order, VMM memory with the POSIX fd
    handle type, or a plain device allocation. A plain allocation cannot be sent to this same
    process. The memory is not reused until the receiver has let go or died, or the socket has
    closed with the message unread. A process of another user, root excepted, can be sent only a
    buffer made with `exclusive=True`.

    GPU memory is sent once the work queued on the buffer is done. `wait` can name an event
    or a stream to wait for instead, or be False. `timeout`, which defaults to the socket's, covers
    that wait too. Neither side needs ptrace rights.

    The sender keeps one fd for every 256 buffers that receivers still hold. Until `trim()`, it also
    keeps one fd for each of the last 64 GPU chunks that it sent.
    """
    deadline = frames.begin(sock, timeout)
    cache = _arguments.cache_or_default(cache)
    sweep()
    fds: list[int] = []
    closed = closing(fds)
    ref, address, nbytes, info = _hold(buffer, cache)
    try:
        _wait_for_gpu(buffer, info, wait, deadline)
        Holders.of(ref.block).lend().ticket(fds)
        if arena := arena_at(address):
            offer = offer_heap(arena, address, nbytes, fds, again=True)
        else:
            offer = offer_foreign(info, address, nbytes, fds)
        if offer.only_user is not None and frames.peer_user(sock) not in (None, 0, offer.only_user):
            raise ShareError(OTHER_USER)
        offer.write(sock, fds, deadline)
    finally:
        list(closed)
        block = ref.block
        del ref
        standalone.poll()
        # A waiting block keeps the sent array alive, even after the program drops it. Start the
        # collector, which lets go of the array once the receiver has finished.
        if block in standalone.waiting:
            collector.watch()


def _hold(buffer: object, cache: Cache) -> tuple[Ref, int, int, MemInfo]:
    """Returns a Ref that keeps the memory alive, and the buffer's address, size and MemInfo."""
    if isinstance(buffer, Buffer):
        block = block_of(buffer)
        if block.info.imported:
            raise ShareError(IMPORTED)
        if isinstance(block.reclaimer, Arena):
            return ref_to(buffer), block.address, block.nbytes, block.info
    seen = view(buffer)
    if why := caveat(buffer):
        raise ShareError(f"This array cannot be sent, because {why}.")
    if seen.readonly:
        raise ShareError("A read-only array cannot be sent: the peer could write to it. Copy it.")
    if not seen.nbytes:
        raise ShareError("An empty array has no memory to send")
    info = cache.detect(buffer)
    return standalone.start(Undo(keep=seen.owner)), seen.address, seen.nbytes, info


def _wait_for_gpu(buffer: object, info: MemInfo, wait: object, deadline: frames.Deadline) -> None:
    try:
        wait_for(buffer, info, wait, deadline.left())
    except TimeoutError:
        raise PeerTimeoutError(
            "Timed out waiting for the GPU's work on the buffer, and nothing was sent. Pass a "
            "longer timeout."
        ) from None
