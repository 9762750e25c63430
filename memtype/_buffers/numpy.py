"""numpy's arrays."""

import operator
import sys
from typing import Any

from memtype._buffers.description import (
    GONE,
    HOLDS_OBJECTS,
    Bounds,
    Description,
    FindWork,
    Handler,
    loaded_class,
    located_bounds,
)
from memtype._buffers.protocols import describe, followed, from_buffer, named_work

_owns_data = operator.attrgetter("flags.owndata")


def handler(kind: type) -> Handler | None:
    if issubclass(kind, loaded_class("numpy", "ndarray")):
        # resize(refcheck=False) and __setstate__ move an array's memory, even while it is exported.
        plain = Handler("numpy", _describe, _base, _bounds, "always", _owns_data)
        if issubclass(kind, loaded_class("numpy.ma", "MaskedArray")):
            return plain._replace(route="numpy span", describe=_describe_masked)
        if hasattr(kind, "__cuda_array_interface__"):  # as Numba's managed and mapped arrays have
            return plain._replace(route="numpy span", describe=_describe_followed, work=_gpu_work)
        return plain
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


def _describe_followed(array: Any) -> Description:
    """For an array that can gain a mask or a stream at any time."""
    return followed(_describe(array), array)


def _gpu_work(array: Any) -> FindWork | None:
    # The attribute is missing from a slice or a copy of one of Numba's arrays.
    interface = getattr(array, "__cuda_array_interface__", None)
    return named_work(interface) if interface else None


def _describe_masked(array: Any) -> Description:
    found, masks = _describe_followed(array), sys.modules["numpy.ma"]
    mask = masks.getmask(array)
    if found.caveat or not (masks.flatten_mask(mask) if mask.dtype.names else mask).any():
        return found
    caveat = (
        "it has masked elements, and the mask lies elsewhere. Pass array.filled(), or array.data"
    )
    return found._replace(caveat=caveat)
