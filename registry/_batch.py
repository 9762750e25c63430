"""Many leases at once."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, overload

from registry import _core
from registry._core import Lease
from registry._types import Handle, Region, RegistrationError

_MAPPINGS = dict, Mapping  # dict first, since testing for an abstract class is slow


def rows_of(buffers: Any) -> object:
    """What `acquire_many` was given, as an N x 2 array or a list."""
    if shape := getattr(buffers, "shape", None):
        if len(shape) != 2 or shape[1] != 2:
            raise ValueError(
                f"an array of (address, nbytes) rows is N x 2, not {tuple(shape)}. "
                "For one buffer, use acquire."
            )
        return buffers
    if isinstance(buffers, _MAPPINGS) and _are_names(buffers):
        return list(buffers.values())
    return list(buffers)


def _are_names(keys: Iterable[Any]) -> bool:
    try:
        "".join(keys)  # raises unless every key is a str; quicker than testing each
    except TypeError:
        return False
    return True


class Leases(Sequence[Lease[Handle]]):
    """The leases of `acquire_many`, in order, with one `release()`.

    `addresses`, `nbytes`, `offsets` and `region_ids` hold one uint64 per lease; `numpy.asarray`
    views them without a copy. An empty buffer has a row too, with no region and a region id of 0.
    """

    def __init__(self, leases: list[Lease[Handle]] | _core.Batch) -> None:
        self._batch = (
            leases if isinstance(leases, _core.Batch) else _core.Batch.of_leases(tuple(leases))
        )
        self._released = False

    def _column(self, which: int) -> memoryview:
        return memoryview(self._batch.column(which)).cast("Q")

    @functools.cached_property
    def addresses(self) -> memoryview:
        return self._column(0)

    @functools.cached_property
    def nbytes(self) -> memoryview:
        return self._column(1)

    @functools.cached_property
    def offsets(self) -> memoryview:
        """Each address minus the start of its region."""
        return self._column(2)

    @functools.cached_property
    def region_ids(self) -> memoryview:
        return self._column(3)

    @functools.cached_property
    def regions(self) -> dict[int, Region[Handle]]:
        """The regions that the leases are on, each once, by id."""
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
        made = self._batch.made()
        self._released = True
        if not made:
            self._batch.release_rows()
            return
        failures: list[BaseException] = []
        try:
            for release in (self._batch.release_rows, *(one.__exit__ for one in made)):
                try:
                    release()
                except RegistrationError as error:
                    failures.append(error)
                except BaseException as interrupt:
                    failures.insert(0, interrupt)
        except BaseException:  # an interrupt between two releases: let the caller try again
            self._released = False
            raise
        if failures:
            raise failures[0]
