"""What the reader for each framework or protocol returns, and the helpers that they share."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from memtype import _core
from memtype._types import MemType

Place = tuple[MemType | None, str | None, int | None]
"""Where an object says that it lives: a type, a back end and a device."""
Bounds = tuple[int, int]
"""A start address and an end address."""

ON_HOST: Place = (MemType.HOST, None, None)
NOWHERE: Place = (None, None, None)
GONE: Bounds = (0, 0)

HOLDS_OBJECTS = (
    "its elements are pointers to objects in this process. Convert it to a plain dtype, or "
    "serialise it"
)


class Handle:
    """What the handle in a `Work` is. Keep the values in step with waiting.c."""

    STREAM = 0
    EVENT = 1
    EXTENDED_STREAM = 2
    """A stream with newly queued work. It is waited for even if this call has waited for it."""


Work = tuple[object, int, int, int] | Callable[[], bool] | Literal[True] | None
"""Something to wait for.

It is either a function that tells whether the work is done, or a GPU's stream or event as a tuple:
the vendor's calls, the handle, the device (-1 if not known), and a value of `Handle`.
True is for a GPU array that names no stream. It stands for the default stream together with the
current streams of torch and CuPy.
"""

FindWork = Callable[[str | None, int], Work]
"""A function that takes the memory's vendor and device, and returns the work queued on it."""


class Flag:
    """The bits of mt_buffer.flags, which buffers.h explains."""

    NOT_VALUES = 1
    CAN_MOVE = 2
    HAS_CONTEXT = 4
    NOT_DENSE = 8
    PERMUTED = 16
    ON_TORCH_STREAM = 32
    ON_CUPY_STREAM = 64
    NAMES_ITS_WORK = 128
    MAY_NAME_WORK = 256


class Description(NamedTuple):
    """Where a buffer's elements lie. buffers.c reads the fields up to `device` by position."""

    address: int
    """The address of the first element, which need not be the lowest."""
    itemsize: int
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] | None = None
    """The strides in bytes. None means row-major."""
    readonly: bool = False
    owner: object = None
    """What keeps the memory alive.

    Some buffers can be pointed at other memory. For such a buffer this field is a pair whose second
    item is the buffer itself, so that a lease can check where the buffer points now.
    """
    flags: int = 0
    """Bits of `Flag`. `describe` adds the bits that follow from the fields below."""
    device: int = -1
    """For a framework's array, the GPU whose current stream must be waited for."""
    dtype: object = "uint8"
    """Anything that `dtypes.name` takes."""
    caveat: str | None = None
    """Why the raw bytes differ from the array's values, and what the user can do about it."""
    work: FindWork | None = None
    context: object = None
    """The SYCL context or queue that the object carries."""
    place: Place = NOWHERE
    """Where the object says that it lives.

    Only an empty buffer needs this, since it has no address to ask about.
    """


class Handler(NamedTuple):
    """All that we know about the objects of one type."""

    route: str | None
    """The name of the type's reader in buffers.c. If None, even `detect` goes through Python."""
    describe: Callable[[Any], Description]
    parent: Callable[[Any], object] | None = None
    """The object that this one is a view of, if any."""
    bounds: Callable[[Any], Bounds | None] | None = None
    """For an object with no parent, the memory that it owns now.

    GONE if it owns none, and None if that is not known.
    """
    moves: Literal["never", "unless exported", "always"] = "never"
    """Whether an object of this type can free or move its memory while it is alive."""
    is_allocated: Callable[[Any], bool] = lambda _: False
    """For an object with no parent, whether an allocator gave it its memory.

    An allocator leaves the pages of a live allocation alone. The pages of a mapping are the
    program's, which may discard any of them.
    """
    work: Callable[[Any], FindWork | None] | None = None
    """Gives an object's `Description.work`. A view that has no work of its own uses its base's.

    Each `refresh` calls this again, since the object may have gained a stream.
    """


def lies_in(description: Description, bounds: Bounds) -> bool:
    address, nbytes, _ = _core.measure(description)
    return not nbytes or 0 < bounds[0] <= address <= bounds[1] - nbytes


def located_bounds(buffer: object) -> Bounds | None:
    """The bounds of an object whose memory is exactly its own elements."""
    found = _core.locate(buffer)
    return (found[0], found[0] + found[1]) if found else None


def loaded_class(module: str, name: str) -> type | tuple[()]:
    """A class to pass to `issubclass`.

    If the class's module is not loaded, the result is an empty tuple, which matches nothing.
    """
    found: type | tuple[()] = getattr(sys.modules.get(module), name, ())
    return found
