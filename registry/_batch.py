"""Many leases at once."""

from __future__ import annotations

import array
import functools
import itertools
import mmap
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, overload

from registry import _core, _manifest
from registry._core import Lease
from registry._types import Handle, Region, RegistrationError

MOST_ROWS = 1 << 22
_MAPPINGS = dict, Mapping  # dict first, because isinstance is slow for an abstract class
_ONE_BUFFER = bytes, bytearray, str, array.array, mmap.mmap


def rows_of(buffers: Any) -> tuple[Any, tuple[str, ...] | None]:
    """Returns `acquire_many`'s argument as an N x 2 array or a list, and any row names."""
    if type(buffers) is list and len(buffers) <= MOST_ROWS:
        return buffers, None
    shape = getattr(buffers, "shape", None)
    if shape and not hasattr(buffers, "keys"):
        if len(shape) != 2 or shape[1] != 2:
            raise ValueError(
                f"an array of (address, nbytes) rows is N x 2, not {tuple(shape)}. "
                "For one buffer, use acquire."
            )
        _check_count(shape[0])
        return buffers, None
    if isinstance(buffers, _ONE_BUFFER):
        raise TypeError(f"expected buffers, not one {type(buffers).__name__}: for one, use acquire")
    _check_count(operator.length_hint(buffers))
    if isinstance(buffers, _MAPPINGS):
        return list(buffers.values()), _names_of(buffers)
    rows = list(itertools.islice(buffers, MOST_ROWS + 1))
    _check_count(len(rows))
    return rows, None


def column(rows: _core.Batch, which: int) -> memoryview:
    """A batch's addresses (0), lengths (1), offsets (2) or region ids (3)."""
    return memoryview(rows.column(which)).cast("Q")


def _check_count(rows: int) -> None:
    if rows > MOST_ROWS:
        raise ValueError(f"a batch can have up to {MOST_ROWS:,} rows: split this one")


def _names_of(mapping: Mapping[Any, Any]) -> tuple[str, ...]:
    names = tuple(mapping)
    try:
        "".join(names)  # raises unless every key is a str; quicker than testing each
    except TypeError:
        raise TypeError("a mapping's keys must be strings: else pass its values()") from None
    return names


class Leases(Sequence[Lease[Handle]]):
    """The leases of `acquire_many`, in order, with one `release()`.

    `addresses`, `nbytes`, `offsets` and `region_ids` hold one uint64 per lease; `numpy.asarray`
    views them without a copy. An empty buffer has a row too, with no region and a region id of 0.
    """

    def __init__(self, batch: _core.Batch, names: tuple[str, ...] | None, buffers: Any) -> None:
        self._batch = batch
        self.names = names
        """The keys of the mapping that the batch was made from, or None."""
        self._buffers: list[Any] = buffers if names else []

    @property
    def _released(self) -> bool:
        return self._batch.released

    @property
    def valid(self) -> bool:
        """Whether every lease is held and valid."""
        return self._batch.valid()

    def refresh(
        self, buffers: Iterable[Any] | Mapping[str, Any] | None = None, *, wait: object = True
    ) -> bool:
        """Re-registers the buffers that have moved or lost their pages. Only for `publish_many`.

        Pass `buffers` after a reload that created new buffers. `wait` is as in `acquire`. Returns
        True if peers need new keys or a new manifest. After an error, you can call `refresh` again.
        """
        raise RegistrationError("only the leases of publish_many can be refreshed")

    def manifest(self) -> bytes:
        """Each row's name, dtype, shape, strides and address, for a peer's `match`."""
        self._require_valid()
        _manifest.require_names(self.names)
        return _manifest.encode(*self._describe())

    def _snapshot(self) -> tuple[_core.Batch, tuple[str, ...] | None, list[Any]]:
        """The rows, their names and their buffers, all from the same refresh."""
        # No other thread can run during this one statement.
        return self._batch, self.names, self._buffers

    def _describe(self) -> tuple[bytes, _core.Batch]:
        """The rows' layouts (empty without names) and the rows."""
        rows, names, buffers = self._snapshot()
        return b"" if names is None else _manifest.layouts_of(names, buffers), rows

    def match(self, manifest: bytes) -> tuple[list[int], list[int], list[int]]:
        """Pairs the rows with a peer's by name, and raises ValueError if any differ.

        Returns the local addresses, the peer's addresses and the lengths, in this batch's order.
        """
        self._require_valid()
        rows, names, buffers = self._snapshot()
        nbytes = column(rows, 1)
        _, theirs = _manifest.pair(names, buffers, nbytes, manifest)
        return column(rows, 0).tolist(), theirs, nbytes.tolist()

    def _require_valid(self) -> None:
        if not self.valid:
            raise RegistrationError(
                "these leases are not valid: they were released, or a buffer's memory has changed"
            )

    @functools.cached_property
    def addresses(self) -> memoryview:
        return column(self._batch, 0)

    @functools.cached_property
    def nbytes(self) -> memoryview:
        return column(self._batch, 1)

    @functools.cached_property
    def offsets(self) -> memoryview:
        """Each address minus the start of its region."""
        return column(self._batch, 2)

    @functools.cached_property
    def region_ids(self) -> memoryview:
        return column(self._batch, 3)

    @functools.cached_property
    def regions(self) -> dict[int, Region[Handle]]:
        """The distinct regions that these leases use, keyed by region id."""
        return self._batch.regions()

    @overload
    def __getitem__(self, index: int) -> Lease[Handle]: ...
    @overload
    def __getitem__(self, index: slice) -> list[Lease[Handle]]: ...
    def __getitem__(self, index: int | slice) -> Lease[Handle] | list[Lease[Handle]]:
        if isinstance(index, slice):
            return [self._batch[row] for row in range(len(self._batch))[index]]
        return self._batch[index]

    def __len__(self) -> int:
        return len(self._batch)

    def __iter__(self) -> Iterator[Lease[Handle]]:
        return map(self._batch.__getitem__, range(len(self._batch)))

    def release(self) -> None:
        """Releases the leases that are still held."""
        if self._released:
            raise RegistrationError("these leases have been released already")
        self.__exit__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._batch.release()
        finally:
            self._buffers = []
