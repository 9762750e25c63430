"""A manifest describes a batch's rows, so that another process can pair them with its own rows.

A manifest's fields are the layouts, the addresses and the lengths. The layouts are a JSON list with
`[name, dtype, shape, strides]` for each row. Strides are in bytes.
"""

import json
import reprlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from memtype import _core, support
from registry._message import Format
from registry._pools import Piece

if TYPE_CHECKING:
    from registry._core import Batch

MANIFEST = Format(b"mtM1", "Leases.manifest", 3)

Names = tuple[str, ...] | None

_quote = reprlib.Repr()  # a peer's names may be long, or hold control characters
_quote.maxstring = 200
_quote.maxlist = _quote.maxtuple = 16
_recent: tuple[tuple[object, bytes], ...] = ()
"""Recent results of `layouts_of` for torch tensors, cached because the same weights recur."""


def encode(layouts: bytes, rows: "Batch") -> bytes:
    return MANIFEST.pack(layouts, rows.column(0), rows.column(1))


def pair(
    names: Names, buffers: list[Any], nbytes: memoryview, manifest: bytes
) -> tuple[list[int], list[int]]:
    """For each local row, finds the manifest row with the same name. Returns their indexes and
    addresses.

    Raises ValueError unless both sides have the same names, each with the same layout.
    """
    ours = layouts_of(require_names(names), buffers)
    theirs, *columns = MANIFEST.unpack(manifest)
    addresses, lengths = map(MANIFEST.numbers, columns)
    order = list(range(len(nbytes))) if theirs == ours else _order(_parse(ours), _parse(theirs))
    if not len(order) == len(addresses) == len(lengths):
        raise MANIFEST.damaged()
    for name, length, row in zip(names or (), nbytes, order, strict=True):
        if length != lengths[row]:
            raise ValueError(
                f"{_quote.repr(name)} has {length} bytes here, and {lengths[row]} in the manifest."
            )
    return order, [addresses[row] for row in order]


def require_names(names: Names) -> tuple[str, ...]:
    if names is None:
        raise ValueError(
            "This batch has no names. Make it from a mapping of names to buffers, such as a "
            "state_dict."
        )
    return names


def layouts_of(names: tuple[str, ...], buffers: list[Any]) -> bytes:
    global _recent
    key = _core.layout_key(buffers)
    for known, layouts in _recent:
        if known == (names, key):
            return layouts
    rows = [(name, *_layout(buffer)) for name, buffer in zip(names, buffers, strict=True)]
    layouts = json.dumps(rows, separators=(",", ":")).encode()
    if key:
        _recent = ((names, key), layouts), *_recent[:3]
    return layouts


def _layout(buffer: Any) -> tuple[str, Sequence[int], Sequence[int]]:
    if isinstance(buffer, Piece):
        buffer = buffer.whole
    if isinstance(buffer, (tuple, list)):  # (address, nbytes)
        length = int(buffer[1])
        return "uint8", (length,), (int(length > 1),)
    return support.layout(buffer)


def _parse(layouts: bytes) -> dict[str, tuple[Any, Any, Any]]:
    try:
        rows = json.loads(layouts)
        by_name = {name: (dtype, shape, strides) for name, dtype, shape, strides in rows}
    except (ValueError, TypeError, RecursionError):
        raise MANIFEST.damaged() from None
    if len(by_name) != len(rows):
        raise MANIFEST.damaged()
    return by_name


def _order(ours: dict[str, Any], theirs: dict[str, Any]) -> list[int]:
    problems = [
        f"{_quote.repr(name)} is {where}"
        for one, other, where in (
            (ours, theirs, "here but not in the manifest"),
            (theirs, ours, "in the manifest but not here"),
        )
        for name in [name for name in one if name not in other][:3]
    ]
    for name, layout in ours.items():
        if len(problems) < 6 and theirs.get(name, layout) != layout:
            each = zip(("dtype", "shape", "byte strides"), layout, theirs[name], strict=True)
            what, here, there = next(field for field in each if field[1] != field[2])
            problems.append(
                f"{_quote.repr(name)} has {what} {_quote.repr(here)} here, and "
                f"{_quote.repr(there)} in the manifest"
            )
    if problems:
        wrong = sum(ours.get(name) != theirs.get(name) for name in ours.keys() | theirs.keys())
        more = f"; and {wrong - len(problems):,} more" if wrong > len(problems) else ""
        raise ValueError(f"The two batches do not match: {'; '.join(problems)}{more}.")
    row_of = {name: row for row, name in enumerate(theirs)}
    return [row_of[name] for name in ours]
