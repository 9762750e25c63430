"""Buffers that belong to no heap, and freeing by address."""

from collections.abc import Callable
from typing import Any

from memtype import Cache, MemInfo, MemType, _vendors
from memtype._arguments import checked_range
from memtype._vendors import BackendName
from memtype.heap import _arguments, _backends
from memtype.heap._allocator.arena import arena_at, collector, sweep
from memtype.heap._backends.base import Backend, record
from memtype.heap._buffer import Buffer, release
from memtype.heap._core import Ref
from memtype.heap._errors import HeapError
from memtype.heap._lifetime.standalone import standalone
from memtype.heap._undo import Undo


def alloc(
    nbytes: int,
    type: MemType = MemType.HOST,
    *,
    backend: BackendName | None = None,
    device: int | None = None,
    context: object = None,
    cache: Cache | None = None,
) -> Buffer:
    """Allocates host, pinned, device or managed memory straight from its driver, and records it.

    `backend` defaults to "host" for HOST, and otherwise to the first of "cuda" and "hip" that has
    a device. With a PyOpenCL context or queue as `context`, the memory is SVM.

    HOST and PINNED buffers of 32 MiB or more have their pages faulted in at once, on several
    threads, and as huge pages where the kernel has them. MemoryError means that the pages do not
    fit in the available memory.

    Dropping the Buffer frees it. The driver's free, unlike a heap's, may wait for the device.
    """
    nbytes = _arguments.size("nbytes", nbytes)
    cache = _arguments.cache_or_default(cache)
    if not isinstance(type, MemType):
        raise TypeError(f"type must be a memtype.MemType, not {type!r}")
    if type is MemType.UNKNOWN:
        raise ValueError("UNKNOWN cannot be allocated. Ask for HOST, PINNED, DEVICE or MANAGED.")
    name = _default_backend(type, context) if backend is None else backend
    sweep()
    try:
        return _allocate(nbytes, type, name, device, context, cache)
    except MemoryError:
        sweep(thorough=True)
    return _allocate(nbytes, type, name, device, context, cache)


def _default_backend(type: MemType, context: object) -> str:
    if context is None:
        return "host" if type is MemType.HOST else _backends.default_gpu()
    if (vendor := _vendors.of_object(context)) is None:
        raise TypeError(f"context must be a PyOpenCL context or queue, not {context!r}")
    return vendor.name


def _allocate(
    nbytes: int, type: MemType, name: str, device: int | None, context: object, cache: Cache
) -> Buffer:
    vendor = None if name == "host" else _backends.vendor_named(name)
    if vendor and "contexts" in vendor.parts:
        contexts = vendor.contexts
        if device is not None:
            raise ValueError(f"For {name!r} pass context=, not device=")
        queue = None

        def make_in_context(undo: Undo) -> MemInfo:
            nonlocal queue
            info, queue = contexts.allocate_in(context, nbytes or 1, type, undo)
            return info

        buffer = adopt(None, make_in_context, nbytes, cache)
        if queue is not None:
            buffer.bind(queue)
        return buffer
    if context is not None:
        raise ValueError(f"For {name!r} pass device=, not context=")
    if (name == "host") != (type is MemType.HOST):
        raise ValueError(f"The {name!r} back end has no {type.name} memory. Leave backend= out.")
    source = _backends.find(name, device)
    return adopt(source, lambda undo: source.allocate(nbytes or 1, type, undo), nbytes, cache)


def adopt(
    source: Backend | None,
    make: Callable[[Undo], MemInfo],
    nbytes: int,
    cache: Cache,
    imported: bool = False,
) -> Buffer:
    """A Buffer over the one mapping that `make` sets up."""
    undo = Undo(source.active) if source else Undo()
    ref = standalone.start(undo)
    try:
        with undo.context():
            info = make(undo)
        info = record(cache, info, undo, imported=imported)
        return _hand_out(ref, info, source.device if source else None, info.base, nbytes)
    except BaseException:
        del ref
        standalone.poll()
        raise


def window(refs: list[Ref], info: MemInfo, device: int | None, address: int, nbytes: int) -> Buffer:
    """A Buffer over part of the memory that `refs` keep mapped, for kernels on `device`."""
    return _hand_out(standalone.start(Undo(keep=tuple(refs))), info, device, address, nbytes)


def _hand_out(ref: Ref, info: MemInfo, device: int | None, address: int, nbytes: int) -> Buffer:
    """Fills in a standalone block, and makes its Buffer."""
    block = ref.block
    block.info, block.device = info, device
    block.address, block.nbytes, block.size = address, nbytes, nbytes or 1
    buffer = Buffer(block)
    standalone.live[address] = block
    collector.watch(max(nbytes, info.size))
    return buffer


def free(buffer: Any) -> None:
    """Frees a Buffer of any origin, given either the Buffer or its start address."""
    if isinstance(buffer, Buffer):
        return buffer.free()
    if hasattr(buffer, "__len__"):
        raise TypeError(f"free takes a Buffer or its address, not {type(buffer).__name__}")
    address, _ = checked_range(buffer, 0)
    live = (arena_at(address) or standalone).live
    if block := live.get(address):
        return release(block)
    for block in list(live.values()):
        if block.usable and block.address < address < block.address + block.size:
            raise HeapError(
                f"{address:#x} is {address - block.address} bytes inside the buffer at "
                f"{block.address:#x}. Pass the address of its start."
            )
    raise HeapError(
        f"No buffer starts at {address:#x}: it was already freed (dropping a Buffer frees it), "
        "or it does not come from memtype.heap."
    )
