"""A job's advice, and the ranks that lose far more than the others.

An outlier is a rank that has far more misses or lost time than the median rank, or a rank that has
a leak and holds twice as many bytes as the median rank. Each outlier has a paragraph in the advice.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median_low

from memtype._report.analysis.advice import Advice, advise, costliest
from memtype._report.analysis.causes import by_cause
from memtype._report.analysis.merge import Job, Rank
from memtype._report.analysis.own_registrations import advise_on_checks
from memtype._report.dump.schema import total
from memtype._report.units import duration, size

# An outlier's misses or lost time exceed `_FACTOR` times the median rank's, plus a margin.
_FACTOR = 3
# These are the margins. The one for time is wide, since one pre-emption can cost milliseconds.
_MORE_MISSES = 50
_MORE_SECONDS = 0.05
_MORE_BYTES = 64 << 20
_RUNS_NAMED = 12


@dataclass
class Outlier:
    rank: Rank
    cause: str
    remedy: str
    advice: int
    """Which paragraph of the job's advice explains this outlier. The first is number 1."""


@dataclass
class Findings:
    advice: list[Advice]
    """One paragraph for each cause, with the ranks that have it. The costliest comes first."""
    outliers: list[Outlier]
    """Most seconds lost first."""


def _misses(rank: Rank) -> int:
    return total(rank.caches).misses + total(rank.registries).misses


def held_bytes(rank: Rank) -> int:
    return sum(held.bytes for registry in rank.registries for held in registry.holders.values())


def median_loss(job: Job) -> float:
    return median_low(rank.seconds_lost for rank in job.ranks)


def findings(job: Job) -> Findings:
    usual = _Usual(job)
    groups: dict[tuple[str, str, str], list[tuple[Rank, Advice]]] = defaultdict(list)
    apart = []
    for rank in job.ranks:
        found = usual.advise(rank)
        if reason := usual.what_sets_apart(rank, found):
            apart.append((rank, reason))
            if reason not in found:
                found.append(reason)
        for advice in [*found, *advise_on_checks(rank.checks, _uptime(rank))]:
            groups[advice.key].append((rank, advice))
    paragraphs = costliest([_paragraph(group, len(job.ranks)) for group in groups.values()])
    numbers = {advice.key: number for number, advice in enumerate(paragraphs, 1)}
    return Findings(
        paragraphs, [Outlier(rank, a.problem, a.remedy, numbers[a.key]) for rank, a in apart]
    )


def _uptime(rank: Rank) -> float:
    return max(dump.process.uptime for dump in rank.dumps)


class _Usual:
    """The median rank."""

    def __init__(self, job: Job) -> None:
        self.seconds = median_loss(job)
        self.misses = median_low(map(_misses, job.ranks))
        self.held_bytes = median_low(map(held_bytes, job.ranks))
        # Pick the median rank by misses, not by time. One slow call could otherwise make a rank
        # with a real problem the median.
        typical = next(rank for rank in job.ranks if _misses(rank) == self.misses)
        self.advice = {advice.key: advice for advice in self.advise(typical)}

    def advise(self, rank: Rank) -> list[Advice]:
        too_much = held_bytes(rank) > _FACTOR * self.held_bytes + _MORE_BYTES
        return advise(
            rank.caches,
            rank.registries,
            uptime=_uptime(rank),
            holds_too_much=too_much,
            exiting=all(dump.process.exiting for dump in rank.dumps),
        )

    def what_sets_apart(self, rank: Rank, found: list[Advice]) -> Advice | None:
        """The advice that explains why a rank is an outlier, or None if it is not one."""
        misses, more = _misses(rank), rank.seconds_lost - self.seconds
        margin = max(_MORE_SECONDS, _uptime(rank) / 100)
        many = misses > _FACTOR * self.misses + _MORE_MISSES
        slow = rank.seconds_lost > _FACTOR * self.seconds + margin
        for advice in found:
            if advice.kind == "held":
                if held_bytes(rank) > 2 * self.held_bytes:
                    return advice
                continue
            # Skip a cause that the median rank has about as often, or that is too cheap to explain
            # this rank's loss.
            shared = self.advice.get(advice.key)
            own = not shared or advice.count > 2 * shared.count
            if own and (many or slow) and (not slow or 4 * advice.seconds > more):
                return advice
        if not (slow or (many and more > margin)):
            return None
        if misses > 2 * self.misses:
            cause = max(by_cause(rank.caches, rank.registries), key=lambda c: c.misses).name
            problem = (
                f"It had {misses:,} misses, where the median rank had {self.misses:,}, and lost "
                f"{duration(more)} more. Most were of the cause '{cause}'."
            )
            remedy = "Reuse its buffers, or take them from a Heap."
            return Advice("more misses", cause, misses, more, problem, remedy)
        in_registries = sum(r.miss_seconds for r in rank.registries) > rank.seconds_lost / 2
        subject = "registrations" if in_registries else "drivers"
        problem = (
            f"Its {subject} are slow: {duration(rank.seconds_lost / max(misses, 1))} a miss, "
            f"against {duration(self.seconds / max(self.misses, 1))} on the median rank."
        )
        remedy = (
            "Unless its buffers are larger, look at the load, the NIC and the GPU of "
            f"{rank.dumps[0].process.host}."
        )
        return Advice("slow", subject, misses, more, problem, remedy)


def _paragraph(group: list[tuple[Rank, Advice]], ranks_in_job: int) -> Advice:
    """One Advice for a group of ranks.

    The text comes from the worst rank, because limits and source lines can differ between
    processes.
    """
    worst, advice = max(group, key=lambda pair: pair[1].weight)
    whole = dataclasses.replace(
        advice,
        count=sum(a.count for _, a in group),
        seconds=sum(a.seconds for _, a in group),
        bytes=sum(a.bytes for _, a in group),
        ranks=tuple(rank.label for rank in _in_order(rank for rank, _ in group)),
    )
    if ranks_in_job == 1:
        return whole
    who = name_ranks([rank for rank, _ in group])
    if len(group) > 1:
        cost = (
            size(whole.bytes) if whole.bytes else duration(whole.seconds) if whole.seconds else ""
        )
        who += f"{f', {cost} in all' if cost else ''}. On {worst.label}"
    return dataclasses.replace(whole, problem=f"{who[0].upper()}{who[1:]}: {advice.problem}")


def _in_order(ranks: Iterable[Rank]) -> list[Rank]:
    return sorted(ranks, key=lambda rank: (rank.number is None, rank.number or 0, rank.label))


def name_ranks(ranks: list[Rank]) -> str:
    """A label such as "ranks 0-3, 7"."""
    if len(ranks) == 1:
        return ranks[0].label
    runs: list[list[Rank]] = []
    for rank in _in_order(ranks):
        if runs and rank.number is not None and runs[-1][-1].number == rank.number - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    words = [
        run[0].label
        if run[0].number is None
        else "-".join(dict.fromkeys(str(r.number) for r in (run[0], run[-1])))
        for run in runs[:_RUNS_NAMED]
    ]
    rest = sum(map(len, runs[_RUNS_NAMED:]))
    head = "processes" if runs[0][0].number is None else "ranks"
    return f"{head} {', '.join(words)}" + (f" and {rest:,} more" if rest else "")
