"""The leases of `publish_many`."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from memtype import Cache, MemInfo, MemType, segments
from registry import _core, _failures, _pools
from registry._batch import MOST_ROWS, Leases, column, rows_of
from registry._core import Lease
from registry._pools import Range
from registry._traits import Traits
from registry._types import Access, Handle, RegistrationError


class Terms(NamedTuple):
    """What stays the same across refreshes."""

    registry: _core.Base[Any]
    cache: Cache
    traits: Traits
    access: Access
    hint: MemType | MemInfo | None
    span: bool

    def read(self, rows: Any, names: tuple[str, ...] | None) -> _core.Batch:
        return _core.read_rows(self.registry, rows, names, self.access, self.hint, self.span)

    def detect(self, address: int) -> MemInfo:
        return self.cache.detect(address, 1, hint=self.hint)


class Publication(Leases[Handle]):
    """A batch whose rows lie in published regions, which this class calls "pools".

    Each pool has one lease, in `_pools`, that keeps it open. The rows add nothing to a region's
    reference count, so they cannot delay the deregistration of a region whose pages have gone.
    """

    def __init__(self, terms: Terms) -> None:
        super().__init__(terms.read([], None), None, [])
        self._terms = terms
        self._given: tuple[list[Any], tuple[str, ...] | None] = [], None
        self._pools: dict[Range, Lease[Handle]] = {}
        self._ranges: list[Range | None] = []
        """The range of each row's pool."""
        self._lock = threading.RLock()
        self._ended = False
        self._is_unfinished = True
        """Whether some of `_given` may be unpublished, as after a refresh that has failed."""
        self._told = b""
        """The layouts in the latest manifest."""
        self._changed = False
        """Whether keys, rows or layouts have changed since `refresh` last returned."""

    @property
    def _released(self) -> bool:
        return self._ended

    def refresh(
        self, buffers: Iterable[Any] | Mapping[str, Any] | None = None, *, wait: object = True
    ) -> bool:
        with self._lock:
            if self._ended:
                raise RegistrationError("these leases have been released: publish them again")
            before = self._batch
            try:
                if buffers is not None:
                    self._replace(*_listed(buffers))
                elif self._is_unfinished or not self.valid:
                    self._replace(*self._given)
            finally:
                if self._ended:  # a callback or signal handler released the leases meanwhile
                    self.__exit__()
            if self._told:  # a buffer's shape or strides can change even if it has not moved
                self._describe()
            _core.wait_for(self._batch, wait, self._batch is before and wait is True)
            changed, self._changed = self._changed, False
            return changed

    def _describe(self) -> tuple[bytes, _core.Batch]:
        layouts, rows = super()._describe()
        if layouts != self._told:
            self._changed |= bool(self._told)
            self._told = layouts
        return layouts, rows

    def _replace(self, given: list[Any], given_names: tuple[str, ...] | None) -> None:
        terms = self._terms
        unsplit = terms.read(given, given_names)  # a bad row is refused before anything changes
        buffers, names, origins = _split(given, given_names, unsplit, terms.traits)
        batch = unsplit if buffers is given else terms.read(buffers, names)
        if batch is not unsplit:
            _core.follow(batch, unsplit, list(origins))
        moved = (names, batch.packed()) != (self.names, self._batch.packed())
        self._changed |= moved
        # The old pools can stay if the rows have the same addresses and the old buffers are still
        # valid. A pool also covers the padding between buffers, but that too is then unchanged.
        must_publish = moved or self._is_unfinished or not self.valid
        self._given, self._is_unfinished = (given, given_names), True
        if must_publish:
            self._ranges = self._cover(_ranges(batch), buffers, names)
        ranges = self._ranges
        held: dict[Range | None, list[object]] = {}
        for span, owner in zip(ranges, _core.owners(batch), strict=True):
            held.setdefault(span, []).append(owner)
        for span, pool in self._pools.items():
            _core.hold(pool, held[span])
        _core.observe(batch, [self._pools[span] if span else None for span in ranges])
        old = self._batch
        # One update makes all the new rows visible to other threads at once. The cached columns are
        # computed here, because another thread could otherwise compute a column from the old rows
        # and cache it.
        new: Leases[Handle] = Leases(batch, names, buffers)
        columns = {name: getattr(new, name) for name in _COLUMNS if must_publish}
        vars(self).update(vars(new), **columns, _is_unfinished=False)
        old.release()

    def _cover(
        self, rows: list[Range], buffers: list[Any], names: tuple[str, ...] | None
    ) -> list[Range | None]:
        """Makes the pools fit these rows, and returns each row's range."""
        traits = self._terms.traits
        ranges = _pools.join(rows, buffers, traits, self._terms.detect)
        self._withdraw_all_but(ranges)  # first, to make room
        try:
            self._publish(ranges, names)
        except RegistrationError:  # a registrar may refuse a range that joins several buffers
            if ranges == (ranges := _pools.join(rows, buffers, traits, None)):
                raise
            self._withdraw_all_but(ranges)
            self._publish(ranges, names)
        return ranges

    def _withdraw_all_but(self, ranges: list[Range | None]) -> None:
        """Ends every pool that is not in `ranges`, and every pool that is no longer valid."""
        wanted = set(ranges)
        stale = [span for span, pool in self._pools.items() if span not in wanted or not pool.valid]
        self._changed |= bool(stale)
        _core.release_all(tuple(self._pools.pop(span) for span in stale))

    def _publish(self, ranges: list[Range | None], names: tuple[str, ...] | None) -> None:
        first_rows = {span: row for row, span in reversed(list(enumerate(ranges))) if span}
        new = {span: row for span, row in first_rows.items() if span not in self._pools}
        # Put each new range at the index of its first row, so that an error names that row.
        rows = [(0, 0)] * len(ranges)
        for (start, end), row in new.items():
            rows[row] = start, end - start
        registry, _, _, access, hint, _ = self._terms
        self._changed |= bool(new)
        made = _core.publish_rows(registry, rows, names, access, hint, False)
        self._pools.update({span: made[row] for span, row in new.items()})

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._ended = True
            try:
                _core.release_all(tuple(self._pools.values()))
            finally:
                self._pools, self._given, self._told = {}, ([], None), b""
                super().__exit__()


