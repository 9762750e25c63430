"""The stored form of a dump.

Every later release must read these files. So a field is never renamed or given a new meaning, and a
new field has a default. VERSION rises only for a change that an older reader would misread.

A dump is one JSON object, laid out as `Dump` below. Readers should ignore keys that they do not
know. The counters are those of `stats()`. `process.time` is Unix time, `uptime` is in seconds, and
`command` has no arguments. `history` has up to 120 evenly spaced samples. A cache's `map` has up to
96 spans, and is empty in timer and signal dumps if the cache has more than 2,000 ranges. Objects
with the same name share one record, and so do unnamed objects that the same call made. When more
than 1,000 names have no objects left, the oldest are added up under the name "(others)".

A call stack is text: its frames are `file:line`, joined with " <- ", the innermost first. A frame
that only passes its arguments on ends in " (wrapper)".
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

FORMAT = "memtype-dump"
VERSION = 1


@dataclass(kw_only=True)
class Process:
    host: str
    pid: int
    rank: int | None = None
    world_size: int | None = None
    command: str = ""
    time: float
    uptime: float
    memlock_limit: int | None = None
    memtype_version: str = ""
    run: str = ""
    exiting: bool = False
    """Whether the program had finished."""


@dataclass(kw_only=True)
class Lookups:
    hits: int = 0
    misses: int = 0


@dataclass(kw_only=True)
class Site:
    misses: int = 0
    unknown: int = 0
    seconds: float = 0.0


@dataclass(kw_only=True)
class Cost:
    """Some misses, the time that they took, and the bytes that they registered."""

    count: int = 0
    seconds: float = 0.0
    bytes: int = 0


@dataclass(kw_only=True)
class Held:
    """Leases that were not released, and the bytes of their regions.

    The time since the oldest lease was acquired is cut into eight periods. `periods` counts those
    in which any of these leases was acquired. A leak keeps adding leases, so it has a high count.
    Buffers that are acquired together and held on purpose have a low one.
    """

    leases: int = 0
    bytes: int = 0
    oldest_seconds: float = 0.0
    periods: int = 0


@dataclass(kw_only=True)
class Plugin:
    """A driver or a source. If it is not running, `reason` says why."""

    kind: str
    name: str
    active: bool
    reason: str | None = None


@dataclass(kw_only=True)
class Span:
    """Neighbouring ranges of one type, between `start` and `end`. `bytes` excludes the gaps."""

    type: str
    start: int
    end: int
    ranges: int
    bytes: int


@dataclass(kw_only=True)
class Reuse:
    """`count` misses would have been hits with limits of `regions` and `bytes`."""

    regions: int
    bytes: int
    count: int


@dataclass(kw_only=True)
class Sample:
    """The process's totals at one moment."""

    uptime: float
    cache_hits: int
    cache_misses: int
    registry_hits: int
    registry_misses: int
    seconds_lost: float = 0.0
    registered_bytes: int = 0
    held_bytes: int = 0


@dataclass(kw_only=True)
class Record:
    name: str
    closed: bool = False
    instances: int = 1
    """How many objects the record adds up."""
    made_at: str = ""
    """The call stack that made the newest of those objects."""


@dataclass(kw_only=True)
class LookupRecord(Record):
    hits: int
    misses: int
    evictions: int = 0
    by_type: dict[str, Lookups] = field(default_factory=dict)
    by_driver: dict[str, Lookups] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)


@dataclass(kw_only=True)
class CacheRecord(LookupRecord):
    hints: int = 0
    checks: int = 0
    stale: int = 0
    unknown: int = 0
    driver_calls: int = 0
    allocations: int = 0
    frees: int = 0
    ranges: int = 0
    slow_seconds: float = 0.0
    uncached: dict[str, int] = field(default_factory=dict)
    callers: dict[str, Site] = field(default_factory=dict)
    """Misses by call stack."""
    sites: dict[str, Site] = field(default_factory=dict)
    """Misses by innermost frame. Some older dumps have this in place of `callers`."""
    unheard_libraries: list[str] = field(default_factory=list)
    """Loaded libraries that make their own memory system calls, unseen by the hooks in libc."""
    plugins: list[Plugin] = field(default_factory=list)
    map: list[Span] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.callers = self.callers or self.sites


