"""Finds the bytes that an object owns, with no copy and no synchronisation.

The rule: a buffer's span lies inside memory that the object owns now, or the object is refused.
Each framework's file gives a Handler for its types, and `protocols` takes all the rest. No
framework is imported here: a program that has not loaded a framework cannot have its arrays.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from memtype import _core
from memtype._buffers import waiting as waiting  # the import registers its functions with C
from memtype._buffers.description import Description, FindWork, Flag, Handler, Work, located_bounds
from memtype._fork import importing, late
from memtype._types import MemType


class View(NamedTuple):
    """The bytes of a buffer, from its lowest to its highest."""

    address: int
    nbytes: int
    dense: bool = True
    """Every byte belongs to exactly one element."""
    readonly: bool = False
    owner: object = None
    """Keeps the memory alive."""
    type: MemType | None = None
    """The memory type that the object claims to have.

    `backend` and `device` also come from the object. All three are used only for an empty buffer,
    which has no address to ask about.
    """
    backend: str | None = None
    device: int | None = None
    context: object = None
    """The SYCL context or queue that the object carries."""


def _find_handler(kind: type) -> Handler:
    if hasattr(kind, "__memtype_view__"):
        return Handler("own view", _describe_own, None, located_bounds, is_allocated=lambda _: True)
    with importing():  # imported late, so that `import memtype` stays fast
        from memtype._buffers import arrow, cupy, jax, numpy, protocols, torch

    for framework in (numpy, torch, cupy, jax, arrow):
        found: Handler | None = framework.handler(kind)
        if found:
            return found
    return protocols.handler(kind)


_handler: Callable[[type], Handler] = functools.lru_cache(maxsize=256)(_find_handler)


def _describe_own(buffer: Any) -> Description:
    own: View = buffer.__memtype_view__()
    place = own.type, own.backend, own.device
    return Description(own.address, 1, (own.nbytes,), None, own.readonly, own.owner, place=place)


@_core.provide
def route(kind: type) -> str | None:
    """The name of the reader in buffers.c that handles this type."""
    return _handler(kind).route


@_core.provide
def describe(buffer: object) -> Description:
    handler = _handler(type(buffer))
    found = handler.describe(buffer)
    if found.caveat or found.context is not None:
        flags = found.flags | (Flag.NOT_VALUES if found.caveat else 0)
        flags |= Flag.HAS_CONTEXT if found.context is not None else 0
        found = found._replace(flags=flags)
    is_cut_from_another = handler.parent and found.flags & Flag.CAN_MOVE
    lineage = _lineage(buffer) if is_cut_from_another else ()
    if named := [how.work(each) for each, how in lineage if how.work]:
        found = found._replace(flags=found.flags | Flag.MAY_NAME_WORK)
    if work := found.work or next(filter(None, named), None):
        owner = _Queued(found.owner, work), buffer
        found = found._replace(owner=owner, work=work, flags=found.flags | Flag.NAMES_ITS_WORK)
    if not is_cut_from_another or in_place(buffer, *_core.measure(found)[:2]):
        return found
    root, handler = _root(buffer)
    if handler.route == "numpy" and not extent(root)[1]:
        # Some extensions wrap their own memory in an array whose base is an empty array. Such a
        # base says nothing about the memory, so accept the array, and do not test it for moves.
        return found._replace(flags=found.flags & ~Flag.CAN_MOVE)
    raise ValueError(
        f"this view reaches outside the {type(root).__name__} that it was cut from: that has been "
        "resized, moved or closed since, or the strides are wrong. Cut the view again."
    )


def as_view(found: Description) -> View:
    address, nbytes, flags = _core.measure(found)
    dense = not flags & Flag.NOT_DENSE
    return View(address, nbytes, dense, found.readonly, found.owner, *found.place, found.context)


def view(buffer: Any) -> View:
    """The bytes of a buffer. They stay alive while the result's `owner` is held."""
    return as_view(describe(buffer))


def extent(buffer: object) -> tuple[int, int]:
    """The `(address, nbytes)` of a buffer, from its lowest byte to its highest.

    It does not wait for the values. A copy-on-write tensor first gets memory of its own, as it does
    under a lease; only `detect` leaves it shared.

    To stay cheap, `extent` and `detect` check that a numpy view lies inside its base only if that
    base is an array, an mmap or a bytearray. `Registry.acquire` and `segments` also follow
    memoryviews, tensors and `as_strided`.
    """
    return _core.locate(buffer) or view(buffer)[:2]


