"""Inline SVG charts. Their colours come from the page's style sheet."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from .figures import duration, figure
from .series import Point
from .stragglers import StepTimes

#: Values beyond this are drawn at it, so that differences between them stay finite.
_LARGEST = 1e300
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 16, 10, 22


@dataclass(frozen=True)
class _Axis:
    """Maps values from ``low`` to ``high`` onto pixels from ``start`` to ``end``."""

    low: float
    high: float
    start: float
    end: float

    @classmethod
    def around(cls, low: float, high: float, start: float, end: float) -> "_Axis":
        low, high = (min(max(value, -_LARGEST), _LARGEST) for value in (low, high))
        if high - low <= max(abs(high) * 1e-12, 1 / _LARGEST):
            margin = max(abs(high) / 10, 1 / _LARGEST) if high else 1.0
            low, high = low - margin, high + margin
        return cls(low, high, start, end)

    def __call__(self, value: float) -> float:
        share = (min(max(value, self.low), self.high) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self, most: int, least_gap: float = 0.0) -> list[float]:
        rough = max((self.high - self.low) / most, least_gap)
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
        return [index * gap for index in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


def curve_chart(name: str, points: Sequence[Point], checkpoints: Sequence[float], failures: Sequence[float]) -> str:
    """The mean as a line in a band from the lowest to the highest value, with marks at the given steps."""
    width, height = 400, 170
    first, last = points[0].step, points[-1].step
    x = _Axis.around(first, last, _LEFT, width - _RIGHT)
    y = _Axis.around(min(p.low for p in points), max(p.high for p in points), height - _BOTTOM, _TOP)
    band = [f"{x(p.step)},{y(p.high)}" for p in points] + [f"{x(p.step)},{y(p.low)}" for p in reversed(points)]
    line = [f"{x(p.step)},{y(p.mean)}" for p in points]
    # A point stands at the middle of its steps, so a mark just outside the curve still belongs to it.
    slack = (last - first) / len(points)
    shapes = [
        *_grid(x, y, _labelled(y.ticks(5))),
        *_labels_below(x, y, _labelled(x.ticks(5, least_gap=1 if last - first >= 1 else 0))),
        f'<polygon class="band" points="{" ".join(band)}"/><polyline class="line" points="{" ".join(line)}"/>',
        f'<circle class="dot" cx="{x(last)}" cy="{y(points[-1].mean)}" r="2.5"/>',
        *(f'<path class="saved" d="M{x(s)},{y.start}l4,6h-8z"/>' for s in checkpoints if first <= s <= last + slack),
        *(f'<path class="broke" d="M{x(s)},{y.start}V{y.end}"/>' for s in failures if first <= s <= last + slack),
    ]
    return _svg(width, height, f"{name} by step", shapes)


def rank_chart(times: StepTimes) -> str:
    """A column per rank, for more ranks than can each have a row."""
    width, height = 1100, 180
    x = _Axis(0, max(times.seconds) + 1, _LEFT, width - _RIGHT)
    y = _Axis.around(0, max(times.seconds.values()) * 1.05, height - _BOTTOM, _TOP)
    slot = (x.end - x.start) / x.high
    slow = set(times.stragglers)
    shapes = [
        *_grid(x, y, [(tick, duration(tick)) for tick in y.ticks(5)]),
        *_labels_below(x, y, [(tick + 0.5, f"{tick:.0f}") for tick in x.ticks(16, least_gap=1) if tick < x.high]),
    ]
    # Stragglers come last and are never thinner than three pixels, so that one in thousands still shows.
    for rank in sorted(times.seconds, key=slow.__contains__):
        kind, thick = ("slow", max(slot * 0.8, 3)) if rank in slow else ("even", slot * 0.8 if slot > 4 else slot)
        top = y(times.seconds[rank])
        shapes.append(
            f'<rect class="{kind}" x="{x(rank + 0.5) - thick / 2:.1f}" y="{top}" width="{thick + 0.1:.2f}" '
            f'height="{y.start - top:.1f}"><title>rank {rank}: {duration(times.seconds[rank])}</title></rect>'
        )
    shapes.append(f'<path class="median" d="M{x.start},{y(times.median)}H{x.end}"/>')
    return _svg(width, height, "time per step by rank", shapes)


def _labelled(ticks: Sequence[float]) -> list[tuple[float, str]]:
    """With the fewest digits that tell the ticks apart."""
    digits = next((n for n in range(3, 15) if len({_short(tick, n) for tick in ticks}) == len(ticks)), 15)
    return [(tick, _short(tick, digits)) for tick in ticks]


def _short(value: float, digits: int) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < size * 1000:
            return figure(value / size, digits) + suffix
    return figure(value, digits)


def _grid(x: _Axis, y: _Axis, ticks: Sequence[tuple[float, str]]) -> list[str]:
    return [
        f'<path class="grid" d="M{x.start},{y(tick)}H{x.end}"/>'
        f'<text x="{x.start - 6}" y="{y(tick) + 4:.1f}" text-anchor="end">{label}</text>'
        for tick, label in ticks
    ]


def _labels_below(x: _Axis, y: _Axis, ticks: Sequence[tuple[float, str]]) -> list[str]:
    return [f'<text x="{x(tick)}" y="{y.start + 18}" text-anchor="middle">{label}</text>' for tick, label in ticks]


def _svg(width: int, height: int, label: str, shapes: Sequence[str]) -> str:
    return f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(label)}">{"".join(shapes)}</svg>'
