"""JAX's arrays, read through `unsafe_buffer_pointer`.

A program can *donate* an array to a JAX computation, which frees the array's memory. On the CPU a
lease holds a DLPack export, which makes JAX copy that memory instead. On a GPU an export would make
donation fail, so the lease holds none, and donation ends the lease.
"""

import contextlib
import functools
import operator
import re
from typing import Any

from memtype._buffers import devices
from memtype._buffers.description import (
    GONE,
    ON_HOST,
    Bounds,
    Description,
    Flag,
    Handler,
    loaded_class,
    located_bounds,
)

_PACKED_AND_PERMUTED = (
    "its elements share bytes, and lie in another order than C's. Put it in the default layout"
)


def handler(kind: type) -> Handler | None:
    if issubclass(kind, loaded_class("jax.core", "Tracer")):
        return Handler(None, _refuse_tracer)
    if not hasattr(kind, "unsafe_buffer_pointer"):
        return None
    if not hasattr(kind, "on_device_size_in_bytes"):
        return Handler(None, _refuse_reference)
    if kind.__name__ == "PRNGKeyArray":
        bits = operator.attrgetter("_base_array")
        return Handler("python", lambda keys: _describe(bits(keys)), bits)
    return Handler("jax", _describe, bounds=_bounds, moves="unless exported")


def _refuse_tracer(_: object) -> Description:
    raise TypeError(
        "a JAX array that is being traced has no memory: pass a result of the jitted function"
    )


def _refuse_reference(_: object) -> Description:
    raise TypeError("each write may move a JAX Ref's memory: pass its value, ref[...]")


def _bounds(array: Any) -> Bounds | None:
    return GONE if array.is_deleted() else located_bounds(array)


def _describe(array: Any) -> Description:
    if array.is_deleted():
        raise ValueError(
            "the JAX array has no memory: it was donated or deleted. Pass the result of the call "
            "that it was donated to."
        )
    if len(array.sharding.device_set) > 1 or not array.is_fully_addressable:
        raise ValueError(
            "a JAX array that is sharded or replicated is not one buffer: pass shard.data for each "
            "of array.addressable_shards"
        )
    if not array.size:
        place = devices.declared_place(array, ON_HOST)
        return Description(0, 0, array.shape, None, True, array, dtype=array.dtype, place=place)
    found = Description(array.unsafe_buffer_pointer(), *_layout(array), True, array, Flag.CAN_MOVE)
    is_packed = found.shape != array.shape
    # The shape of packed elements goes in their dtype, so that a manifest still compares it.
    dtype = f"{array.dtype}{list(array.shape)}" if is_packed else array.dtype
    if is_packed and array.ndim > 1 and list(_major_to_minor(array)) != list(range(array.ndim)):
        found = found._replace(caveat=_PACKED_AND_PERMUTED)
    exports: list[object] = []
    done = functools.partial(_is_computed, array, exports)
    work = None if done() else lambda *_: done
    return found._replace(owner=(exports, array), dtype=dtype, work=work)


def _is_computed(array: Any, exports: list[object]) -> bool:
    """Whether JAX has computed the array.

    If so, this also adds a DLPack export to `exports`. Exporting earlier would have blocked.
    """
    if not array.is_ready():
        return False
    # A failed computation also counts as ready, and this raises its error.
    array.block_until_ready()
    if not exports and array.platform() == "cpu":
        with contextlib.suppress(RuntimeError, BufferError):  # DLPack lacks a few dtypes
            exports.append(array.__dlpack__())
    return True


def _layout(array: Any) -> tuple[int, tuple[int, ...], tuple[int, ...] | None]:
    """The item size, shape and strides."""
    nbytes, itemsize, shape = array.on_device_size_in_bytes(), array.dtype.itemsize, array.shape
    # If several elements share a byte, they have no addresses of their own, so describe plain
    # bytes. On the CPU, JAX packs them too, but reports a byte for each.
    if bits := re.match(r"(?:u?int|float)([124])(?!\d)", array.dtype.name):
        nbytes = -(-array.size * int(bits[1]) // 8) if nbytes == array.size else nbytes
    if nbytes != array.size * itemsize:
        return 1, (nbytes,), None
    if len(shape) < 2:
        return itemsize, shape, None
    strides, step = [0] * len(shape), itemsize
    for axis in reversed(_major_to_minor(array)):
        strides[axis], step = step, step * shape[axis]
    return itemsize, shape, tuple(strides)


def _major_to_minor(array: Any) -> Any:
    if hasattr(type(array), "format"):
        layout = array.format.layout
    else:  # its name in older versions
        layout = array.layout.device_local_layout
    return range(array.ndim) if layout is None else layout.major_to_minor
