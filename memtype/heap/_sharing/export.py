"""Making the Offer that describes a range of memory, and the fds that go with it."""

import os

from memtype import Capability, MemInfo, MemType, Origin
from memtype.heap._allocator.arena import Arena
from memtype.heap._backends import GPUS, Gpu
from memtype.heap._errors import ShareError
from memtype.heap._sharing.message import CHUNKS, LEGACY, Offer, Piece

IMPORTED = "Imported memory cannot be exported again. Let the process that owns it send it."
OTHER_USER = (
    "The two processes belong to different users, and the receiver would reach whatever shares the "
    "buffer's chunks or allocation, now and later. Allocate it with Heap.alloc(exclusive=True)."
)


def offer_heap(arena: Arena, address: int, nbytes: int, fds: list[int], *, again: bool) -> Offer:
    arena.check()
    backend, base, end = arena.backend, arena.base, address + (nbytes or 1)
    exporter = backend.name, backend.uuid, arena.id, backend.numa_node
    offer = Offer(CHUNKS, *exporter, arena.reserve, address - base, nbytes)
    for chunk in arena.chunks_under(address, end):
        arena.export(chunk, fds, again=again)
        offer.pieces.append(Piece(chunk.serial, chunk.start - base, chunk.size))
        if not chunk.exclusive:
            offer.only_user = os.geteuid()
    return offer


def offer_foreign(info: MemInfo, address: int, nbytes: int, fds: list[int]) -> Offer:
    if info.imported:
        raise ShareError(IMPORTED)
    if info.type is not MemType.DEVICE or info.backend not in GPUS:
        raise _unshareable(info)
    gpu = Gpu(info.backend, info.device, (), None)
    with gpu.active():
        first = gpu.query(address)
        offset = address - first.base
        offer = Offer(CHUNKS, gpu.name, gpu.uuid, os.urandom(16), None, 0, offset, nbytes)
        offer.only_user = os.geteuid()
        if first.origin is not Origin.VMM:
            if not _can(first, Capability.LEGACY_IPC):
                raise _unshareable(first)
            offer.route, offer.extent = LEGACY, first.size
            offer.name, more = gpu.ipc.export_legacy(first.base, first.size)
            fds += more
        while offer.extent < offset + nbytes:
            chunk = gpu.query(first.base + offer.extent)
            if offer.route != CHUNKS or not _can(chunk, Capability.SHARE_FD):
                raise _unshareable(chunk)
            handle = gpu.ipc.retain(chunk.base)
            try:
                fds.append(gpu.export(handle))
            finally:
                gpu.memory.release(handle)
            offer.pieces.append(Piece(0, offer.extent, chunk.size))
            offer.extent += chunk.size
    return offer


def _can(info: MemInfo, capability: Capability) -> bool:
    return info.capabilities is not None and capability in info.capabilities


def _unshareable(info: MemInfo) -> ShareError:
    heap = info.backend if info.backend in GPUS else "host"
    if info.type is MemType.UNKNOWN:
        why = f"its type is unknown ({info.reason})"
    elif info.type in (MemType.HOST, MemType.PINNED):
        why, heap = "it is host memory with no fd that memtype could pass on", "host"
    elif info.type is MemType.MANAGED:
        why = "managed memory has no handle for other processes"
    elif info.origin is Origin.POOL:
        why = "it comes from a stream-ordered pool, which can only be shared as a whole"
    elif info.origin is Origin.VMM:
        why = "it was imported, comes from a pool, or was created without the POSIX fd handle type"
    else:
        why = "its driver offers no IPC handle for it"
    return ShareError(f"This memory cannot be shared: {why}. Allocate it from Heap({heap!r}).")
