"""Many processes' dumps as one job: totals by name, and the ranks."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from memtype._report.dump.schema import (
    CacheRecord,
    CheckRecord,
    Dump,
    HeapRecord,
    Record,
    RegistryRecord,
    Reuse,
)

R = TypeVar("R", bound=Record)


@dataclass
class Rank:
    """A rank with its child processes, or one process that no launcher gave a rank."""

    label: str
    number: int | None
    dumps: list[Dump]
    caches: list[CacheRecord]
    registries: list[RegistryRecord]
    checks: list[CheckRecord]
    seconds_lost: float


@dataclass
class Job:
    dumps: list[Dump]
    superseded: int
    caches: list[CacheRecord]
    registries: list[RegistryRecord]
    heaps: list[HeapRecord]
    checks: list[CheckRecord]
    ranks: list[Rank]
    """Most seconds lost first."""
    missing: list[tuple[int, int]]
    """Each range of ranks that has no dump, as (first, last)."""

    @property
    def is_only_checked(self) -> bool:
        """Whether the job ran under `--check` and did not itself use memtype."""
        return bool(self.checks) and not (self.caches or self.registries or self.heaps)


def merge(dumps: Sequence[Dump]) -> Job:
    # Counters are running totals, so two dumps of one process must not be added.
    newest = {
        (d.process.host, d.process.pid, d.process.rank): d
        for d in sorted(dumps, key=lambda d: d.process.time)
    }
    kept = list(newest.values())
    return Job(
        dumps=kept,
        superseded=len(dumps) - len(kept),
        caches=combine(c for d in kept for c in d.caches),
        registries=combine(r for d in kept for r in d.registries),
        heaps=combine(h for d in kept for h in d.heaps),
        checks=combine(c for d in kept for c in d.checks),
        ranks=_ranks(kept),
        missing=_missing(kept),
    )


def combine(records: Iterable[R]) -> list[R]:
    """One record for each name."""
    named = defaultdict(list)
    for record in records:
        named[record.name].append(record)
    return [add(group) for group in named.values()]


def add(values: list[Any], name: str = "") -> Any:
    """The sum of records, tables or numbers of one kind; `name` is the field that holds them."""
    first = values[0]
    if len(values) == 1 or first is None:
        return first
    if isinstance(first, str):
        return next(filter(None, values), "")
    if name == "closed":
        return all(values)
    if name.startswith("oldest_") or name == "periods":
        return max(values)
    if isinstance(first, int | float):
        return sum(values)
    if name == "reuse":
        counts: Counter[tuple[int, int]] = Counter()
        for row in (row for rows in values for row in rows):
            counts[row.regions, row.bytes] += row.count
        return [Reuse(regions=r, bytes=b, count=n) for (r, b), n in sorted(counts.items())]
    if name == "plugins":
        return list({(p.kind, p.name, p.active, p.reason): p for v in values for p in v}.values())
    if name == "findings":
        same = defaultdict(list)
        for finding in (finding for findings in values for finding in findings):
            same[finding.key].append(finding)
        return [add(group) for group in same.values()]
    if name == "unheard_libraries":
        return sorted({path for paths in values for path in paths})
    if name == "map":
        return []  # Addresses mean nothing outside their process.
    if isinstance(first, dict):
        keyed = defaultdict(list)
        for table in values:
            for key, value in table.items():
                keyed[key].append(value)
        return {key: add(group) for key, group in keyed.items()}
    names = [f.name for f in dataclasses.fields(first)]
    result = type(first)(**{n: add([getattr(v, n) for v in values], n) for n in names})
    if isinstance(result, RegistryRecord):
        # Processes may have different limits. Report the lowest limit among the processes that had
        # to evict.
        tight = [v for v in values if v.reuse] or values
        result.max_regions = min(v.max_regions for v in tight)
        result.max_bytes = min(v.max_bytes for v in tight)
    return result


def _ranks(dumps: list[Dump]) -> list[Rank]:
    groups = defaultdict(list)
    for dump in dumps:
        p = dump.process
        groups[f"pid {p.pid} on {p.host}" if p.rank is None else f"rank {p.rank}"].append(dump)
    ranks = [
        Rank(
            label,
            group[0].process.rank,
            group,
            combine(c for d in group for c in d.caches),
            combine(r for d in group for r in d.registries),
            combine(c for d in group for c in d.checks),
            sum(d.seconds_lost for d in group),
        )
        for label, group in groups.items()
    ]
    return sorted(ranks, key=lambda rank: (-rank.seconds_lost, rank.number or 0))


def _missing(dumps: list[Dump]) -> list[tuple[int, int]]:
    present = sorted({d.process.rank for d in dumps if d.process.rank is not None})
    if not present:
        return []
    end = max(present[-1] + 1, *(d.process.world_size or 0 for d in dumps))
    return [
        (before + 1, after - 1)
        for before, after in zip([-1, *present], [*present, end], strict=True)
        if after - before > 1
    ]
