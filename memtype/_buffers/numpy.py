"""numpy's arrays."""

import operator
import sys
from typing import Any

from memtype._buffers.description import (
    GONE,
    HOLDS_OBJECTS,
    Bounds,
    Description,
    Handler,
    loaded_class,
    located_bounds,
)
from memtype._buffers.protocols import describe, followed, from_buffer, on_named_stream

_owns_data = operator.attrgetter("flags.owndata")


def handler(kind: type) -> Handler | None:
    if issubclass(kind, loaded_class("numpy.ma", "MaskedArray")):
        return Handler("numpy span", _describe_masked, _base, _bounds, "always", _owns_data)
    if issubclass(kind, loaded_class("numpy", "ndarray")):
        if hasattr(kind, "__cuda_array_interface__"):
            return Handler("numpy span", _describe_shared, _base, _bounds, "always", _owns_data)
        # resize(refcheck=False) and __setstate__ move an array's memory, even while it is exported.
        return Handler("numpy", _describe, _base, _bounds, "always", _owns_data)
    if kind.__name__ == "DummyArray" and kind.__module__.startswith("numpy."):
        # as_strided puts a DummyArray between a view and its base.
        return Handler(None, describe, operator.attrgetter("base"))
    return None


def _base(array: Any) -> object:
    """The object that the array is a view of, or None.

    A write-back copy has a `base` too, but it owns its data, so it is not a view. Nor is an array
    that starts outside a `bytes` base, which an extension has only asked it to keep alive.
    """
    base = array.base
    if type(base) is bytes:
        start, end = located_bounds(base) or GONE
        return base if start <= from_buffer(array).address < end else None
    return None if base is None or array.flags.owndata else base


def _bounds(array: Any) -> Bounds | None:
    return located_bounds(array) if array.flags.owndata else None


def _describe(array: Any) -> Description:
    caveat = HOLDS_OBJECTS if array.dtype.hasobject else None
    return from_buffer(array)._replace(dtype=array.dtype, caveat=caveat)


def _describe_shared(array: Any) -> Description:
    """An array that a GPU uses too, such as Numba's managed and mapped arrays.

    Their slices have no CUDA array interface, so the stream comes from the array that was sliced.
    """
    found, whole = followed(_describe(array), array), array
    while isinstance(whole, type(array)):
        if (interface := getattr(whole, "__cuda_array_interface__", None)) is not None:
            return on_named_stream(found, interface)
        whole = _base(whole)
    return found


def _describe_masked(array: Any) -> Description:
    # The array is followed, because its elements can be masked at any time.
    found, masks = followed(_describe(array), array), sys.modules["numpy.ma"]
    mask = masks.getmask(array)
    if found.caveat or not (masks.flatten_mask(mask) if mask.dtype.names else mask).any():
        return found
    caveat = (
        "it has masked elements, and the mask lies elsewhere. Pass array.filled(), or array.data"
    )
    return found._replace(caveat=caveat)