@dataclass(kw_only=True)
class RegistryRecord(LookupRecord):
    registrations: int = 0
    deregistrations: int = 0
    merges: int = 0
    invalidations: int = 0
    uncached: int = 0
    regions: int = 0
    bytes: int = 0
    max_regions: int = 0
    max_bytes: int = 0
    registrar_seconds: float = 0.0
    uncached_reasons: dict[str, int] = field(default_factory=dict)
    reuse: list[Reuse] = field(default_factory=list)
    miss_seconds: float = 0.0
    """The time in misses and deregistrations. It excludes lookups, which the cache counts."""
    peak_bytes: int = 0
    leases: int = 0
    held_bytes: int = 0
    oldest_lease_seconds: float = 0.0
    causes: dict[str, Cost] = field(default_factory=dict)
    """Misses by cause. They add up to `misses` and `miss_seconds`."""
    callers: dict[str, dict[str, Cost]] = field(default_factory=dict)
    """Misses by cause, and then by call stack."""
    holders: dict[str, Held] = field(default_factory=dict)
    """Unreleased leases by call stack. An unknown stack is the empty string."""
    waits: int = 0
    wait_seconds: float = 0.0
    default_wait_seconds: float = 0.0
    """The part of `wait_seconds` spent in calls with `wait=True`, on the current stream."""
    copied_bytes: int = 0

    def __post_init__(self) -> None:
        self.peak_bytes = max(self.peak_bytes, self.bytes)
        if self.misses and not self.causes:
            self._estimate_causes()

    def _estimate_causes(self) -> None:
        """Estimates the causes for an older dump, which has none and times only the registrar."""
        self.miss_seconds = self.miss_seconds or self.registrar_seconds
        remote = sum(n for why, n in self.uncached_reasons.items() if "remote" in why)
        bounds = {
            "remote": remote,
            "uncached": sum(self.uncached_reasons.values()) - remote,
            "evicted": sum(row.count for row in self.reuse),
            "freed": self.invalidations,
            "merged": self.merges,
            "first use": self.misses,
        }
        self.causes = estimate_causes(self.misses, self.miss_seconds, bounds)


@dataclass(kw_only=True)
class HeapRecord(Record):
    chunks: int = 0
    mapped_bytes: int = 0
    used_bytes: int = 0
    pending_bytes: int = 0
    allocations: int = 0
    frees: int = 0
    driver_calls: int = 0
    backend_seconds: float = 0.0
    sizes: dict[str, int] = field(default_factory=dict)


@dataclass(kw_only=True)
class Finding:
    """A registration that outlasted its pages, and how often the same thing happened.

    The kinds "used" and "replaced" are errors. "freed first" and "leaked" are notes.
    """

    kind: str
    memory: str = ""
    change: str = ""
    registered: str = ""
    """The call stack that made the registration. `used` is the call stack that used it."""
    used: str = ""
    count: int = 1

    @property
    def is_error(self) -> bool:
        return self.kind in ("used", "replaced")

    @property
    def key(self) -> tuple[str, str, str]:
        return self.kind, self.registered, self.used


@dataclass(kw_only=True)
class CheckRecord(Record):
    """What `memtype run --check` saw of the registrations that a program made with one library."""

    registrations: int = 0
    deregistrations: int = 0
    bytes: int = 0
    seconds: float = 0.0
    """The time in registering and deregistering."""
    live: int = 0
    live_bytes: int = 0
    leaks: int = 0
    """Registrations whose memory has gone, and that were not deregistered."""
    leaked_bytes: int = 0
    repeats: dict[str, Cost] = field(default_factory=dict)
    """Registrations of a range that had been registered before, on the same pages.

    This field and the next two are keyed by call stack.
    """
    joinable: dict[str, Cost] = field(default_factory=dict)
    """Registrations that are adjacent to another in memory, and so could have been joined to it.

    Joining would save only a call's fixed cost, so each is charged the time of the quickest
    registration.
    """
    cold: dict[str, Cost] = field(default_factory=dict)
    """Large registrations that had to fault their pages in."""
    unwatched: dict[str, int] = field(default_factory=dict)
    """How often the checker could have missed a change to registered pages, by reason."""
    findings: list[Finding] = field(default_factory=list)


@dataclass(kw_only=True)
class Dump:
    format: str = FORMAT
    version: int = VERSION
    process: Process
    caches: list[CacheRecord]
    registries: list[RegistryRecord]
    heaps: list[HeapRecord]
    checks: list[CheckRecord] = field(default_factory=list)
    history: list[Sample] = field(default_factory=list)

    @property
    def seconds_lost(self) -> float:
        """The time that hits would have saved: the misses of caches and registries."""
        return sum(c.slow_seconds for c in self.caches) + sum(
            r.miss_seconds for r in self.registries
        )


def total(records: Sequence[LookupRecord]) -> Lookups:
    return Lookups(hits=sum(r.hits for r in records), misses=sum(r.misses for r in records))


def estimate_causes(misses: int, seconds: float, bounds: dict[str, int]) -> dict[str, Cost]:
    """Assigns the misses to the causes in order, each up to its bound. All misses cost the same."""
    causes, left = {}, misses
    for cause, at_most in bounds.items():
        if count := min(at_most, left):
            causes[cause] = Cost(count=count, seconds=seconds * count / misses)
            left -= count
    return causes
