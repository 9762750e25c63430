"""pyarrow's buffers, and those of its arrays whose values lie in one buffer."""

import math
import sys
from typing import Any

from memtype._buffers.description import (
    NOWHERE,
    ON_HOST,
    Bounds,
    Description,
    Flag,
    Handler,
    lies_in,
    loaded_class,
)

_PARTS = {
    "ChunkedArray": "each of its chunks, or combine_chunks()",
    "RecordBatch": "each of its columns, or serialize()",
    "Table": "each chunk of each of its columns",
}


def handler(kind: type) -> Handler | None:
    # ResizableBuffer.resize moves the memory, even while exports, slices or arrays use it.
    if issubclass(kind, loaded_class("pyarrow", "Buffer")):
        return Handler("arrow", _describe_buffer, bounds=_bounds, moves="always")
    if issubclass(kind, loaded_class("pyarrow", "Array")):
        return Handler("python", _describe_array, bounds=_array_bounds, moves="always")
    if kind is loaded_class("pyarrow", kind.__name__) and kind.__name__ in _PARTS:
        return Handler(None, _refuse_parts)
    return None


def _refuse_parts(whole: object) -> Description:
    name = type(whole).__name__
    raise TypeError(f"an Arrow {name} is not one buffer: pass {_PARTS[name]}")


def _bounds(buffer: Any) -> Bounds:
    while (parent := buffer.parent) is not None:
        buffer = parent
    return buffer.address, buffer.address + buffer.size


def _array_bounds(array: Any) -> Bounds | None:
    values = array.buffers()[-1]
    return None if values is None else _bounds(values)


def _checked(found: Description, buffer: Any) -> Description:
    if not lies_in(found, _bounds(buffer)):
        raise ValueError(
            "the Arrow buffer that this was cut from has been resized: cut it again from that one"
        )
    return found._replace(flags=Flag.CAN_MOVE, place=ON_HOST if buffer.is_cpu else NOWHERE)


def _describe_buffer(buffer: Any) -> Description:
    found = Description(buffer.address, 1, (buffer.size,), None, not buffer.is_mutable, buffer)
    return _checked(found, buffer)


def _describe_array(array: Any) -> Description:
    values = _flat_values(array)
    if not len(values):
        return Description(0, 0, (0,), None, True, array, dtype=values.type, place=ON_HOST)
    buffer, width = values.buffers()[1], values.type.byte_width
    address = buffer.address + values.offset * width
    shape, strides = _row_layout(array.type, width)
    layout = (len(array), *shape), (width * math.prod(shape), *strides)
    return _checked(Description(address, width, *layout, True, array, dtype=values.type), buffer)


def _row_layout(kind: Any, width: int) -> tuple[list[int], list[int]]:
    """The shape and strides of one element of an array whose values are `width` bytes wide."""
    pyarrow = sys.modules["pyarrow"]
    if getattr(kind, "extension_name", None) == "arrow.fixed_shape_tensor":
        shape, order = kind.shape, kind.permutation or range(len(kind.shape))
    elif isinstance(kind, pyarrow.BaseExtensionType):
        return _row_layout(kind.storage_type, width)
    elif pyarrow.types.is_fixed_size_list(kind):
        shape, order = [kind.list_size], [0]
    else:
        return [], []
    inner, inner_strides = _row_layout(kind.value_type, width)
    strides = [width * math.prod(shape[axis + 1 :] + inner) for axis in order]
    return [shape[axis] for axis in order] + inner, strides + inner_strides


def _flat_values(array: Any) -> Any:
    """Unwraps extension types and fixed-size lists, down to the array of fixed-width values."""
    pyarrow = sys.modules["pyarrow"]
    kind, types = array.type, pyarrow.types
    if isinstance(array, pyarrow.ExtensionArray):
        return _flat_values(array.storage)
    if array.null_count:
        raise TypeError(
            "an Arrow array with nulls is not one buffer: pass fill_null(...), or each of buffers()"
        )
    if types.is_fixed_size_list(kind):
        return _flat_values(array.flatten())
    if types.is_boolean(kind):
        raise TypeError("Arrow packs booleans into bits, which have no address: cast to uint8")
    if not (types.is_primitive(kind) or types.is_decimal(kind) or types.is_fixed_size_binary(kind)):
        raise TypeError(f"an Arrow array of {kind} is not one buffer: pass each of its buffers()")
    return array
