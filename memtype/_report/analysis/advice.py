"""What to change in one process or rank, worked out from its counters.

A cause of misses gets advice if it is frequent or slow:

- Frequent means at least 10 misses, which make up over 1% of all lookups. For causes that healthy
  programs have too, it means at least 20 misses and over 10%.
- Slow means that the misses cost over 50 ms in all, and over 1% of the process's life. With fewer
  than 10 misses these thresholds rise: 5 misses must cost twice as much. One or two misses never
  get advice.

Ten or more unreleased leases from one caller are a leak if they piled up steadily, or came all at
once and were never released. Publications, and leases that share a few regions, are never a leak.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from memtype._report.analysis.callers import Wrappers
from memtype._report.analysis.causes import cache_causes
from memtype._report.dump.schema import (
    CacheRecord,
    Cost,
    Held,
    LookupRecord,
    RegistryRecord,
    Site,
    total,
)
from memtype._report.units import count, duration, percent, size

# Every program misses a few times as it warms up. Fewer misses than this get advice only if slow.
FEW = 10
_NOTICEABLE_SECONDS = 0.05
_SITES = 5
_MANY_CHECKS = 1_000_000
_HOST_SOURCES = ("libc", "userfaultfd")
# To rank a leak against advice about time, this many pinned bytes count as one second.
_BYTES_A_SECOND = 64 << 20
# The fixed cost of one registration is taken to equal the cost of pinning this many bytes.
_BYTES_A_CALL = 64 << 10
# The time since the oldest unreleased lease was acquired is cut into eight periods (`schema.Held`).
# Leases count as piling up if at least _PILING_PERIODS of those periods added a lease, and the
# oldest lease is at least _PILING_SECONDS old.
_PILING_PERIODS, _PILING_SECONDS = 5, 0.25
# If even the oldest lease is younger than this, it is too early to tell whether they are piling up.
_YOUNG_SECONDS = 1.0
# If the average wait for the GPU is shorter than this, it gets no advice. The remedy would be to
# record a GPU event, and that would take as long as the wait.
_LONG_WAIT_SECONDS = 100e-6
_KEEP = "Call Registry.keep() on buffers whose pages stay, or take them from a Heap."
_REUSE = (
    "Allocate once and reuse the buffer, or take it from a Heap, which keeps its chunks mapped."
)


@dataclass(frozen=True)
class Advice:
    kind: str
    subject: str
    count: int
    seconds: float
    problem: str
    remedy: str
    bytes: int = 0
    """The bytes that leases pin."""
    site: str = ""
    """The `file:line` that is most to blame, if it is known."""
    ranks: tuple[str, ...] = ()
    """In a job's advice, the labels of the ranks that it is for."""

    @property
    def key(self) -> tuple[str, str, str]:
        return self.kind, self.subject, self.site

    @property
    def weight(self) -> float:
        return self.seconds + self.bytes / _BYTES_A_SECOND


def advise(
    caches: Sequence[CacheRecord],
    registries: Sequence[RegistryRecord],
    *,
    uptime: float = 0.0,
    holds_too_much: bool = False,
    exiting: bool = False,
) -> list[Advice]:
    """Advice for one process or rank, the costliest first.

    The longer the `uptime`, the more a rare cause must cost to get advice. `holds_too_much` says
    that other ranks hold far less, so old leases count as a leak even if they are not piling up.
    `exiting` says that the program has finished, so it will release no more leases.
    """
    noticeable = noticeable_seconds(uptime)
    found = list(_short_lived(registries))
    remade = {advice.subject for advice in found}
    for registry in registries:
        adviser = _RegistryAdviser(registry, noticeable)
        found += adviser.leaks(holds_too_much, exiting or registry.closed)
        if registry.made_at not in remade:  # else the "short-lived" advice covers its misses
            found += adviser.advise(
                has_leaks=any(a.key[:2] == ("held", registry.name) for a in found)
            )
    # New memory also misses in the cache. If a registry's advice mentions it, the cache's advice
    # need not repeat that.
    new_memory_is_named = any(
        advice.kind in ("freed", "first use", "held", "short-lived") for advice in found
    )
    for cache in caches:
        found += _CacheAdviser(cache, noticeable).advise(new_memory_is_named)
    return costliest(found)


