"""A job as one HTML page that loads nothing and runs no script."""

from collections.abc import Iterable
from importlib.resources import files

from memtype._report.analysis.merge import Job, Rank
from memtype._report.analysis.outliers import Findings, findings, median_loss
from memtype._report.dump.schema import total
from memtype._report.render import charts, tables
from memtype._report.render import findings as checked
from memtype._report.render.charts import text
from memtype._report.render.tables import Table
from memtype._report.units import duration, size

_FIGURES = 4
_LINES = 8


def render(job: Job) -> str:
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    *details, sites = tables.details(job.caches, job.registries)
    found = findings(job)
    ranks = _shown(job, found)
    figures = [_by_cause(job, ranks), *_over_time(ranks), _against_size(job)]
    head = [
        f"<h1>memtype <small>{text(tables.headline(job))}</small></h1>",
        _note(job.dumps[0].process.command),
        _note(tables.superseded(job)),
        _findings(job),
        *map(_table, tables.checks(job.checks)),
    ]
    body = [
        _tiles(job),
        _advice(found) if found.advice or not job.checks else "",
        _outliers(job, found),
        f'<div class="pair">{"".join(figures)}</div>',
        _note(_what_is_missing(job)),
        _table(sites),
        *map(_table, tables.counters(job.caches, job.registries, job.heaps)),
        _table(tables.ranks(job)) if len(job.ranks) > 1 else "",
        *map(_table, details),
        _maps(job),
        _table(tables.plugins(job.dumps)),
    ]
    if job.is_only_checked:
        body = [_advice(found) if found.advice else "", _outliers(job, found)]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f"<title>memtype statistics</title>\n<style>\n{style}</style></head><body>\n"
        + "\n".join(filter(None, head + body))
        + "\n</body></html>\n"
    )


def _note(words: str) -> str:
    return f'<p class="note">{text(words)}</p>' if words else ""


def _section(title: str, content: str) -> str:
    return f"<section><h2>{text(title)}</h2>{content}</section>" if content else ""


def _table(table: Table) -> str:
    def row(tag: str, cells: Iterable[str]) -> str:
        return "<tr>{}</tr>".format(
            "".join(
                f"<{tag}{' class=n' if index in table.numeric else ''}>{text(cell)}</{tag}>"
                for index, cell in enumerate(cells)
            )
        )

    rows = "".join(row("td", cells) for cells in table.rows)
    return rows and _section(table.title, f"<table>{row('th', table.header)}{rows}</table>")


def _findings(job: Job) -> str:
    if not job.checks:
        return ""
    cards, (shown, more) = [], tables.shortened(checked.of_job(job), "more finding")
    for is_error, title, rows in shown:
        pairs = (
            f"<dt>{label}</dt><dd>{'<br>'.join(map(text, lines))}</dd>" for label, lines in rows
        )
        style = "finding error" if is_error else "finding"
        cards.append(f'<div class="{style}"><b>{text(title)}</b><dl>{"".join(pairs)}</dl></div>')
    content = "".join(cards) + _note(more) or "<p>No registration outlasted its pages.</p>"
    return _section(f"The check found {checked.verdict(job)}", content)


def _tiles(job: Job) -> str:
    tiles = {
        "cache hit rate": tables.hit_rate(total(job.caches)),
        "registry hit rate": tables.hit_rate(total(job.registries)),
        "lost to misses": duration(sum(rank.seconds_lost for rank in job.ranks)),
        "peak bytes pinned": size(sum(r.peak_bytes for r in job.registries)),
    }
    cells = (f"<section><strong>{value}</strong>{name}</section>" for name, value in tiles.items())
    return f'<div class="tiles">{"".join(cells)}</div>'


def _outliers(job: Job, found: Findings) -> str:
    items = "".join(f"<p>{text(words)}</p>" for words in tables.outliers(found))
    if items:
        items += _note(f"The median rank lost {duration(median_loss(job))}.")
    if job.missing:
        items += f"<p><b>Missing ranks:</b> {tables.missing(job)}</p>"
    return _section("Outliers", items)


def _advice(found: Findings) -> str:
    shown, more = tables.shortened(found.advice, "smaller cause")
    items = "".join(f"<li>{text(a.problem)}<br><em>{text(a.remedy)}</em></li>" for a in shown)
    content = f"<ol>{items}</ol>{_note(more)}" if items else "<p>Nothing to change.</p>"
    return _section("Advice", content)


def _shown(job: Job, found: Findings) -> list[Rank]:
    """The ranks to draw: outliers, then those that lost most time, then a typical one."""
    first = [outlier.rank for outlier in sorted(found.outliers, key=lambda o: o.advice)]
    leading = list({rank.label: rank for rank in [*first, *job.ranks]}.values())[: _LINES - 1]
    rest = [rank for rank in job.ranks if all(rank is not other for other in leading)]
    return leading + rest[len(rest) // 2 :][:1]


def _by_cause(job: Job, ranks: list[Rank]) -> str:
    bars = charts.time_by_cause(ranks)
    some = (
        f"{len(ranks)} of {len(job.ranks):,} ranks are drawn."
        if len(job.ranks) > len(ranks)
        else ""
    )
    return _section("Time lost, by cause", bars and bars + _note(some))


def _over_time(ranks: list[Rank]) -> list[str]:
    # A rank's processes start at different times, so their histories cannot be added up. Draw only
    # the process that lost most time.
    histories = {
        rank.label: max(rank.dumps, key=lambda dump: dump.seconds_lost).history for rank in ranks
    }
    lost = {name: [(s.uptime, s.seconds_lost) for s in h] for name, h in histories.items()}
    pinned: dict[str, charts.Points] = {
        name: [(s.uptime, s.registered_bytes) for s in h] for name, h in histories.items()
    }
    rates = {name: charts.hit_rates(history) for name, history in histories.items()}
    return [
        _section("Time lost so far", charts.over_time(lost, duration)),
        _section("Pinned bytes", charts.over_time(pinned, size)),
        _section("Hit rate", charts.over_time(rates)),
    ]


def _what_is_missing(job: Job) -> str:
    wanted = []
    if all(len(dump.history) < 2 for dump in job.dumps):
        wanted.append("`--trigger exit,timer:1s` adds curves over time.")
    if not any(c.callers for c in job.caches) and not any(r.callers for r in job.registries):
        wanted.append("`--advice` adds the callers.")
    return " ".join(wanted)


def _against_size(job: Job) -> str:
    # Each registry's chart predicts the hit rate of one rank, the one that evicted most. Ranks
    # cannot be added up, because each process has its own limits, and they may differ.
    found = [(rank, registry) for rank in job.ranks for registry in rank.registries]
    found.sort(key=lambda pair: -sum(row.count for row in pair[1].reuse))
    figures: dict[str, str] = {}
    for rank, registry in found:
        if registry.reuse and registry.name not in figures:
            note = _note(f"{rank.label} evicted the most." if len(job.ranks) > 1 else "")
            figures[registry.name] = charts.against_size(registry) + note
        if len(figures) == _FIGURES:
            break
    return _section("Hit rate against the registry's size", "".join(figures.values()))


def _maps(job: Job) -> str:
    rank = job.ranks[0]
    dump = max(rank.dumps, key=lambda d: d.seconds_lost)
    maps = [
        f"<h3>cache {text(cache.name)}, {text(rank.label)}</h3>{charts.range_map(cache.map)}"
        for cache in dump.caches
        if cache.map
    ]
    note = _note("In address order; widths are logarithmic." if maps else "")
    return _section("Map of the ranges", "".join(maps[:_FIGURES]) + note)
