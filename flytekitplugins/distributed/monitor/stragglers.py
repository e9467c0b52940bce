"""Which ranks hold the others up."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median_low
from typing import Literal

from .history import Snapshot

_FACTOR = 1.25
#: Waits are measured over many steps and against the same collective, so a smaller difference can be trusted.
_FACTOR_FOR_WAITS = 1.12
#: Smaller differences are the scheduler's noise, or for waits that of comparing the hosts' clocks.
_LEAST_SECONDS = 0.001
_LEAST_SECONDS_FOR_WAITS = 0.003


@dataclass(frozen=True)
class StepTimes:
    """The ranks' speeds, as the deck compares them."""

    #: Seconds per step, for the ranks that have a figure, in rank order.
    seconds: Mapping[int, float]
    #: The ranks' own figures for their work, the job's step less each rank's waits, or the time between reports.
    source: Literal["work", "waits", "reports"]
    median: float
    #: How many times the median a straggler takes.
    factor: float
    #: Slowest first.
    stragglers: tuple[int, ...]


def step_times(job: Snapshot) -> StepTimes:
    """A collective gives every rank the slowest one's pace, so the time between reports is the last resort."""
    records = sorted(job.ranks.items())
    work = {rank: seconds for rank, record in records if (seconds := record.work.per_step)}
    if len(work) > 1:  # One rank's figure for its work has nothing to be compared with.
        return _compare(work, "work", _FACTOR, _LEAST_SECONDS)
    pace = {rank: seconds for rank, record in records if (seconds := record.pace.per_step)}
    by_reports = _compare(pace, "reports", _FACTOR, _LEAST_SECONDS)
    # Ranks whose paces differ are not tied together, although they may meet in a collective now and then.
    if job.busy_shares and (step := job.leader.pace.per_step) and not by_reports.stragglers:
        busy = {rank: step * share for rank, share in job.busy_shares.items()}
        return _compare(busy, "waits", _FACTOR_FOR_WAITS, _LEAST_SECONDS_FOR_WAITS)
    return by_reports


def _compare(
    times: Mapping[int, float], source: Literal["work", "waits", "reports"], factor: float, least: float
) -> StepTimes:
    # The lower median, so that the slower of two ranks can stand out.
    median = median_low(times.values()) if times else 0.0
    limit = max(median * factor, median + least)
    slow = sorted((rank for rank in times if times[rank] > limit), key=lambda rank: -times[rank])
    return StepTimes(times, source, median, factor, tuple(slow))
