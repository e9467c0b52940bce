"""From repeated measurements to one figure and its 95% confidence interval.

Times and rates vary by factors, so the means are geometric and Student's t is applied to the logarithms.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean, variance
from typing import TypeVar

from scipy import stats

Samples = Sequence[float]
Interval = tuple[float, float]
Side = TypeVar("Side")
Sample = TypeVar("Sample")


def in_turns(sides: Iterable[Side], repeats: int, measure: Callable[[Side], Sample]) -> dict[Side, list[Sample]]:
    """The sides take turns, so that a change in the machine's speed falls on all."""
    values: dict[Side, list[Sample]] = {side: [] for side in sides}
    for _ in range(repeats):
        for side in values:
            values[side].append(measure(side))
    return values


def interval(ours: Samples, other: Samples = (1, 1), *, paired: bool = False) -> Interval | None:
    """For the ratio of the two means, by Welch's method. One sample gives none."""
    if paired:
        return interval([a / b for a, b in zip(ours, other, strict=True)])
    if min(len(ours), len(other)) < 2:
        return None
    parts = [(variance(map(math.log, side)) / len(side), len(side) - 1) for side in (ours, other)]
    middle, spread = geometric_mean(ours) / geometric_mean(other), sum(part for part, _ in parts)
    if not spread:
        return middle, middle
    freedom = spread**2 / sum(part**2 / degrees for part, degrees in parts)
    factor = math.exp(stats.t.ppf(0.975, freedom) * math.sqrt(spread))
    return middle / factor, middle * factor
