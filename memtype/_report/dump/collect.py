"""Takes a dump of this process."""

import heapq
import itertools
import os
import resource
import sys
import time
from collections.abc import Sequence
from typing import Any

import memtype
from memtype import Cache, MemInfo, _instances
from memtype._report.analysis.merge import add
from memtype._report.dump.decode import decode
from memtype._report.dump.difference import since
from memtype._report.dump.launcher import placement
from memtype._report.dump.schema import (
    CacheRecord,
    Dump,
    HeapRecord,
    Process,
    RegistryRecord,
    Sample,
    Span,
    total,
)

RECORDS: dict[str, Any] = {"cache": CacheRecord, "registry": RegistryRecord, "heap": HeapRecord}
SPANS = 96
# Listing a range takes about a microsecond with the GIL held. So above this many ranges, only the
# final dump includes a cache's map of its ranges.
_QUICK_RANGES = 2000
_MOST_RANGES = 1 << 20


def snapshot(*, thorough: bool = False) -> Dump:
    records: dict[str, list[Any]] = {kind: [] for kind in _instances.KINDS}
    for group in _instances.groups():
        if record := _group_record(group, _MOST_RANGES if thorough else _QUICK_RANGES):
            records[group.kind].append(record)
    return Dump(
        process=process(),
        caches=records["cache"],
        registries=records["registry"],
        heaps=records["heap"],
    )


def sample(dump: Dump) -> Sample:
    caches, registries = total(dump.caches), total(dump.registries)
    return Sample(
        uptime=dump.process.uptime,
        cache_hits=caches.hits,
        cache_misses=caches.misses,
        registry_hits=registries.hits,
        registry_misses=registries.misses,
        seconds_lost=dump.seconds_lost,
        registered_bytes=sum(r.bytes for r in dump.registries),
        held_bytes=sum(r.held_bytes for r in dump.registries),
    )


def _group_record(group: _instances.Group, max_ranges: int) -> Any:
    parts = [_record(entry, max_ranges) for entry in list(group.members)]
    # The group's true peak is not known. Add up the peaks of the open members and, separately, of
    # the closed members. The larger sum serves as an estimate.
    peaks = [
        sum(getattr(part, "peak_bytes", 0) for part in parts if part.closed is closed)
        for closed in (False, True)
    ]
    if totals := _copied(group.totals):
        totals["reuse"] = [(*row, count) for row, count in totals.get("reuse", {}).items()]
        parts.append(_decoded(group.kind, {"hits": 0, "misses": 0, **totals, "closed": True}))
        peaks.append(totals.get("peak_bytes", 0))
    if not parts:  # another thread has just moved the group's last member into the totals
        return None
    record = add(parts)
    record.name, record.made_at = decode(str, group.name), decode(str, group.made_at)
    if isinstance(record, RegistryRecord):
        record.peak_bytes = max(record.bytes, *peaks)
    elif isinstance(record, CacheRecord):
        record.map = next((part.map for part in parts if part.map), [])
    return record


def _record(entry: _instances.Entry, max_ranges: int) -> Any:
    owner = entry.owner()
    fields = since(entry.read(), entry.inherited, keep=["ranges"]).as_dict()
    fields.update(closed=entry.ended, plugins=[status._asdict() for status in entry.status()])
    record = _decoded(entry.kind, fields)
    if isinstance(owner, Cache) and record.ranges <= max_ranges:
        record.map = spans(owner.ranges())
    return record


def _copied(table: dict[Any, Any]) -> dict[Any, Any]:
    """A deep copy that is safe while other threads change the table: `dict.copy` is atomic."""
    return {k: _copied(v) if isinstance(v, dict) else v for k, v in table.copy().items()}


def _decoded(kind: str, fields: dict[str, Any]) -> Any:
    reuse = [
        {"regions": regions, "bytes": nbytes, "count": count}
        for regions, nbytes, count in fields.get("reuse", ())
    ]
    return decode(RECORDS[kind], {**fields, "name": "", "reuse": reuse})


def spans(ranges: Sequence[MemInfo]) -> list[Span]:
    """Groups ranges into at most SPANS spans.

    Spans are split first where the memory type changes, and then at the widest gaps.
    """
    if not ranges:
        return []
    breaks = [
        (a.type is not b.type, b.base - a.base - a.size, index)
        for index, (a, b) in enumerate(itertools.pairwise(ranges), 1)
    ]
    cuts = sorted(index for *_, index in heapq.nlargest(SPANS - 1, breaks))
    result = []
    for first, end in itertools.pairwise([0, *cuts, len(ranges)]):
        group = ranges[first:end]
        types = {info.type for info in group}
        result.append(
            Span(
                type=types.pop().name if len(types) == 1 else "MIXED",
                start=group[0].base,
                end=group[-1].base + group[-1].size,
                ranges=len(group),
                bytes=sum(info.size for info in group),
            )
        )
    return result


def process() -> Process:
    rank, world_size = placement()
    memlock = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    fields = {
        "host": os.uname().nodename,
        "pid": os.getpid(),
        "rank": rank,
        "world_size": world_size,
        # Leave out the arguments: they may hold secrets, and dumps get passed around.
        "command": "".join(sys.argv[:1]),
        "time": time.time(),
        "uptime": _uptime(),
        "memlock_limit": None if memlock < 0 else memlock,
        "memtype_version": memtype.__version__,
    }
    return decode(Process, fields)


def _uptime() -> float:
    try:
        with open("/proc/self/stat", "rb") as file:
            ticks = int(file.read().rpartition(b")")[2].split()[19])
    except OSError:
        return 0.0
    return max(time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"), 0.0)
