"""Downsamples a metric to a bounded number of points, however long the job runs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

MAX_POINTS = 240


class Point(NamedTuple):
    """One point of a metric's curve, which summarises the finite values of all ranks in a range of steps."""

    step: float
    mean: float
    low: float
    high: float
    weight: int

    def merged(self, other: "Point") -> "Point":
        weight = self.weight + other.weight
        share = other.weight / weight
        low, high = min(self.low, other.low), max(self.high, other.high)
        # A weighted mean cannot overflow, but rounding can push it outside the range from low to high.
        mean = min(max(self.mean * (1 - share) + other.mean * share, low), high)
        return Point(self.step + (other.step - self.step) * share, mean, low, high, weight)


@dataclass(frozen=True)
class Curve:
    """A snapshot of one metric's values over the steps, as the deck draws it."""

    #: The curve's points, sorted by step.
    points: tuple[Point, ...]
    #: The newest value from the lowest rank that reports this metric.
    latest: float
    #: The rank and step of the metric's earliest value that was NaN or infinite.
    first_not_finite: tuple[int, float] | None


def continued(earlier: Curve, later: Curve) -> Curve:
    """Joins two attempts' curves of a metric. The later curve replaces the earlier one from its first step on."""
    first = later.points[0].step if later.points else math.inf
    points = [*(point for point in earlier.points if point.step < first), *later.points]
    while len(points) > MAX_POINTS:
        # Merge the two closest points, so that neither attempt's part of the curve loses more detail than the other.
        at = min(range(len(points) - 1), key=lambda index: points[index + 1].step - points[index].step)
        points[at : at + 2] = [points[at].merged(points[at + 1])]
    old = earlier.first_not_finite
    return Curve(tuple(points), later.latest, old if old and old[1] < first else later.first_not_finite)


class Series:
    """Accumulates one metric in buckets of steps, whose width doubles whenever there are too many buckets."""

    def __init__(self) -> None:
        self._width = 2.0**-10
        self._points: dict[int, Point] = {}
        self._latest = math.nan
        #: The rank that reported the latest value. It is ``None`` until the first value after a start or a restart.
        self._latest_rank: int | None = None
        self._first_not_finite: tuple[int, float] | None = None

    def restart(self) -> None:
        """Notes that the ranks have restarted.

        They will repeat some steps, so the next ``add()`` first discards the values recorded for its step and later.
        """
        self._latest_rank = None

    def add(self, rank: int, step: float, value: float) -> None:
        key = math.floor(step / self._width)
        if self._latest_rank is None:
            self._points = {old: point for old, point in self._points.items() if old < key}
            if self._first_not_finite and self._first_not_finite[1] >= step:
                self._first_not_finite = None
        if self._latest_rank is None or rank <= self._latest_rank:
            self._latest_rank, self._latest = rank, value
        if not math.isfinite(value):
            if self._first_not_finite is None or step < self._first_not_finite[1]:
                self._first_not_finite = (rank, step)
            return
        self._put(key, Point(step, value, value, value, 1))
        while len(self._points) > MAX_POINTS:
            narrow, self._points, self._width = self._points, {}, self._width * 2
            for key, point in narrow.items():
                self._put(key // 2, point)

    def curve(self) -> Curve:
        return Curve(tuple(sorted(self._points.values())), self._latest, self._first_not_finite)

    def _put(self, key: int, point: Point) -> None:
        old = self._points.get(key)
        self._points[key] = old.merged(point) if old else point