def noticeable_seconds(uptime: float) -> float:
    return max(_NOTICEABLE_SECONDS, uptime / 100)


def costliest(advice: Sequence[Advice]) -> list[Advice]:
    return sorted(advice, key=lambda a: (-a.weight, -a.count, a.key))


def predicted_hits(registry: RegistryRecord, regions: int, nbytes: int) -> int:
    """The hits that the same run would have had with these larger limits."""
    saved = sum(r.count for r in registry.reuse if r.regions <= regions and r.bytes <= nbytes)
    return registry.hits + min(saved, registry.misses)


def registry_wrappers(registry: RegistryRecord) -> Wrappers:
    return Wrappers(stack for stacks in registry.callers.values() for stack in stacks)


def _short_lived(registries: Sequence[RegistryRecord]) -> Iterator[Advice]:
    """Finds the calls that make many registries, each closed before its caching pays off."""
    by_maker = defaultdict(list)
    for registry in registries:
        by_maker[registry.made_at].append(registry)
    for stack, records in by_maker.items():
        made, lookups = sum(r.instances for r in records), total(records)
        ended = made - sum(not r.closed for r in records)
        if stack and ended >= FEW and lookups.misses >= FEW and lookups.misses * 10 > lookups.hits:
            site, words = Wrappers([stack]).describe(stack)
            seconds = sum(r.miss_seconds for r in records)
            problem = (
                f"Registry '{records[0].name}' was made {made:,} times, at {words}. Each began "
                f"empty, so {lookups.misses:,} of {lookups.hits + lookups.misses:,} acquires "
                f"missed, which cost {duration(seconds)}."
            )
            remedy = (
                "Make one Registry for each registrar at start-up, and use it for every request."
            )
            yield Advice("short-lived", stack, lookups.misses, seconds, problem, remedy, site=site)


def _part(cost: Cost, times: int) -> Cost:
    return Cost(count=times, seconds=cost.seconds * min(times / max(cost.count, 1), 1))


class _Adviser:
    def __init__(self, record: LookupRecord, noticeable: float, wrappers: Wrappers) -> None:
        self.name, self.lookups = record.name, record.hits + record.misses
        self.title = f"{'Cache' if isinstance(record, CacheRecord) else 'Registry'} '{self.name}'"
        self.noticeable, self.wrappers = noticeable, wrappers

    def weights(self, cause: str) -> Mapping[str, float]:
        """How much of the blame for a cause each call stack has."""
        raise NotImplementedError

    def _advice(self, cause: str, cost: Cost, problem: str, remedy: str, why: str = "") -> Advice:
        site, blame = self.blame(self.weights(cause))
        problem = f"{self.title} {problem}, which cost {duration(cost.seconds)}"
        problem += f": {why.removesuffix('.')}." if why else "."
        subject = f"{self.name}: {why}" if why else self.name
        return Advice(cause, subject, cost.count, cost.seconds, problem + blame, remedy, site=site)

    def matters(self, cost: Cost, least: int = FEW, one_in: int = 100) -> bool:
        """Whether misses are frequent, or else slow."""
        frequent = cost.count >= least and cost.count * one_in > self.lookups
        return frequent or (
            cost.count > 2 and cost.seconds * min(cost.count / FEW, 1) > self.noticeable
        )

    def blame(self, weights: Mapping[str, float]) -> tuple[str, str]:
        """Returns the source line most to blame, and a sentence that names it and the next few."""
        callers = self.wrappers.leading(weights)
        if not callers:
            return "", ""
        first, *others = callers
        if first.share > 0.9:
            return first.line, f" The caller is {first.words}."
        shown = [first, *(caller for caller in others[:2] if caller.share >= 0.1)]
        parts = "; ".join(f"{caller.share:.0%} is from {caller.words}" for caller in shown)
        return first.line, f" About {parts}."


