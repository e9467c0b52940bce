"""Measures how late each rank enters its collectives, in order to find stragglers.

Collectives make all ranks' steps equally long, so step times alone do not reveal a slow rank.

A rank timestamps its collectives with its host's clock, which may be wrong by any amount. So the ranks also send
readings of that clock, and the reading that arrived fastest gives the clock's offset from host 0.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from statistics import median, median_low

from ..frameworks.collectives import Arrivals
from ..limits import LIMITS

#: A rank's lateness is the median of the last few surveys, so that one pause or one clock jump does not count.
_FEWEST_SURVEYS, _MOST_SURVEYS = 2, 5
_FEWEST_READINGS = 3

#: The time at which the median rank entered a collective, and how much later each rank entered it.
_Spread = tuple[float, dict[int, float]]


class Lateness:
    """Periodically surveys when the ranks entered their collectives, and derives how much of a step each is busy."""

    def __init__(self, hosts: Sequence[str], now: float) -> None:
        self._hosts, self._began, self._due = hosts, now, now + LIMITS.first_survey
        #: For each host, the smallest recent values of (time received here - time sent by that host's clock). The
        #: smallest of them estimates the host's clock offset.
        self._readings: defaultdict[str, list[float]] = defaultdict(list)
        self._offsets: dict[str, float] = {}
        self._answers: dict[int, Arrivals] = {}
        self._surveys: deque[dict[int, float]] = deque(maxlen=_MOST_SURVEYS)
        #: The fraction of a step in which each rank is not waiting for the slowest rank.
        self.busy_shares: Mapping[int, float] = {}

    def read_clock(self, rank: int, clock: float, now: float) -> None:
        readings = self._readings[self._hosts[rank]]
        readings[:] = sorted([*readings, now - clock])[:_FEWEST_READINGS]

    def begin_survey(self, now: float) -> bool:
        """Starts a straggler survey if one is due and all hosts' clock offsets are known. Returns whether it did."""
        if now < self._due:
            return False
        self._due = now + min(max((now - self._began) / 4, LIMITS.first_survey), LIMITS.survey)
        hosts = set(self._hosts)
        if any(len(self._readings[host]) < _FEWEST_READINGS for host in hosts):
            return False
        self._offsets = {host: self._readings.pop(host)[0] for host in hosts}
        self._answers = {}
        return True

    def add_answer(self, rank: int, arrivals: Arrivals, seconds_per_step: float) -> None:
        self._answers[rank] = arrivals
        if len(self._answers) < len(self._hosts):
            return
        if shares := _busy_shares(self._spreads(), seconds_per_step):
            self._surveys.append(shares)
        self._answers = {}
        if len(self._surveys) >= _FEWEST_SURVEYS:
            # The lower median errs towards not calling a rank a straggler.
            ranks = self._surveys[-1]
            self.busy_shares = {
                rank: median_low(each[rank] for each in self._surveys if rank in each) for rank in ranks
            }

    def _spreads(self) -> list[_Spread]:
        entered: defaultdict[tuple[str, int], dict[int, float]] = defaultdict(dict)
        for rank, arrivals in self._answers.items():
            offset = self._offsets[self._hosts[rank]]
            for group, numbered in arrivals.items():
                for number, at in numbered:
                    entered[group, number][rank] = at + offset
        # Each rank reports only its recent collectives, so the oldest and newest may be missing from some reports. Only
        # collectives that every rank of the process group has reported are compared.
        sizes: defaultdict[str, int] = defaultdict(lambda: 2)
        for (group, _), times in entered.items():
            sizes[group] = max(sizes[group], len(times))
        whole = [times for (group, _), times in entered.items() if len(times) == sizes[group]]
        middles = [median_low(times.values()) for times in whole]
        spreads = [(at, {rank: times[rank] - at for rank in times}) for at, times in zip(middles, whole, strict=True)]
        return sorted(spreads, key=lambda spread: spread[0])


def _busy_shares(spreads: Sequence[_Spread], seconds_per_step: float) -> dict[int, float]:
    """Returns the fraction of a step in which each rank is not waiting for the slowest rank.

    A rank that is late for one collective of a step is late for the others too, so only each step's worst delay counts.
    """
    if len(spreads) < 2:
        return {}
    # A rank's lateness is measured as a share of a step. Calls of report() that are more frequent than the collectives
    # understate the step's length, so the median gap between collectives, weighted by duration, is used if longer.
    gaps = sorted(later[0] - earlier[0] for earlier, later in pairwise(spreads))
    half = sum(gaps) / 2
    step = max(
        seconds_per_step, next((gap for gap, total in zip(gaps, accumulate(gaps), strict=True) if total >= half), 0)
    )
    if not 0 < step < math.inf:
        return {}
    worst: defaultdict[int, dict[float, float]] = defaultdict(dict)
    for at, by_rank in spreads:
        for rank, late in by_rank.items():
            worst[rank][at // step] = max(late, worst[rank].get(at // step, late))
    lateness = {rank: median(by_step.values()) for rank, by_step in worst.items()}
    latest = max(lateness.values())
    return {rank: max(1 - (latest - late) / step, 0.01) for rank, late in sorted(lateness.items())}
