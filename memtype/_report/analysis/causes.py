"""Splits the misses of caches and registries, and their time, by cause."""

from collections.abc import Sequence
from typing import NamedTuple

from memtype._report.dump.schema import CacheRecord, Cost, Dump, RegistryRecord, estimate_causes


class Cause(NamedTuple):
    name: str
    misses: int
    seconds: float


def cache_causes(cache: CacheRecord) -> dict[str, Cost]:
    """A cache's misses by cause. Time is not measured by cause, so each miss gets an equal share.

    A cache does not remember what was freed, so "new memory" covers both a first use and a use
    after a free.
    """
    # "no guard" counts the times that the cache could not give a guard. Leave those out: they cause
    # misses in a registry, and the registry counts them.
    uncached = sum(n for why, n in cache.uncached.items() if not why.startswith("no guard"))
    bounds = {
        "unknown": cache.unknown,
        "uncached": uncached,
        "evicted": cache.evictions,
        "new memory": cache.misses,
    }
    return estimate_causes(cache.misses, cache.slow_seconds, bounds)


def by_cause(caches: Sequence[CacheRecord], registries: Sequence[RegistryRecord]) -> list[Cause]:
    """The causes of misses, costliest first. They add up to all misses and all time lost."""
    sums: dict[str, Cause] = {}
    for table in [*map(cache_causes, caches), *(registry.causes for registry in registries)]:
        for name, cost in table.items():
            _, misses, seconds = sums.get(name, (name, 0, 0.0))
            sums[name] = Cause(name, misses + cost.count, seconds + cost.seconds)
    return sorted(sums.values(), key=lambda cause: (-cause.seconds, -cause.misses, cause.name))


def leading_cause(dump: Dump, before: Dump | None = None) -> Cause | None:
    """The cause that cost most, or None if nothing missed.

    With `before`, only the misses after that earlier dump count.
    """
    earlier = {c.name: c for c in by_cause(before.caches, before.registries)} if before else {}
    changes = []
    for name, misses, seconds in by_cause(dump.caches, dump.registries):
        _, old_misses, old_seconds = earlier.get(name, (name, 0, 0.0))
        if misses > old_misses:
            changes.append(Cause(name, misses - old_misses, max(seconds - old_seconds, 0.0)))
    return max(changes, key=lambda cause: (cause.seconds, cause.misses), default=None)
