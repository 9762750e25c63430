"""Reads CuPy's arrays from their attributes, which is faster than their array interface."""

import operator
from typing import Any

from memtype._buffers import devices, protocols
from memtype._buffers.description import (
    GONE,
    HOLDS_OBJECTS,
    NOWHERE,
    Bounds,
    Description,
    Flag,
    Handler,
    lies_in,
    loaded_class,
)

# CuPy's classes for memory that it borrows. Their `size` cannot be used as a bound: it is 0, or it
# leaves out the gaps between strided elements.
_BORROWED = ("UnownedMemory", "DLPackMemory")


def handler(kind: type) -> Handler | None:
    if issubclass(kind, loaded_class("cupy", "ndarray")):
        return Handler("cupy", _describe, operator.attrgetter("data.mem"))
    if issubclass(kind, loaded_class("cupy.cuda", "BaseMemory")):
        # PooledMemory.free() returns the block to the pool even while arrays still use it.
        return Handler(None, protocols.describe, _lender, _bounds, moves="always")
    return None


def _lender(memory: Any) -> object:
    """The tensor whose memory `cupy.asarray` has borrowed.

    An owner that is not a tensor is ignored, because it may not keep the memory alive.
    """
    owner = getattr(memory, "_owner", None)
    return owner if isinstance(owner, loaded_class("torch", "Tensor")) else None


def _bounds(memory: Any) -> Bounds | None:
    if type(memory).__name__ in _BORROWED:
        return None
    return (memory.ptr, memory.ptr + memory.size) if memory.ptr else GONE


def _describe(array: Any) -> Description:
    pointer = array.data
    layout = pointer.ptr, array.itemsize, array.shape, array.strides
    place = NOWHERE if array.size else devices.declared_place(array, NOWHERE)
    caveat = HOLDS_OBJECTS if array.dtype.hasobject else None
    flags = Flag.CAN_MOVE | Flag.ON_CUPY_STREAM
    found = Description(
        *layout, False, array, flags, pointer.device_id, array.dtype, caveat, place=place
    )
    bounds = _bounds(pointer.mem)
    if bounds is None or lies_in(found, bounds):
        return found
    if bounds == GONE:
        raise ValueError("the array has no memory: array.data.mem was freed. Allocate a new one.")
    raise ValueError(
        f"the array reaches outside the {pointer.mem.size} bytes of its memory: correct its shape "
        "and strides"
    )