def layout(buffer: object) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
    """A buffer's dtype, shape and strides in bytes, in the same form for every framework.

    A stride that affects no element's address, such as that of a dimension of size 1, is given as
    0.
    """
    found = describe(buffer)
    shape, strides = tuple(map(operator.index, found.shape)), found.strides
    if strides is None:
        strides = tuple(found.itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape)))
    pairs = zip(shape, strides, strict=True)
    taken = tuple(int(stride) if size > 1 and 0 not in shape else 0 for size, stride in pairs)
    return late("memtype._buffers.dtypes").name(found.dtype), shape, taken


def caveat(buffer: object, *, any_order: bool = False) -> str | None:
    """Why a buffer's bytes are not its values in C order, and what to do instead. None if they are.

    With `any_order`, a dense buffer may be transposed or reversed.
    """
    return caveat_of(describe(buffer), any_order=any_order)


def caveat_of(found: Description, *, any_order: bool = False) -> str | None:
    if found.caveat:
        return f"the buffer's bytes are not its values: {found.caveat}"
    _, nbytes, flags = _core.measure(found)
    if flags & Flag.NOT_DENSE:
        steps = zip(found.shape, found.strides or (), strict=True)
        if math.prod(found.shape) * found.itemsize > nbytes or any(
            size > 1 and abs(stride) < found.itemsize for size, stride in steps
        ):
            cause = "its elements overlap, as in a broadcast view, within"
        else:
            cause = "its elements do not fill"
        return (
            f"the buffer is not dense: {cause} the {nbytes} bytes that it spans. Make it "
            "contiguous, or take its pieces with memtype.segments"
        )
    if flags & Flag.PERMUTED and not any_order:
        return (
            "the buffer's bytes are not in C order: it is transposed, reversed or channels-last, "
            "so its values would arrive permuted. Make it contiguous"
        )
    return None


@_core.provide
def require_values(buffer: Any) -> None:
    """Makes sure that a buffer's raw bytes hold its values, for `segments`.

    Raises if they never will, as for a quantized tensor. Waits if JAX is still computing them.
    """
    found = describe(buffer)
    if found.caveat:
        raise ValueError(f"{caveat_of(found)}.")
    if hasattr(buffer, "block_until_ready"):
        buffer.block_until_ready()


class _Queued(NamedTuple):
    """Keeps a buffer's memory alive, and has a function that returns the work queued on it."""

    holder: object
    work: FindWork


@_core.provide
def own_work(owner: tuple[_Queued, object], backend: str | None, device: int) -> Work:
    return owner[0].work(backend, device)


def _lineage(buffer: object) -> Iterator[tuple[object, Handler]]:
    """The buffer, the object that it is a view of, and so on, each with its handler."""
    while True:
        handler = _handler(type(buffer))
        yield buffer, handler
        if not handler.parent or (buffer := handler.parent(buffer)) is None:
            return


def _root(buffer: object) -> tuple[object, Handler]:
    *_, root = _lineage(buffer)
    return root


def allocation(buffer: object, allocated: bool = False) -> tuple[object, tuple[int, int] | None]:
    """The object that a view is cut from, and the `(start, end)` of the memory that it owns now.

    The range is `(0, 0)` if the object has given up its memory, and None if the range is not known.
    With `allocated`, the range is also None unless the memory is known to come from an allocator:
    it is None for an mmap, and for borrowed memory.
    """
    root, handler = _root(buffer)
    is_wanted = not allocated or handler.is_allocated(root)
    return root, handler.bounds(root) if handler.bounds and is_wanted else None


@_core.provide
def in_place(owner: object, address: int, nbytes: int) -> bool:
    """Whether an object that the caller has kept alive still owns these bytes."""
    root, handler = _root(owner)
    is_exported = root is not owner
    if not nbytes or handler.moves == "never" or (is_exported and handler.moves != "always"):
        return True
    bounds = handler.bounds(root) if handler.bounds else None
    return bounds is None or bounds[0] <= address <= bounds[1] - nbytes
