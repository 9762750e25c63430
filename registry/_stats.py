"""A registry's counters."""

import dataclasses
import itertools
import weakref

from memtype import MemType, support
from registry import _core

# In the order of rg_cause in _core/counts.h.
_CAUSES = (
    "first use",
    "freed",
    "dropped",
    "evicted",
    "merged",
    "uncached",
    "remote",
    "rights",
    "failed",
)
_Table = dict[str, dict[str, float]]


@dataclasses.dataclass(frozen=True)
class RegistryStats(support.Stats):
    """A registry's counters.

    - `hits`, `misses`: acquires.
    - `registrations`, `deregistrations`, `registrar_seconds`: the registrar's work, and its time.
    - `merges`, `invalidations`, `evictions`: why regions ended.
    - `uncached`, `uncached_reasons`: regions that served one lease only, and why.
    - `regions`, `bytes`, `peak_bytes`: what is registered now, and the most bytes so far.
    - `miss_seconds`: time in misses, deregistrations and callbacks, excluding time in the cache.
    - `causes`: `misses` and `miss_seconds`, split by cause. A deregistration outside a miss is
      charged to the miss that made its region.
    - `leases`, `held_bytes`, `oldest_lease_seconds`: the leases held now. Ages count from each
      region's latest lease. Hits do not read the clock, so after a hit the age is a lower bound.
    - `callers`, `holders`: misses and held leases by call stack, with MEMTYPE_ADVICE=1. Up to 511
      stacks are told apart. `holders` is also saved when the registry closes or a lease is
      garbage-collected. The saved table is shown if it has more bytes than the current table, so
      that a dump at exit still shows a leak.
    - `reuse`: rows of `(regions, bytes, count)`. `count` misses would have been hits with
      `max_regions` and `max_bytes` that large.
    - `waits`, `wait_seconds`: the calls that waited for a GPU, and for how long.
      `default_wait_seconds` is the part in calls that named no event or stream.
    - `copied_bytes`: bytes of mapped files that registering has turned into private copies.
    - `by_type`, `by_driver`, `sizes`: hits and misses split up, and registrations by size.
    """

    hits: int
    misses: int
    registrations: int
    deregistrations: int
    merges: int
    invalidations: int
    evictions: int
    uncached: int
    regions: int
    bytes: int
    max_regions: int
    max_bytes: int
    registrar_seconds: float
    by_type: dict[str, dict[str, int]]
    by_driver: dict[str, dict[str, int]]
    sizes: dict[int, int]
    uncached_reasons: dict[str, int]
    reuse: list[tuple[int, int, int]]
    miss_seconds: float
    peak_bytes: int
    leases: int
    held_bytes: int
    oldest_lease_seconds: float
    causes: _Table
    callers: dict[str, _Table]
    holders: _Table
    waits: int
    wait_seconds: float
    default_wait_seconds: float
    copied_bytes: int


class _Callers:
    """Gives each call stack a number, from 1. Once `bound` is reached, new stacks get 0."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.bound = 0
        self._next = itertools.count(1)

    def __call__(self) -> int:
        stack = support.call_stack()
        if stack not in self.numbers and (number := next(self._next)) < self.bound:
            self.numbers.setdefault(stack, number)
        return self.numbers.get(stack, 0)


class StatsReader:
    """Reads a core's counters. Holds the Registry only weakly, so a dump works after it is gone."""

    def __init__(self, core: _core.Core, registry: _core.Base) -> None:
        self._core, self._callers = core, _Callers()
        self._registry, self._copied_bytes = weakref.ref(registry), 0
        if support.setting("ADVICE"):
            self._callers.bound = core.name_callers(self._callers)

    def note_copies(self) -> None:
        """Saves the registrar's `copied_bytes`, for dumps made after the registrar is gone."""
        if (registry := self._registry()) is not None:
            self._copied_bytes = getattr(registry._registrar, "copied_bytes", 0)

    def __call__(self) -> RegistryStats:
        self.note_copies()
        return _read(self._core, self._callers, self._copied_bytes)


def _read(core: _core.Core, known: _Callers, copied_bytes: int) -> RegistryStats:
    counts, rows, exponents, reasons, reuse, (costs, held, holders) = core.counts()
    stacks = {number: stack for stack, number in known.numbers.copy().items()}
    causes: _Table = {}
    callers: dict[str, _Table] = {}
    for caller, cause, count, took, nbytes in costs:
        cost = {"count": count, "seconds": took, "bytes": nbytes}
        before = causes.get(_CAUSES[cause], {})
        causes[_CAUSES[cause]] = {key: before.get(key, 0) + cost[key] for key in cost}
        if caller:
            callers.setdefault(_CAUSES[cause], {})[stacks[caller]] = cost
    by_type: dict[str, dict[str, int]] = {}
    by_driver: dict[str, dict[str, int]] = {}
    for code, driver, hits, misses in rows:
        for table, key in ((by_type, MemType(code).name), (by_driver, driver)):
            row = table.setdefault(key, {"hits": 0, "misses": 0})
            row["hits"] += hits
            row["misses"] += misses
    return RegistryStats(
        hits=sum(row["hits"] for row in by_type.values()),
        misses=sum(row["misses"] for row in by_type.values()),
        **counts,
        copied_bytes=copied_bytes,
        by_type=by_type,
        by_driver=by_driver,
        sizes={1 << exponent: count for exponent, count in exponents.items()},
        uncached_reasons=reasons,
        reuse=sorted(reuse),
        miss_seconds=sum((cost["seconds"] for cost in causes.values()), 0.0),
        leases=held[1],
        held_bytes=held[2],
        oldest_lease_seconds=held[3],
        causes=causes,
        callers=callers,
        holders={
            stacks.get(caller, ""): dict(
                zip(("leases", "bytes", "oldest_seconds", "periods"), row, strict=True)
            )
            for caller, *row in holders
        },
    )