class _RegistryAdviser(_Adviser):
    def __init__(self, registry: RegistryRecord, noticeable: float) -> None:
        super().__init__(registry, noticeable, registry_wrappers(registry))
        self.registry = registry

    def advise(self, has_leaks: bool) -> Iterator[Advice]:
        yield from self._too_small()
        yield from self._uncached()
        yield from self._repeated()
        yield from self._side_costs()
        new = self._cost("first use")
        # Misses on new buffers are just warm-up if hits follow, so they get advice only if they
        # outnumber the hits.
        if (
            not has_leaks
            and new.count > max(self.registry.hits, 10 * FEW)
            and new.seconds > self.noticeable
        ):
            problem = f"registered {new.count:,} new buffers and hardly used them again"
            yield self._advice("first use", new, problem, _REUSE)

    def _cost(self, cause: str) -> Cost:
        return self.registry.causes.get(cause, Cost())

    def weights(self, cause: str) -> Mapping[str, float]:
        # Weigh call stacks by the number and size of their misses, not by measured time. Otherwise
        # one call that was pre-empted could shift the blame.
        stacks = self.registry.callers.get(cause, {})
        return {stack: part.bytes + part.count * _BYTES_A_CALL for stack, part in stacks.items()}

    def _is_leak(self, held: Held, holds_too_much: bool, ended: bool) -> bool:
        if held.leases < FEW:
            return False
        # Young leases could just be a deep queue of transfers. But a queue would have drained by
        # the end of the program, and would release most of its leases along the way. So young
        # leases are a leak if the program has ended, or still holds most of those it ever acquired.
        if held.oldest_seconds < _YOUNG_SECONDS and (ended or 2 * held.leases > self.lookups):
            return True
        steady = holds_too_much or held.periods >= _PILING_PERIODS
        return steady and held.oldest_seconds >= _PILING_SECONDS

    def leaks(self, holds_too_much: bool, ended: bool) -> Iterator[Advice]:
        piling = {
            stack: held
            for stack, held in self.registry.holders.items()
            if self._is_leak(held, holds_too_much, ended)
        }
        if not piling:
            return
        leases = sum(held.leases for held in piling.values())
        nbytes = sum(held.bytes for held in piling.values())
        oldest = max(held.oldest_seconds for held in piling.values())
        site, blame = self.blame({stack: held.bytes for stack, held in piling.items()})
        problem = (
            f"{self.title} has {leases:,} leases that were not released, some for "
            f"{duration(oldest)}. They pin {size(nbytes)}, which cannot be evicted.{blame}"
        )
        remedy = (
            "Release each lease when its transfer is over, or use it in a `with` block. A "
            "registration stays cached without one."
        )
        yield Advice("held", self.name, leases, 0.0, problem, remedy, nbytes, site)

    def _too_small(self) -> Iterator[Advice]:
        registry, cost = self.registry, self._cost("evicted")
        if not registry.reuse or not self.matters(cost):
            return
        regions = max(row.regions for row in registry.reuse)
        nbytes = max(row.bytes for row in registry.reuse)
        limits = []
        if regions > registry.max_regions:
            limits.append(f"max_regions={regions} (now {registry.max_regions})")
        if nbytes > registry.max_bytes:
            limits.append(f"max_bytes={nbytes} ({size(nbytes)}; now {size(registry.max_bytes)})")
        if limits:
            remedy = (
                f"With {' and '.join(limits)} its hit rate would be "
                f"{percent(predicted_hits(registry, regions, nbytes), self.lookups)}, "
                f"not {percent(registry.hits, self.lookups)}."
            )
        else:
            remedy = (
                f"It was within its own limits. It needs up to {count(regions, 'region')} and "
                f"{size(nbytes)}: raise the registrar's capacity, or the memlock limit (ulimit -l) "
                "to twice that, since a registry with no max_bytes keeps to half of the limit."
            )
        problem = f"is too small: {cost.count:,} registrations were evicted and needed again"
        yield self._advice("evicted", cost, problem, remedy)

    def _uncached(self) -> Iterator[Advice]:
        for reason, times in self.registry.uncached_reasons.items():
            cost = _part(self._cost("uncached"), times)
            if "remote" not in reason and self.matters(cost):
                problem = f"could not cache {times:,} registrations"
                yield self._advice("uncached", cost, problem, _guard_remedy(reason), reason)
        if self.matters(cost := self._cost("remote")):
            yield self._advice(
                "remote",
                cost,
                f"made {cost.count:,} remote registrations that ended at their last release",
                "Call Registry.publish() once on the pool that they are in, or Registry.keep() on "
                "each buffer. A peer's key then lasts until you release that.",
            )
        if self.matters(cost := self._cost("rights")):
            yield self._advice(
                "rights",
                cost,
                f"made {cost.count:,} registrations inside a publication, because the rights "
                "differ",
                "Ask for no more access than the pool was published with. If peers do need more, "
                "publish that part of it with that access.",
            )

    def _side_costs(self) -> Iterator[Advice]:
        registry, name = self.registry, self.name
        seconds = registry.default_wait_seconds
        if seconds > self.noticeable and seconds >= registry.waits * _LONG_WAIT_SECONDS:
            problem = (
                f"{self.title} waited for the GPU {count(registry.waits, 'time')}, and spent "
                f"{duration(seconds)} on the work queued on the current stream."
            )
            remedy = (
                "If some of that work does not touch the buffer, record an event after the last "
                "kernel that does, and pass wait=event. To do other work meanwhile, poll with "
                "try_acquire()."
            )
            yield Advice("waits", name, registry.waits, seconds, problem, remedy)
        if copied := registry.copied_bytes:
            problem = (
                f"{self.title} turned {size(copied)} of mapped files into private copies, for "
                "good, by registering them."
            )
            remedy = "Map the file shared and read-only, or copy it to a buffer that you reuse."
            yield Advice("copied", name, 1, 0.0, problem, remedy, copied)

    def _repeated(self) -> Iterator[Advice]:
        """Advice on the causes that even a healthy program has now and then.

        They are named only if they are very common or slow.
        """
        for cause, problem, remedy in (
            (
                "freed",
                "registered {} buffers ({} each) in place of ones that were freed or invalidated",
                _REUSE,
            ),
            (
                "dropped",
                "registered {} buffers ({} each) again after a flush(), or after their keep or "
                "publication had ended",
                "Take flush() out of the loop, and hold a keep or a publication for as long as its "
                "buffer is in use.",
            ),
            (
                "merged",
                "made {} registrations ({} each) that replaced smaller ones of the same memory",
                "Acquire all of the buffer once, with the widest access, before its parts.",
            ),
            (
                "failed",
                "failed {} acquires",
                "Read the RegistrationError that the caller catches: it names the cause.",
            ),
        ):
            cost = self._cost(cause)
            if self.matters(cost, 2 * FEW, 10):
                words = problem if cost.bytes else problem.replace(" ({} each)", "")
                words = words.format(f"{cost.count:,}", size(cost.bytes / cost.count))
                yield self._advice(cause, cost, words, remedy)


