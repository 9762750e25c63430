"""Statistics as immutable records."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Stats:
    """A snapshot of counters."""

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclasses.dataclass(frozen=True)
class CacheStats(Stats):
    """A cache's counters.

    - `hits`, `misses`, `hints`: together, they count every call of `detect`.
    - `checks`, `stale`: stamps asked of a driver, and how many showed an entry to be out of date.
    - `unknown`: answers that were UNKNOWN.
    - `driver_calls`, `slow_seconds`: queries sent to drivers, and the time spent in misses.
    - `allocations`, `frees`: events that were reported.
    - `evictions`, `ranges`: entries evicted, and entries now.
    - `by_type`, `by_driver`: hits and misses, split up.
    - `sizes`: misses by size, in powers of two.
    - `uncached`: how often an answer or a guard was not kept, by reason.
    - `callers`: with MEMTYPE_ADVICE=1, misses by call stack. A stack has four frames, and up to 256
      different stacks are counted. Misses from C have no caller.
    - `unheard_libraries`: the paths of the process's libraries that make their own memory system
      calls, which the libc hooks do not see.
    """

    hits: int
    misses: int
    hints: int
    checks: int
    stale: int
    unknown: int
    driver_calls: int
    allocations: int
    frees: int
    evictions: int
    ranges: int
    slow_seconds: float
    by_type: dict[str, dict[str, int]]
    by_driver: dict[str, dict[str, int]]
    sizes: dict[int, int]
    uncached: dict[str, int]
    callers: dict[str, dict[str, float]]
    unheard_libraries: list[str]
