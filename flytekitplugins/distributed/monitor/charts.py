"""Computes the geometry of the Flyte deck's charts, in pixels. The deck's template draws them as SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .figures import duration, figure
from .series import Point
from .stragglers import StepTimes

#: Chart values are clamped to this magnitude, so that the differences between them stay finite.
_LARGEST = 1e300
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 16, 10, 22


@dataclass(frozen=True)
class _Axis:
    """A chart axis, which maps values from ``low`` to ``high`` onto pixels from ``start`` to ``end``."""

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


class CurveChart:
    """A chart of one metric over the steps: a line for the mean, in a band from the ranks' lowest to highest value."""

    width, height = 400, 170

    def __init__(self, points: Sequence[Point]) -> None:
        first, last = points[0].step, points[-1].step
        self.x = x = _Axis.around(first, last, _LEFT, self.width - _RIGHT)
        self.y = y = _Axis.around(min(p.low for p in points), max(p.high for p in points), self.height - _BOTTOM, _TOP)
        self.x_ticks = [(x(tick), text) for tick, text in _labelled(x.ticks(5, least_gap=int(last - first >= 1)))]
        self.y_ticks = [(y(tick), text) for tick, text in _labelled(y.ticks(5))]
        outline = [(p.step, p.high) for p in points] + [(p.step, p.low) for p in reversed(points)]
        self.band = " ".join(f"{x(step)},{y(value)}" for step, value in outline)
        self.line = " ".join(f"{x(p.step)},{y(p.mean)}" for p in points)
        self.end = x(last), y(points[-1].mean)
        # Each point is drawn at the middle of the steps that it averages. The chart's range of steps is therefore
        # extended a little past the last point.
        self._first, self._last = first, last + (last - first) / len(points)

    def marks(self, steps: Iterable[float | None]) -> list[float]:
        """Returns the x position, in pixels, of each given step that lies within the chart."""
        return [self.x(step) for step in steps if step is not None and self._first <= step <= self._last]


@dataclass(frozen=True)
class _Column:
    rank: int
    is_slow: bool
    x: float
    y: float
    width: float
    height: float


class RankChart:
    """A column chart of each rank's time per step, for jobs with too many ranks to give each a table row."""

    width, height = 1100, 180

    def __init__(self, times: StepTimes) -> None:
        self.x = x = _Axis(0, max(times.seconds) + 1, _LEFT, self.width - _RIGHT)
        self.y = y = _Axis.around(0, max(times.seconds.values()) * 1.05, self.height - _BOTTOM, _TOP)
        self.x_ticks = [(x(tick + 0.5), f"{tick:.0f}") for tick in x.ticks(16, least_gap=1) if tick < x.high]
        self.y_ticks = [(y(tick), duration(tick)) for tick in y.ticks(5)]
        slot, slow = (x.end - x.start) / x.high, set(times.stragglers)
        self.columns = []
        # Stragglers are drawn last and are never thinner than three pixels, so that one in thousands still shows.
        for rank in sorted(times.seconds, key=slow.__contains__):
            width = max(slot * 0.8, 3) if rank in slow else slot * 0.8 if slot > 4 else slot
            left, top = round(x(rank + 0.5) - width / 2, 1), y(times.seconds[rank])
            self.columns.append(_Column(rank, rank in slow, left, top, round(width + 0.1, 2), round(y.start - top, 1)))


def _labelled(ticks: Sequence[float]) -> list[tuple[float, str]]:
    """Returns each axis tick with its label, using the fewest digits that keep the labels distinct."""
    digits = next((n for n in range(3, 15) if len({_short(tick, n) for tick in ticks}) == len(ticks)), 15)
    return [(tick, _short(tick, digits)) for tick in ticks]


def _short(value: float, digits: int) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < size * 1000:
            return figure(value / size, digits) + suffix
    return figure(value, digits)
