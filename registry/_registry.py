"""The Python interface of the registration cache. Its state and logic are in C, in `_core`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, SupportsInt

from memtype import Cache, MemInfo, MemType, default_cache, extent, support
from registry import _core, _failures, _owners, _process, _traits
from registry._batch import Leases, rows_of
from registry._core import Lease
from registry._publication import Publication, Terms
from registry._stats import RegistryStats, StatsReader
from registry._types import Access, Handle, Region, Registrar, RegistrationError

if TYPE_CHECKING:
    from typing_extensions import CapsuleType


class Keep:
    """The caller's promise that some pages stay mapped. Holds the buffer until `release()`."""

    def __init__(self, registry: Registry, keep: _core.Keep) -> None:
        self._registry, self._keep = registry, keep

    def release(self) -> None:
        """Ends the keep and its regions: idle regions now, the others at their last release."""
        try:
            self._keep.release()
        finally:
            if not self._keep.held:
                self._registry._keeps.discard(self._keep)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._keep.held:
            self.release()


class Registry(_core.Base[Handle]):
    """Caches a registrar's registrations, for as long as their pages are known to be unchanged.

    When the idle regions exceed `max_regions` or `max_bytes`, the least recently used are evicted.
    A region with remote access ends at its last release, unless a `keep` covers it or
    `keep_remote` is set.

    `on_register(region)` runs before a region's first lease, and `on_drop(region)` before it is
    deregistered. With `background`, hits and releases leave their deregistrations to a thread,
    except where the memory could be freed before that thread runs. A registry is safe to use from
    any thread.
    """

    __slots__ = (
        "__weakref__",
        "_cache",
        "_core",
        "_keeps",
        "_keeps_limit",
        "_read_stats",
        "_subscription",
        "_traits",
        "name",
    )
    __module__ = "registry"

    def __init__(
        self,
        registrar: Registrar[Handle] | CapsuleType,
        cache: Cache | None = None,
        name: str | None = None,
        max_regions: int | None = None,
        max_bytes: int | None = None,
        keep_remote: bool = False,
        on_register: Callable[[Region[Handle]], object] | None = None,
        on_drop: Callable[[Region[Handle]], object] | None = None,
        *,
        background: bool = False,
    ) -> None:
        _process.close_orphans()
        if not all(hook is None or callable(hook) for hook in (on_register, on_drop)):
            raise TypeError("on_register and on_drop must be callable, or None")
        traits = _traits.traits_of(registrar)
        if background and traits.flags & _core.SINGLE_THREAD:
            raise ValueError(
                f"{traits.name} may be called from one thread only, so no other can end its "
                "regions: leave out background=True"
            )
        cache = default_cache() if cache is None else cache
        limits = _traits.limits_for(traits, max_regions, max_bytes, bool(background))
        core = _core.Core(cache, traits, limits, bool(keep_remote), bool(background))
        holds = getattr(registrar, "_write_holds", None)
        self._attach(core, registrar, *_traits.takes_many(registrar), on_register, on_drop, holds)
        self._keeps: set[_core.Keep] = set()
        """Holds every keep, so that a keep stays in force even if the caller drops its `Keep`."""
        self._keeps_limit = 64
        self._cache, self._traits = cache, traits
        self._read_stats = StatsReader(core, self)
        self.name: str = support.enrol("registry", name, self, self._read_stats)
        tear_down = functools.partial(_before_unmap, weakref.ref(self))
        self._subscription = cache.subscribe(tear_down, teardown=True)
        self._core = core
        _process.join(self, core, traits, bool(background), self.name)
        if _core.native_traits(registrar) and _takes_host_memory(traits):
            # Start the host source now, or the first miss from C would need the GIL to start it.
            support.vouch(cache, *extent(bytearray(1)))
        if serve := getattr(registrar, "_serve", None):
            serve(self)

    @property
    def _closed(self) -> bool:
        return self._core.closed

    def acquire_many(
        self,
        buffers: Iterable[Any] | Mapping[str, Any],
        *,
        access: Access | None = None,
        hint: MemType | MemInfo | None = None,
        span: bool = False,
        wait: object = True,
    ) -> Leases[Handle]:
        """A lease for each buffer, in order. If one fails, none stays acquired.

        `buffers` holds buffers and `(address, nbytes)` pairs. It may also be an N x 2 array of such
        pairs, the result of `memtype.segments`, or a mapping from names to buffers. It can have
        up to 4,194,304 rows. The options are as in `acquire`, with one wait for the batch. A
        mapping's buffers may have any dense layout.
        """
        rows, names = rows_of(buffers)
        return Leases(self._acquire_many(rows, names, access, hint, span, wait), names, rows)

    def publish(
        self,
        target: object,
        /,
        nbytes: SupportsInt | None = None,
        *,
        access: Access,
        hint: MemType | MemInfo | None = None,
        span: bool = False,
        wait: object = True,
    ) -> Lease[Handle]:
        """Registers a whole pool as one remote region, so that one key gives access to all of it.

        Until the lease is released, any request inside the pool for the same access is a hit on
        that region. If memtype cannot watch the pages for frees, the caller also promises that
        they stay mapped, as with `keep`.
        """
        return self._publish(target, nbytes, access, hint, span, wait)

    def publish_many(
        self,
        buffers: Iterable[Any] | Mapping[str, Any],
        *,
        access: Access,
        hint: MemType | MemInfo | None = None,
        span: bool = False,
        wait: object = True,
    ) -> Leases[Handle]:
        """Publishes many buffers, such as a `state_dict`, in as few regions as it can.

        Buffers share a region if they touch, or if only a GPU allocator's padding lies between
        them. A buffer over the registrar's `max_size` is cut between its rows, and each piece has a
        lease of its own. If buffers move, `Leases.refresh` publishes them again.
        """
        terms = Terms(self, self._cache, self._traits, access, hint, span)
        leases: Publication[Handle] = Publication(terms)
        try:
            leases.refresh(buffers, wait=wait)
        except BaseException:
            leases.__exit__()
            raise
        return leases

    def keep(self, target: object, /, nbytes: int | None = None) -> Keep:
        """Promises that these pages stay mapped, so that their regions can be cached.

        Use it for memory that memtype cannot watch for frees. Hits on kept memory skip every check.
        If the cache does see a free, the keep ends anyway. With `GpuHost`, the promise lasts until
        the leases taken under the keep have ended too, since each holds a pin on all the pages.
        """
        kept = self._keep(target, nbytes)  # the keep ends if `kept` is garbage-collected
        if len(self._keeps) >= self._keeps_limit:
            self._drop_ended_keeps()
        keep = Keep(self, kept)
        try:
            self._keeps.add(kept)
            return keep
        except BaseException:  # interrupted: the caller gets no Keep to release
            self._keeps.discard(kept)
            raise

    def _drop_ended_keeps(self) -> None:
        self._keeps -= {keep for keep in list(self._keeps) if not keep.live}
        self._keeps_limit = 2 * len(self._keeps) + 64

    def invalidate(self, address: int, nbytes: int) -> None:
        """Ends every region that overlaps a range. Their leases stop being valid."""
        self._invalidate(*support.checked_range(address, nbytes), True, True)

    def flush(self) -> None:
        """Deregisters every idle region."""
        self._flush(True)

    def stats(self) -> RegistryStats:
        """A snapshot of the counters, taken after dead regions have been dropped."""
        if not self._core.closed:
            self._end_dead(True)
        self._drop_ended_keeps()
        return self._read_stats()

    def close(self) -> None:
        """Deregisters everything; live leases stop being valid. Safe to call twice."""
        try:
            self._close()
        finally:
            self._keeps.clear()
            self._read_stats.note_copies()
            self._subscription.close()
            _process.leave(self._core)

    def __del__(self, orphans: list[Any] = _process.orphans) -> None:
        core = getattr(self, "_core", None)  # missing if __init__ raised
        if core is not None and not core.closed and not core.inherited:
            orphans.append((core, self.close))
            core.become_orphan()

    def __init_subclass__(cls, **options: Any) -> None:
        """Makes a subclass's `__del__` also run Registry's, which the subclass may forget."""
        super().__init_subclass__(**options)
        if (own := cls.__del__) is not Registry.__del__:

            def both(self: Self) -> None:
                try:
                    own(self)
                finally:
                    Registry.__del__(self)

            cls.__del__ = both  # type: ignore[method-assign,assignment]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<registry.Registry {self.name!r}{', closed' if self._closed else ''}>"


def _takes_host_memory(traits: _traits.Traits) -> bool:
    return not traits.types or bool(traits.types >> MemType.HOST.value & 1)


def _before_unmap(registry: Callable[[], Registry | None], address: int, nbytes: int) -> None:
    """Ends the regions in a range that is about to be unmapped.

    Without this callback, a guard that relies on a driver's stamp would notice the change only
    after the unmap.
    """
    if (alive := registry()) is None:
        _process.close_orphans()
    else:
        alive._invalidate(address, nbytes, False, _process.may_call_registrar(alive._core))


_core.install(
    Registry,
    accesses=[Access(bits) for bits in range(16)],
    region=Region,
    error=RegistrationError,
    checked_range=support.checked_range,
    refuse_layout=_owners.refuse_layout,
    bounds=_owners.bounds,
    explain=_failures.explain,
    log=_failures.log,
    name_row=_failures.name_row,
    from_signal_handler=_failures.from_signal_handler,
    make_way=_process.make_way,
    close_orphans=_process.close_orphans,
    start_threads=_process.start_threads,
    do_nothing=lambda: None,
)
