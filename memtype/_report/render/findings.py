"""The findings of `memtype run --check`, in words that the terminal and the page share."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from memtype._callers import CALLED_FROM
from memtype._report.analysis.merge import Job, Rank
from memtype._report.analysis.outliers import name_ranks
from memtype._report.dump import launcher
from memtype._report.dump.schema import Finding
from memtype._report.units import count, plain

_TITLES = {
    "used": "a transfer used a stale registration",
    "replaced": "new pages lie under a stale registration",
    "freed first": "memory was freed before it was deregistered",
    "leaked": "memory was freed and never deregistered",
}
_CURE = (
    "Deregister it before its pages go, then register the new ones and tell its peers. "
    "In a cache, test memtype.guard(buffer).valid, or use a registry.Registry."
)
_CURE_FOR_PINS = (
    "Unpin it before its memory is freed, and hold the buffer until then. A GPU's copies at this "
    "address use the old pages."
)


class Described(NamedTuple):
    is_error: bool
    title: str
    rows: list[tuple[str, list[str]]]
    """Each row is a label and its lines of text."""


def describe(library: str, finding: Finding, who: str) -> Described:
    def frames(stack: str) -> list[str]:
        first, *outer = stack.split(CALLED_FROM)
        return [first, *(f"called from {frame}" for frame in outer)]

    about = [library, who, count(finding.count, "time") if finding.count > 1 else ""]
    cure = _CURE_FOR_PINS if library == "host pins" else _CURE
    rows = [
        ("memory", [finding.memory]),
        ("registered", frames(finding.registered)),
        ("its pages", [finding.change]),
        ("used", frames(finding.used)),
        ("cure", [cure if finding.is_error else ""]),
    ]
    return Described(
        finding.is_error,
        f"{'error' if finding.is_error else 'note'}: {_TITLES.get(finding.kind, finding.kind)} "
        f"({', '.join(filter(None, about))})",
        [(label, lines) for label, lines in rows if lines[0]],
    )


def of_job(job: Job) -> list[Described]:
    """Each finding once, with the ranks that had it. Errors come first, then the most frequent."""
    ranks: dict[tuple[str, ...], list[Rank]] = defaultdict(list)
    for rank in job.ranks:
        for check in rank.checks:
            for finding in check.findings:
                ranks[check.name, *finding.key].append(rank)
    found = [(check.name, finding) for check in job.checks for finding in check.findings]
    found.sort(key=lambda pair: (not pair[1].is_error, -pair[1].count))
    return [
        describe(name, f, name_ranks(ranks[name, *f.key]) if len(job.ranks) > 1 else "")
        for name, f in found
    ]


def verdict(job: Job) -> str:
    findings = [finding for check in job.checks for finding in check.findings]
    errors = sum(finding.is_error for finding in findings)
    registrations = sum(check.registrations for check in job.checks)
    return (
        f"{count(errors, 'error')} and {count(len(findings) - errors, 'note')} in "
        f"{count(registrations, 'registration')}"
    )


def as_text(described: Described, prefix: str = "") -> str:
    lines = [plain(prefix + described.title)]
    for label, texts in described.rows:
        for text in _sentences(texts) if label == "cure" else texts:
            lines.append(f"  {label:<12}{plain(text)}")
            label = ""
    return "\n".join(lines)


def in_brief(described: Described) -> str:
    """A short form of a finding, without the outer call frames or the remedy."""
    rows = [
        (label, lines[:1]) for label, lines in described.rows if label in ("registered", "used")
    ]
    return as_text(described._replace(rows=rows))


def _sentences(texts: Iterable[str]) -> list[str]:
    return [line for text in texts for line in text.replace(". ", ".\n").splitlines()]


def error_notice(library: str, finding: Finding) -> str:
    """What a process prints when it finds an error."""
    return as_text(describe(library, finding, launcher.who()), "memtype: ") + "\n"