_COLUMNS = "addresses", "nbytes", "offsets", "region_ids", "regions"
_SEGMENTS = type(segments(b"x"))


def _listed(buffers: Any) -> tuple[list[Any], tuple[str, ...] | None]:
    # `tolist` would turn a result of `memtype.segments` into plain numbers, which would not keep
    # the segments' array alive.
    if isinstance(buffers, _SEGMENTS):
        raise TypeError("segments cannot be published: publish the whole array, or its dense views")
    rows, names = rows_of(buffers)
    return rows.copy() if isinstance(rows, list) else rows.tolist(), names


def _ranges(batch: _core.Batch) -> list[Range]:
    addresses, lengths = column(batch, 0), column(batch, 1)
    return [(at, at + nbytes) for at, nbytes in zip(addresses, lengths, strict=True)]


def _split(
    buffers: list[Any], names: tuple[str, ...] | None, read: _core.Batch, traits: Traits
) -> tuple[list[Any], tuple[str, ...] | None, Iterable[int]]:
    """Cuts up buffers that are too large. Returns the rows, their names, and the index of each
    row's buffer.
    """
    most = _pools.longest_range(traits)
    if max(column(read, 1), default=0) <= most:
        return buffers, names, range(len(buffers))
    rows: list[Any] = []
    labels: list[str] = []
    origins: list[int] = []
    for origin, (buffer, (start, end)) in enumerate(zip(buffers, _ranges(read), strict=True)):
        name = names[origin] if names else ""
        if end - start <= most:
            parts = [(buffer, name)]
        elif len(rows) + (end - start) // most > MOST_ROWS:
            error = ValueError(
                f"{end - start} bytes would give the batch more than {MOST_ROWS:,} pieces, since "
                f"{traits.name}.max_size is {traits.max_size}"
            )
            _failures.name_row(error, origin, names)
            raise error
        else:
            pieces = _pools.pieces_of(buffer, start, end - start, traits)
            parts = [(piece, f"{name}[from byte {piece[0] - start}]") for piece in pieces]
        rows += [row for row, _ in parts]
        labels += [label for _, label in parts]
        origins += [origin] * len(parts)
    return rows, names and tuple(labels), origins
