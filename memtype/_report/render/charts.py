"""The page's figures, as inline SVG. Each rank has the same colour in all of them."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from html import escape

from memtype._report.analysis.advice import predicted_hits
from memtype._report.analysis.causes import by_cause
from memtype._report.analysis.merge import Rank
from memtype._report.dump.schema import RegistryRecord, Sample, Span
from memtype._report.units import count, duration, plain, size

_WIDTH, _HEIGHT = 520, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 492, 12, 190
_BINS = 60
_CAUSES = 3
_TYPES = ("host", "pinned", "device", "managed", "mixed")

Points = list[tuple[float, float]]


def text(value: str) -> str:
    """Escapes text for HTML. Every name and reason must pass through here."""
    return escape(plain(value))


def _legend(entries: Sequence[tuple[str, str]]) -> str:
    keys = (f'<span><i class="{style}"></i>{text(name)}</span>' for style, name in entries)
    return f'<p class="legend">{"".join(keys)}</p>'


def _plot(
    series: dict[str, Points],
    ticks: Sequence[tuple[float, str]],
    axis: str,
    label: Callable[[float], str] = "{:.0%}".format,
    *,
    styles: Sequence[str],
    steps: bool = False,
) -> str:
    """A line chart. Both coordinates run from 0 to 1, and `label(y)` labels the y axis."""

    def at(x: float, y: float) -> tuple[str, str]:
        return f"{_LEFT + x * (_RIGHT - _LEFT):.1f}", f"{_BOTTOM - y * (_BOTTOM - _TOP):.1f}"

    parts = []
    for height in (0, 0.25, 0.5, 0.75, 1):
        _, y = at(0, height)
        parts.append(f'<path class="grid" d="M{_LEFT} {y}H{_RIGHT}"/>')
        parts.append(
            f'<text x="{_LEFT - 8}" y="{y}" dy="4" text-anchor="end">{label(height)}</text>'
        )
    for position, words in ticks:
        parts.append(f'<text x="{at(position, 0)[0]}" y="{_BOTTOM + 17}">{words}</text>')
    parts.append(f'<text x="{at(0.5, 0)[0]}" y="{_HEIGHT - 4}">{axis}</text>')
    # The first series matters most, so it is drawn last.
    for style, points in reversed(list(zip(styles, series.values(), strict=True))):
        spots = [at(*point) for point in points]
        path = "".join(f"H{x}V{y}" if steps else f"L{x} {y}" for x, y in spots[1:])
        parts.append(f'<path class="line {style}" d="M{" ".join(spots[0])}{path}"/>')
        parts += (
            f'<circle class="{style}" cx="{x}" cy="{y}" r="2">'
            f"<title>{label(height)}</title></circle>"
            for (x, y), (_, height) in zip(spots, points, strict=True)
        )
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="a chart against {axis}" '
        f'text-anchor="middle">{"".join(parts)}</svg>'
        + _legend(list(zip(styles, series, strict=True)))
    )


def hit_rates(history: Sequence[Sample]) -> Points:
    """The hit rate in each interval that had a lookup.

    The rate is that of the registries if any was used, and otherwise that of the caches.
    """
    of_registries = any(s.registry_hits or s.registry_misses for s in history)
    points, old_hits, old_misses = [], 0, 0
    for s in history:
        hits, misses = (
            (s.registry_hits, s.registry_misses)
            if of_registries
            else (s.cache_hits, s.cache_misses)
        )
        new_hits, new_misses = max(hits - old_hits, 0), max(misses - old_misses, 0)
        if new_hits + new_misses:
            points.append((s.uptime, new_hits / (new_hits + new_misses)))
        old_hits, old_misses = hits, misses
    return points


def over_time(series: dict[str, Points], unit: Callable[[float], str] | None = None) -> str:
    """A chart with a line for each rank.

    The chart shows rates, unless a `unit` is given. The result is empty if there is nothing to
    draw.
    """
    styles = [f"s{index}" for index, points in enumerate(series.values()) if len(points) > 1]
    series = {name: points for name, points in series.items() if len(points) > 1}
    values = {y for points in series.values() for _, y in points}
    if len(values) < 2:
        return ""
    end = max(x for points in series.values() for x, _ in points) or 1.0
    top = _round_up(max(values), 2 if unit is size else 10) if unit else 1.0
    scaled = {name: [(x / end, y / top) for x, y in points] for name, points in series.items()}
    ticks = [(step / 4, duration(end * step / 4)) for step in range(5)]
    label = (lambda height: unit(height * top)) if unit else "{:.0%}".format
    return _plot(scaled, ticks, "time since the process started", label, styles=styles)


def _round_up(value: float, base: int) -> float:
    power = float(base ** math.floor(math.log(max(value, 1e-9), base)))
    return next((power * step for step in (1, 2, 4, 8) if power * step >= value), power * base)


def time_by_cause(ranks: Sequence[Rank]) -> str:
    """For each rank, a bar in its colour for each of its costliest causes."""
    causes = [by_cause(rank.caches, rank.registries)[:_CAUSES] for rank in ranks]
    longest = max((found[0].seconds for found in causes if found), default=0.0)
    if not longest:
        return ""
    rows = []
    for index, (rank, found) in enumerate(zip(ranks, causes, strict=True)):
        for place, (name, misses, seconds) in enumerate(found):
            if not place or seconds > longest / 50:
                rows.append(
                    f"<span>{'' if place else text(rank.label)}</span><span>{text(name)}</span>"
                    f'<div class="map"><b class="s{index}" style="width:{seconds / longest:.2%}" '
                    f'title="{count(misses, "miss", "misses")}"></b></div>'
                    f"<span>{duration(seconds)}</span>"
                )
    return f'<div class="bars">{"".join(rows)}</div>'


def against_size(registry: RegistryRecord) -> str:
    """A chart of the predicted hit rate against max_bytes or max_regions, whichever is tighter."""
    lookups = registry.hits + registry.misses
    if not lookups:
        return ""
    regions = {row.regions for row in registry.reuse if row.regions > registry.max_regions}
    nbytes = {row.bytes for row in registry.reuse if row.bytes > registry.max_bytes}
    by_bytes = bool(nbytes) and (
        max(nbytes) * registry.max_regions > max(regions, default=0) * registry.max_bytes
    )
    now = max(registry.max_bytes if by_bytes else registry.max_regions, 1)
    larger = sorted(nbytes if by_bytes else regions)
    larger = larger[:: -(len(larger) // _BINS + 1)][::-1]
    doublings = 4 * math.ceil((math.log2(max(larger, default=now) / now) + 0.5) / 4)
    points = [(0.0, registry.hits / lookups)]
    for limit in larger:
        limits = (1 << 64, limit) if by_bytes else (limit, 1 << 64)
        points.append(
            (math.log2(limit / now) / doublings, predicted_hits(registry, *limits) / lookups)
        )
    points.append((1.0, points[-1][1]))
    marks = [now << (doublings * step // 4) for step in range(5)]
    ticks = [(i / 4, size(mark) if by_bytes else f"{mark:,}") for i, mark in enumerate(marks)]
    axis = f"{'max_bytes' if by_bytes else 'max_regions'}, from the present limit"
    return _plot({f"{registry.name} (predicted)": points}, ticks, axis, styles=["ink"], steps=True)


def range_map(spans: Sequence[Span]) -> str:
    """Draws spans in address order.

    Widths are logarithmic, because one large reservation would otherwise hide everything else.
    """
    blocks = []
    held: dict[str, int] = defaultdict(int)
    for before, span in zip([None, *spans], spans, strict=False):
        if before and span.start > before.end:
            gap = span.start - before.end
            blocks.append(f'<b style="flex:{math.log2(gap) / 12:.2f}" title="{size(gap)} gap"></b>')
        kind = span.type.lower() if span.type.lower() in _TYPES else "unknown"
        held[kind] += span.bytes
        title = (
            f"{span.start:#x}-{span.end:#x}: {size(span.bytes)} in {count(span.ranges, 'range')}"
        )
        weight = max(math.log2(span.bytes + 1) - 9, 1)
        blocks.append(f'<b class="{kind}" style="flex:{weight:.2f}" title="{kind} {title}"></b>')
    return (
        f'<div class="map">{"".join(blocks)}</div>'
        f'<p class="ends"><span>{spans[0].start:#x}</span><span>{spans[-1].end:#x}</span></p>'
        + _legend([(kind, f"{kind} {size(nbytes)}") for kind, nbytes in held.items()])
    )
