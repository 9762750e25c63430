"""Dumps and jobs as text for a terminal."""

import shutil
import textwrap
from collections.abc import Iterable, Sequence

from memtype._report.analysis.advice import Advice
from memtype._report.analysis.merge import Job, merge
from memtype._report.analysis.outliers import Findings, findings, median_loss
from memtype._report.dump.schema import CacheRecord, Dump, HeapRecord, RegistryRecord
from memtype._report.render import findings as checked
from memtype._report.render import tables
from memtype._report.render.tables import Table
from memtype._report.units import duration, plain, size

_WIDEST_CELL = 100


def wrap(text: str, first: str = "", rest: str | None = None) -> str:
    return textwrap.fill(
        plain(text),
        max(len(first) + 40, min(shutil.get_terminal_size((100, 0)).columns, 120)),
        initial_indent=first,
        subsequent_indent=" " * len(first) if rest is None else rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _clipped(cell: str) -> str:
    return cell if len(cell) <= _WIDEST_CELL else cell[: _WIDEST_CELL - 3] + "..."


def grid(table: Table) -> str:
    # One long cell would widen every row, so cells are cut short. The last cell of a row is not
    # padded, so it may be longer.
    rows = [
        [*(_clipped(plain(cell)) for cell in row[:-1]), plain(row[-1])]
        for row in [table.header, *table.rows]
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    if len(widths) - 1 not in table.numeric:
        widths[-1] = 0
    lines = [table.title]
    for row in rows:
        *cells, last = (
            cell.rjust(width) if index in table.numeric else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        head = "  ".join(["", *cells, ""])
        prose = len(cells) not in table.numeric and last.strip()
        lines.append(wrap(prose, head) if prose else (head + last).rstrip())
    return "\n".join(lines)


def _join(blocks: Iterable[str | Table]) -> str:
    parts = (b if isinstance(b, str) else grid(b) if b.rows else "" for b in blocks)
    return "\n\n".join(filter(None, parts)) + "\n"


def counters(
    caches: Sequence[CacheRecord], registries: Sequence[RegistryRecord], heaps: Sequence[HeapRecord]
) -> str:
    return _join(tables.counters(caches, registries, heaps))


def advice_list(advice: Sequence[Advice], title: str = "Advice") -> str:
    lines, (shown, more) = [title], tables.shortened(advice, "smaller cause")
    for number, item in enumerate(shown, 1):
        lines += [wrap(item.problem, f"{number:3}. "), wrap(item.remedy, "     ")]
    if more:
        lines.append(f"  {more}")
    return "\n".join(lines if advice else [title, "  Nothing to change."])


def dump_table(dump: Dump) -> str:
    p = dump.process
    rank = "" if p.rank is None else f", rank {p.rank}"
    limit = "unlimited" if p.memlock_limit is None else size(p.memlock_limit)
    head = f"memtype: pid {p.pid} on {p.host}{rank}, up {duration(p.uptime)}, memlock {limit}"
    return _join([plain(head), *_counts(merge([dump]))])


def _counts(job: Job) -> list[str | Table]:
    return [
        *_checks(job),
        *tables.counters(job.caches, job.registries, job.heaps),
        *tables.details(job.caches, job.registries),
        tables.plugins(job.dumps),
    ]


def job_report(job: Job) -> str:
    found = findings(job)
    # Do not print "Nothing to change" next to the checker's findings.
    advice = advice_list(found.advice) if found.advice or not job.checks else ""
    missing = wrap(tables.missing(job), "Missing ranks: ") if job.missing else ""
    if len(job.dumps) == 1:
        return _join([dump_table(job.dumps[0]).rstrip(), tables.superseded(job), missing, advice])
    return _join(
        [
            f"memtype: {tables.headline(job)}",
            tables.superseded(job),
            *_counts(job),
            *(() if job.is_only_checked else (tables.ranks(job), _outliers(job, found))),
            missing,
            advice,
        ]
    )


def _checks(job: Job, *, brief: bool = False) -> list[str | Table]:
    if not job.checks:
        return []
    shown, more = tables.shortened(checked.of_job(job), "more finding")
    return [
        f"The check found {checked.verdict(job)}.",
        *map(checked.in_brief if brief else checked.as_text, shown),
        more,
        *tables.checks(job.checks),
    ]


def check_report(job: Job, problems: Sequence[str]) -> str:
    """What `memtype run --check` prints once the command has ended."""
    gaps = "\n".join(wrap(problem, "memtype: ") for problem in problems[: tables.TOP])
    if not job.checks:
        nothing = (
            "nothing was checked: no Python process of the command, on this host, registered "
            "memory through NIXL, Mooncake, pyverbs, torch, CuPy or cuda-python"
        )
        return _join([gaps, wrap(nothing, "memtype: ")])
    # Be brief, because each process has already printed its errors in full.
    _, *rest = _checks(job, brief=True)
    verdict = f"the check found {checked.verdict(job)}"
    advice = findings(job).advice
    return "\n" + _join([*rest, advice_list(advice) if advice else "", gaps, f"memtype: {verdict}"])


def _outliers(job: Job, found: Findings) -> str:
    lines = [wrap(words, "  ", "    ") for words in tables.outliers(found)] or ["  None."]
    return "\n".join([f"Outliers (the median rank lost {duration(median_loss(job))})", *lines])
