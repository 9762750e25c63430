"""The tables of a report, as cells of text that the terminal and the page both lay out."""

import os
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import TypeVar

from memtype._report.analysis.advice import registry_wrappers
from memtype._report.analysis.callers import Wrappers
from memtype._report.analysis.causes import by_cause
from memtype._report.analysis.merge import Job, Rank
from memtype._report.analysis.outliers import Findings, held_bytes, name_ranks
from memtype._report.analysis.own_registrations import summed
from memtype._report.dump.schema import (
    CacheRecord,
    CheckRecord,
    Cost,
    Dump,
    HeapRecord,
    LookupRecord,
    Lookups,
    Record,
    RegistryRecord,
    total,
)
from memtype._report.units import count, duration, percent, size

TOP = 10
_LONGEST_LIST = 20
T = TypeVar("T")


@dataclass
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Container[int] = range(1, 99)
    """The columns that are aligned to the right."""


def shortened(items: Sequence[T], noun: str) -> tuple[Sequence[T], str]:
    """The items of a list to show, and a sentence that counts the rest, if there are any."""
    rest = len(items) - _LONGEST_LIST
    return items[:_LONGEST_LIST], f"And {count(rest, noun)}." if rest > 0 else ""


def _name(record: Record) -> str:
    return f"{record.name} (closed)" if record.closed else record.name


def _numbers(*values: int) -> list[str]:
    return [f"{value:,}" for value in values]


def hit_rate(counts: Lookups | LookupRecord) -> str:
    return percent(counts.hits, counts.hits + counts.misses)


def _lookups(counts: Lookups | LookupRecord) -> list[str]:
    return [*_numbers(counts.hits, counts.misses), hit_rate(counts)]


def counters(
    caches: Sequence[CacheRecord], registries: Sequence[RegistryRecord], heaps: Sequence[HeapRecord]
) -> list[Table]:
    head = ["name", "hits", "misses", "hit rate"]
    cache_rows = [
        [
            _name(c),
            *_lookups(c),
            *_numbers(c.hints, c.checks, c.stale, c.unknown, c.evictions, c.ranges),
            duration(c.slow_seconds),
        ]
        for c in caches
    ]
    registry_rows = [
        [
            _name(r),
            *_lookups(r),
            *_numbers(r.evictions, r.invalidations, r.regions),
            size(r.bytes),
            size(r.peak_bytes),
            f"{r.leases:,}",
            duration(r.miss_seconds),
            duration(r.wait_seconds),
        ]
        for r in registries
    ]
    heap_rows = [
        [
            _name(h),
            *_numbers(h.allocations, h.frees, h.chunks),
            *map(size, (h.mapped_bytes, h.used_bytes, h.pending_bytes)),
            duration(h.backend_seconds),
        ]
        for h in heaps
    ]
    return [
        Table(
            "Caches",
            [*head, "hints", "checks", "stale", "unknown", "evicted", "ranges", "slow path"],
            cache_rows,
        ),
        Table(
            "Registries",
            [*head, "evicted", "invalid", "regions", "bytes", "peak", "leases", "lost", "waited"],
            registry_rows,
        ),
        Table(
            "Heaps",
            ["name", "allocations", "frees", "chunks", "mapped", "used", "pending", "back end"],
            heap_rows,
        ),
    ]


def details(caches: Sequence[CacheRecord], registries: Sequence[RegistryRecord]) -> list[Table]:
    owners: list[tuple[str, LookupRecord]] = [(f"cache {c.name}", c) for c in caches]
    owners += [(f"registry {r.name}", r) for r in registries]
    split = [
        [owner, f"{by} {key}", *_lookups(counts)]
        for owner, record in owners
        for by, table in (("type", record.by_type), ("driver", record.by_driver))
        for key, counts in sorted(table.items())
        if counts.hits or counts.misses
    ]
    sizes = [[owner, _histogram(record.sizes)] for owner, record in owners if record.sizes]
    reasons = [c.uncached for c in caches] + [r.uncached_reasons for r in registries]
    uncached = [
        [owner, f"{times:,}", reason]
        for (owner, _), table in zip(owners, reasons, strict=True)
        for reason, times in sorted(table.items(), key=lambda item: (-item[1], item[0]))[:TOP]
    ]
    return [
        Table("By type and driver", ["of", "for", "hits", "misses", "hit rate"], split, (2, 3, 4)),
        Table("Misses by size", ["of", "up to: count"], sizes, ()),
        Table("Not cached", ["of", "times", "why"], uncached, (1,)),
        causes(caches, registries),
        holders(registries),
        sites(caches, registries),
    ]


def checks(records: Sequence[CheckRecord]) -> list[Table]:
    rows = [
        [
            c.name,
            f"{c.registrations:,}",
            size(c.bytes),
            duration(c.seconds),
            *_numbers(summed(c.repeats).count, c.live, c.leaks),
        ]
        for c in records
    ]
    header = ["library", "registered", "bytes", "time", "repeats", "left", "leaks"]
    gaps = [
        [c.name, f"{times:,}", reason]
        for c in records
        for reason, times in sorted(c.unwatched.items(), key=lambda item: -item[1])[:TOP]
    ]
    return [
        Table("The program's own registrations", header, rows),
        Table("Where a change could have gone unseen", ["library", "times", "why"], gaps, (1,)),
    ]