def _guard_remedy(reason: str) -> str:
    if "bare addresses" in reason:
        return "Pass the array itself to acquire(), in place of its address and length."
    if "its own memory system calls" in reason:
        return (
            "Pass a numpy array or a tensor itself, not its address, since their memory is known "
            f"to come from libc. Or allow userfaultfd. Or else: {_KEEP}"
        )
    if "stamp" in reason:
        return f"{_KEEP} Or record them with Cache.record(), and forget them when they are freed."
    if "source" in reason or any(name in reason for name in _HOST_SOURCES):
        return (
            "Let a host source run: leave MEMTYPE_HOOKS unset, and have `auto` in any list of "
            f"sources; `memtype doctor` tries each. Or else: {_KEEP}"
        )
    return _KEEP


class _CacheAdviser(_Adviser):
    def __init__(self, cache: CacheRecord, noticeable: float) -> None:
        self.cache, self.causes = cache, cache_causes(cache)
        self.stacks = cache.callers
        super().__init__(cache, noticeable, Wrappers(self.stacks))

    def advise(self, new_memory_is_named: bool) -> Iterator[Advice]:
        cache = self.cache
        for reason, times in cache.uncached.items():
            cost = _part(self.causes.get("uncached", Cost()), times)
            if not reason.startswith("no guard") and self.matters(cost):
                remedy = (
                    "Give that driver a stamp() method, or set tracked = True and report its "
                    "allocations and frees. Or pass hint= to detect()."
                    if "stamp" in reason
                    else "Record that memory with Cache.record(), or pass hint= to detect()."
                )
                yield self._advice(
                    "cache uncached", cost, f"could not cache {times:,} answers", remedy, reason
                )
        if self.matters(cost := self.causes.get("evicted", Cost())):
            problem = f"was full and evicted {cost.count:,} ranges"
            yield self._advice(
                "cache evicted", cost, problem, "Raise max_ranges, or MEMTYPE_MAX_RANGES."
            )
        cost = self.causes.get("new memory", Cost())
        frequent = cost.count >= 10 * FEW and 10 * cost.count > self.lookups
        if frequent and cost.seconds > self.noticeable and not new_memory_is_named:
            problem = f"was asked about new memory {cost.count:,} times"
            yield self._advice(
                "cache new memory", cost, problem, "Reuse the buffers, or pass hint= to detect()."
            )
        yield from self._checks()
        yield from costliest(list(self._unknown()))[:_SITES]

    def weights(self, cause: str) -> Mapping[str, float]:
        return {stack: site.misses - site.unknown for stack, site in self.stacks.items()}

    def _checks(self) -> Iterator[Advice]:
        active = {plugin.name for plugin in self.cache.plugins if plugin.active}
        if self.cache.checks < _MANY_CHECKS or "cuda" not in active or "cupti" in active:
            return
        remedy = (
            "Set MEMTYPE_SOURCES=auto,cupti to avoid these calls, unless you profile: cupti locks "
            "profilers out. Without `auto`, host registrations would not be cached."
        )
        if "cuda_ioctl" not in active:
            remedy = (
                f"`memtype doctor` says why cuda_ioctl, which avoids most checks, is off. {remedy}"
            )
        problem = f"{self.title} made {self.cache.checks:,} driver calls to check its hits."
        yield Advice("checks", self.name, self.cache.checks, 0.0, problem, remedy)

    def _unknown(self) -> Iterator[Advice]:
        lines: dict[str, tuple[str, Site]] = {}
        for stack, site in self.stacks.items():
            if site.unknown:
                line, words = self.wrappers.describe(stack)
                _, sums = lines.setdefault(line, (words, Site()))
                sums.misses += site.misses
                sums.unknown += site.unknown
                sums.seconds += site.seconds
        for line, (words, site) in lines.items():
            problem = (
                f"{words} took the slow path {count(site.misses, 'time')} "
                f"({duration(site.seconds)}) and got UNKNOWN {count(site.unknown, 'time')}."
            )
            remedy = "Pass hint= there if the caller knows the memory's type."
            yield Advice(
                "unknown", self.name, site.misses, site.seconds, problem, remedy, site=line
            )
        if not lines and self.matters(cost := self.causes.get("unknown", Cost())):
            remedy = "Pass hint=, or see in `memtype doctor` which driver is absent."
            yield self._advice(
                "cache unknown", cost, f"answered UNKNOWN {cost.count:,} times", remedy
            )
