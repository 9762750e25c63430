"""The screen of `memtype top`."""

from collections.abc import Sequence

from memtype._report.analysis.causes import leading_cause
from memtype._report.dump import runs
from memtype._report.dump.schema import Dump, LookupRecord, total
from memtype._report.dump.watch import Watched
from memtype._report.units import count, duration, percent, plain, size

_HEADER = ["rank", "pid", "detect/s", "hit", "acquire/s", "hit", "lost", "pinned", "held", "cause"]
_USUAL_WIDTHS = (4, 5, 8, 6, 9, 6, 5, 7, 7, 9)
"""The minimum width of each column, so that columns do not shift from one refresh to the next."""
_SPARE = (1, 3, 2, 8, 5)
"""The columns that are dropped on a narrow terminal, in that order."""
_NEGLIGIBLE = 0.0005
"""A share of time below this value would be shown as 0.0%."""


def _rate(per_second: float) -> str:
    for suffix, scale in (("", 1), ("k", 1e3), ("M", 1e6)):
        if per_second < 999.5 * scale:
            return f"{per_second / scale:.3g}{suffix}" if per_second >= 1 else f"{per_second:.1g}"
    return f"{per_second / 1e9:.3g}G"


def _lookups(
    now: Sequence[LookupRecord], before: Sequence[LookupRecord], seconds: float
) -> list[str]:
    hits = max(total(now).hits - total(before).hits, 0)
    calls = hits + max(total(now).misses - total(before).misses, 0)
    return [_rate(calls / seconds), percent(hits, calls)]


def _row(now: Dump, before: Dump | None, note: str) -> tuple[float, list[str]]:
    """Returns the share of time that was lost, and the row's cells.

    If there is no earlier dump, the rates are averages since the process started.
    """
    process = now.process
    seconds = max(process.uptime - (before.process.uptime if before else 0), 1e-3)
    lost = max(now.seconds_lost - (before.seconds_lost if before else 0), 0) / seconds
    if note:
        rates, cause = ["-"] * 5, f"({note})"
    else:
        rates = [
            *_lookups(now.caches, before.caches if before else [], seconds),
            *_lookups(now.registries, before.registries if before else [], seconds),
            percent(lost, 1),
        ]
        leading = leading_cause(now, before) if lost >= _NEGLIGIBLE else None
        cause = leading.name if leading else ""
    registries = [registry for registry in now.registries if not registry.closed]
    return float("inf") if note else lost, [
        "-" if process.rank is None else str(process.rank),
        str(process.pid),
        *rates,
        size(sum(registry.bytes for registry in registries)),
        size(sum(registry.held_bytes for registry in registries)),
        cause,
    ]


def _grid(rows: list[list[str]], width: int | None) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths = list(map(max, widths, _USUAL_WIDTHS))
    columns = list(range(len(widths) - 1))
    for spare in _SPARE:
        if width and sum(widths[i] + 1 for i in columns) + 1 + widths[-1] > width:
            columns.remove(spare)
    return [
        plain(" ".join([*(row[i].rjust(widths[i]) for i in columns), "", row[-1]]).rstrip())
        for row in rows
    ]


def _title(run: runs.Run) -> str:
    first = run.dumps[0].process
    hosts = {dump.process.host for dump in run.dumps}
    ranks = f", {len(run.ranks)} of {count(run.world_size, 'rank')}" if run.world_size else ""
    return plain(
        f"{first.command or 'python'}: {count(len(run.dumps), 'process', 'processes')} on "
        f"{first.host if len(hosts) == 1 else count(len(hosts), 'host')}{ranks}, "
        f"up {duration(run.end - run.start)}"
    )


def screen(
    watched: Sequence[Watched],
    *,
    latest_only: bool = False,
    width: int | None = None,
    height: int | None = None,
) -> list[str]:
    """A table of ranks for each run. If not all fit, shows the ranks that lose the most time."""
    by_dump = {id(item.now): item for item in watched if item.now}
    found = runs.split(item.now for item in watched if item.now)
    shown = sorted(found[-1:] if latest_only else found, key=lambda run: run.start)
    lines: list[str] = []
    for run in shown:
        ordered = sorted(run.dumps, key=lambda dump: (dump.process.rank or 0, dump.process.pid))
        rows = [_row(dump, by_dump[id(dump)].before, by_dump[id(dump)].note) for dump in ordered]
        room = len(rows) if height is None else max(height // len(shown) - 4, 1)
        if len(rows) > room:
            rows = sorted(rows, key=lambda row: -row[0])[:room]
        lines += [_title(run), *_grid([_HEADER, *(cells for _, cells in rows)], width)]
        if hidden := len(ordered) - len(rows):
            lines.append(f"and {hidden:,} more, which lose less")
        lines.append("")
    if silent := [str(item.pid) for item in watched if not item.now]:
        lines += [
            f"No answer from pid {', '.join(silent)}: stopped, or a thread keeps the GIL.",
            "",
        ]
    return lines[:-1]
