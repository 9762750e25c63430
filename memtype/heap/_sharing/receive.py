"""Mapping memory that another process, or another API, exported."""

import errno
import functools
import operator
import os
import socket
import stat
from typing import Any

from memtype import Cache, DriverError, Origin, UnavailableError
from memtype._vendors import HeapName
from memtype.heap import _arguments, _backends
from memtype.heap._allocator.arena import collector, sweep
from memtype.heap._allocator.ranges import Range, round_up
from memtype.heap._backends import Backend, Gpu
from memtype.heap._backends.base import BASE_ALIGN, record
from memtype.heap._backends.gpu import device_uuid
from memtype.heap._buffer import Buffer, block_of
from memtype.heap._core import Block, Ref, Ticket
from memtype.heap._errors import ShareError
from memtype.heap._fd import closing
from memtype.heap._lifetime.standalone import standalone
from memtype.heap._plain import adopt, window
from memtype.heap._sharing import frames
from memtype.heap._sharing.export import OTHER_USER
from memtype.heap._sharing.message import LEGACY, Offer
from memtype.heap._sharing.mirror import Mirror, mirrors
from memtype.heap._undo import Undo

# A Mirror reserves addresses in multiples of this size, so that it can serve many buffers.
_ROOMY = 1 << 30
_NO_MAPPINGS = (
    "The kernel refused this process another mapping, and each received buffer takes one. Free "
    "some, send fewer and larger buffers, or raise vm.max_map_count or ulimit -v."
)

_opened: dict[tuple[Cache, int], Block] = {}  # received plain allocations, by cache and address
os.register_at_fork(after_in_child=_opened.clear)


def receive(
    sock: socket.socket,
    *,
    device: int | None = None,
    timeout: float | None = None,
    cache: Cache | None = None,
) -> Buffer:
    """Maps the memory that the other end of a Unix socket passed to `send`.

    GPU memory is made accessible to the GPU that it lies on or, if given, to `device`, which needs
    peer access to that GPU. DLPack and `bind` then name the GPU that was given access. `detect`
    names the GPU that the memory lies on. `timeout` defaults to the socket's. Free the Buffer, or
    drop it, to let the sender reuse the memory.

    If you bind a queue to the Buffer, the sender is not told that it may reuse the memory until the
    queue has finished. GPUs are matched by UUID, so their numbers may differ between the processes.

    The receiver keeps no fd. It reserves addresses for the sender's memory 1 GiB at a time. Buffers
    within one such range share their chunks' mappings, so holding one buffer makes later receives
    cheap. On a GPU the latest range stays reserved, with nothing mapped, for up to a second after
    its last buffer is freed.

    A bad message raises ShareError and leaks nothing: close the socket then. A timeout is also a
    TimeoutError, and a closed socket an EOFError. A message that has begun must end in 5 seconds.
    """
    deadline = frames.begin(sock, timeout)
    cache = _arguments.cache_or_default(cache)
    sweep()
    fds: list[int] = []
    closed = closing(fds)
    refs: list[Ref] = []
    try:
        offer = Offer.read(sock, fds, deadline)
        _check_user(offer, fds[0])
        try:
            backend = backend_for(offer, device)
            if offer.route == LEGACY:
                assert isinstance(backend, Gpu)  # Offer.read has checked
                base = _open_legacy(backend, cache, offer, fds[1:], refs)
            else:
                base = _map_chunks(backend, cache, offer, fds[1:], refs)
            info = refs[-1].block.info
            buffer = window(refs, info, backend.device, base + offer.offset, offer.nbytes)
            block_of(buffer).ticket = Ticket(fds[0])
        except (DriverError, OSError) as error:
            if getattr(error, "errno", None) == errno.ENOMEM:
                raise ShareError(_NO_MAPPINGS) from error
            also = " A plain allocation cannot be received by the process that sent it."
            raise ShareError(
                f"The peer's memory cannot be mapped: {error}. The fds and sizes must be those "
                f"that send gave.{also if offer.route == LEGACY else ''}"
            ) from error
        # After the buffer is freed, the sender must still wait for any streams bound to it. Start
        # the collector, which polls those streams.
        if backend.device is not None:
            collector.watch()
        return buffer
    finally:
        buffer = None  # type: ignore[assignment]  # a traceback must not keep the mapping
        list(closed)
        refs.clear()
        standalone.poll()


def _check_user(offer: Offer, ticket: int) -> None:
    """Checks again that this user may receive the memory.

    The sender has checked too, but cannot see who was handed the other end of a socketpair. In
    another user namespace, the uid in the offer may differ from ours for the same user. So we also
    accept a ticket whose file we own, since the sender created that file.
    """
    user = os.geteuid()
    if user and offer.only_user not in (None, user) and os.fstat(ticket).st_uid != user:
        raise ShareError(OTHER_USER)