def _histogram(sizes: dict[str, int]) -> str:
    buckets = sorted((int(key), n) for key, n in sizes.items() if key.isdecimal() and len(key) < 21)
    return ", ".join(f"{size(bucket)}: {times:,}" for bucket, times in buckets)


def causes(caches: Sequence[CacheRecord], registries: Sequence[RegistryRecord]) -> Table:
    found = by_cause(caches, registries)
    whole = sum(cause.seconds for cause in found)
    rows = [
        [name, f"{misses:,}", duration(seconds), percent(seconds, whole)]
        for name, misses, seconds in found
    ]
    return Table("Misses by cause", ["cause", "misses", "time", "share"], rows)


def holders(registries: Sequence[RegistryRecord]) -> Table:
    found = []
    for registry in registries:
        wrappers = registry_wrappers(registry)
        for stack, held in registry.holders.items():
            found.append((held, registry.name, wrappers.describe(stack)[1] or "-"))
    found.sort(key=lambda row: -row[0].bytes)
    rows = [
        [name, f"{held.leases:,}", size(held.bytes), duration(held.oldest_seconds), words]
        for held, name, words in found[:TOP]
    ]
    header = ["registry", "leases", "bytes", "oldest", "registered at"]
    return Table("Leases not released", header, rows, (1, 2, 3))


def sites(caches: Sequence[CacheRecord], registries: Sequence[RegistryRecord]) -> Table:
    sums: dict[tuple[str, str], Cost] = defaultdict(Cost)

    def add(what: str, words: str, misses: int, seconds: float) -> None:
        sums[what, words].count += misses
        sums[what, words].seconds += seconds

    for cache in caches:
        wrappers = Wrappers(cache.callers)
        for stack, site in cache.callers.items():
            what = "detect, UNKNOWN" if site.unknown else "detect"
            add(what, wrappers.describe(stack)[1], site.misses, site.seconds)
    for registry in registries:
        wrappers = registry_wrappers(registry)
        for cause, costs in registry.callers.items():
            for stack, cost in costs.items():
                add(cause, wrappers.describe(stack)[1], cost.count, cost.seconds)
    found = sorted(sums.items(), key=lambda item: (-item[1].seconds, item[0]))
    rows = [[f"{cost.count:,}", duration(cost.seconds), *key] for key, cost in found[:TOP]]
    return Table("Callers of misses", ["misses", "time", "cause", "caller"], rows, (0, 1))


def outliers(found: Findings) -> list[str]:
    """One sentence for each cause that sets ranks apart."""
    groups: dict[int, list[Rank]] = defaultdict(list)
    for outlier in found.outliers:
        groups[outlier.advice].append(outlier.rank)
    sentences = []
    for number, group in sorted(groups.items())[:_LONGEST_LIST]:
        advice = found.advice[number - 1]
        each = "up to " if len(group) > 1 else ""
        loss = (
            f"pinned {each}{size(max(map(held_bytes, group)))}"
            if advice.bytes
            else f"lost {each}{duration(max(rank.seconds_lost for rank in group))}"
        )
        sentences.append(f"{name_ranks(group)} {loss} ({advice.kind}): see advice {number}.")
    return sentences


def plugins(dumps: Sequence[Dump]) -> Table:
    states: Counter[tuple[str, str, str, str]] = Counter()
    for dump in dumps:
        found = (p for cache in dump.caches for p in cache.plugins)
        states.update(
            {(p.kind, p.name, "on" if p.active else "off", p.reason or "") for p in found}
        )
        paths = {path for cache in dump.caches for path in cache.unheard_libraries}
        why = "makes its own memory system calls, which the hooks do not hear"
        states.update({("library", os.path.basename(p), "unheard", f"{p} {why}") for p in paths})
    rows = [
        [f"{kind} {name}", state, f"{processes:,}", reason]
        for (kind, name, state, reason), processes in sorted(states.items())
    ]
    if len(dumps) == 1:
        rows = [[name, state, reason] for name, state, _, reason in rows]
        return Table("Drivers and sources", ["name", "state", "why"], rows, ())
    return Table("Drivers and sources", ["name", "state", "processes", "why"], rows, (2,))


def ranks(job: Job) -> Table:
    rows = [
        [
            rank.label,
            rank.dumps[0].process.host,
            duration(rank.seconds_lost),
            hit_rate(total(rank.caches)),
            hit_rate(total(rank.registries)),
            size(sum(r.peak_bytes for r in rank.registries)),
        ]
        for rank in job.ranks[:TOP]
    ]
    header = ["who", "host", "lost", "cache hit rate", "registry hit rate", "peak pinned"]
    return Table("Most time lost", header, rows, (2, 3, 4, 5))


def headline(job: Job) -> str:
    numbered = sum(rank.number is not None for rank in job.ranks)
    hosts = len({dump.process.host for dump in job.dumps})
    among = f" of {count(numbered, 'rank')}" if numbered else ""
    return f"{count(len(job.dumps), 'process', 'processes')}{among} on {count(hosts, 'host')}"


def superseded(job: Job) -> str:
    if not job.superseded:
        return ""
    return f"Left out: {count(job.superseded, 'earlier dump')} of the same processes."


def missing(job: Job) -> str:
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in job.missing)