def import_external(
    fd: Any,
    nbytes: int,
    *,
    backend: HeapName | None = None,
    device: int | None = None,
    cache: Cache | None = None,
) -> Buffer:
    """Maps the first `nbytes` of memory that another API exported. The fd stays the caller's.

    `backend` defaults to "host" for a file, which must be a memfd sealed against shrinking, and
    otherwise to the first of "cuda" (opaque fds) and "hip" (dma-bufs too) that has a device.
    """
    fd = _arguments.integer("fd", fd.fileno() if hasattr(fd, "fileno") else fd)
    nbytes = _arguments.size("nbytes", nbytes, 1)
    cache = _arguments.cache_or_default(cache)
    try:
        mode = os.fstat(fd).st_mode
    except (OSError, OverflowError):
        raise ShareError(f"{fd} is not an open fd") from None
    if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or stat.S_ISDIR(mode):
        raise ShareError(f"The fd {fd} is a pipe, a socket or a folder, and not memory")
    if backend is not None:
        source = _backends.find(backend, device)
    elif stat.S_ISREG(mode) and device is None:
        source = _backends.Host()
    else:
        source = _backends.find(_backends.default_gpu(), device)
    sweep()
    try:
        return adopt(
            source,
            lambda undo: source.map_external(fd, nbytes, undo),
            nbytes,
            cache,
            imported=True,
        )
    except (DriverError, OSError) as error:
        raise ShareError(
            f"The fd cannot be imported as {nbytes} bytes of {source.name} memory: {error}. It "
            "must be writable, no smaller than that, and for a GPU exported from the same device."
        ) from error


def backend_for(offer: Offer, device: int | None) -> Backend:
    if offer.backend == "host":
        return _backends.Host()
    device = None if device is None else operator.index(device)
    return _gpu(offer.backend, offer.uuid, device, offer.numa_node)


@functools.lru_cache(maxsize=64)  # these driver calls would dominate the time of a receive
def _gpu(name: str, uuid: bytes, device: int | None, numa_node: int | None) -> Gpu:
    vendor = _backends.GPUS[name]
    count = vendor.memory.device_count()
    owner = next((at for at in range(count) if device_uuid(name, at) == uuid), None)
    if owner is None:
        setting = f" ({vendor.visible_devices})" if vendor.visible_devices else ""
        raise UnavailableError(
            f"The peer's memory is on the GPU {uuid.hex()}, which this process cannot see. "
            f"Make that GPU visible to both{setting}."
        )
    gpu = Gpu(name, owner if device is None else device, (), numa_node)
    if numa_node is None:
        gpu.check_reach(gpu.device, owner)
    return gpu


os.register_at_fork(after_in_child=_gpu.cache_clear)


def _map_chunks(
    backend: Backend, cache: Cache, offer: Offer, fds: list[int], refs: list[Ref]
) -> int:
    """Maps the offer's chunks, and returns the address at which the sender's offset 0 would lie."""
    exporter = offer.reservation_id, offer.extent, backend.name, backend.device, cache
    tight = max(BASE_ALIGN, backend.granularity)
    for multiple in (_ROOMY, tight):
        mirror = mirrors.get((exporter, _span_around(offer, multiple)))
        if mirror and (ref := mirror.block.ref()):
            refs.append(ref)
            del ref
            if mirror.attach(offer, fds, refs):
                break
            refs.clear()
    else:
        try:
            mirror = Mirror.open(backend, cache, _span_around(offer, _ROOMY), refs)
        except MemoryError:  # address space is scarce, as under ulimit -v
            mirror = Mirror.open(backend, cache, _span_around(offer, tight), refs)
        mirror.attach(offer, fds, refs)
        mirror.publish((exporter, mirror.span))
    # Keep the Mirror only if the memory came from a heap. Other memory gets a new reservation id at
    # each send, so no later receive could find its Mirror.
    from_a_heap = offer.pieces[0].serial
    if from_a_heap and backend.device is not None and backend.unmap_frees_memory:
        standalone.spare = refs[0]  # so that the next receive need not reserve the addresses again
    return mirror.base


def _span_around(offer: Offer, multiple: int) -> Range:
    """The offsets of the offer's chunks, rounded outwards, within the sender's reservation."""
    start, end = offer.pieces[0].offset, offer.pieces[-1].end
    return start - start % multiple, min(round_up(end, multiple), offer.extent)


def _open_legacy(backend: Gpu, cache: Cache, offer: Offer, fds: list[int], refs: list[Ref]) -> int:
    undo = Undo(backend.active)
    refs.append(standalone.start(undo))
    with backend.active():
        try:
            base = backend.ipc.open_legacy(offer.name, fds, offer.extent, undo)
        except ValueError as error:
            raise frames.malformed(str(error)) from None
        info = backend.query(base)
    if info.base + info.size < base + offer.extent:
        raise frames.malformed(f"its allocation is smaller than the {offer.extent} bytes stated")
    key, block = (cache, base), refs[-1].block
    if (earlier := _opened.get(key)) and (ref := earlier.ref()):
        refs[:] = [ref]  # the driver returned an address that we have already recorded
        return base
    info = info.replace(base=base, size=offer.extent, origin=Origin.IPC)
    block.info = record(cache, info, undo, imported=True)
    undo.append(lambda: _opened.get(key) is block and _opened.pop(key, None))
    _opened[key] = block
    return base
