"""Finds the stragglers: the ranks whose steps are so slow that they hold up the others."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median_low
from typing import Literal

from .history import Snapshot

_FACTOR = 1.25
#: The straggler threshold for step times derived from waits in collectives. They are precise, so it can be lower.
_FACTOR_FOR_WAITS = 1.12
#: A straggler must be slower by at least this many seconds. Less is noise from scheduling or from the hosts' clocks.
_LEAST_SECONDS = 0.001
_LEAST_SECONDS_FOR_WAITS = 0.003


@dataclass(frozen=True)
class StepTimes:
    """Each rank's time per step, and the stragglers among the ranks, as the deck shows them."""

    #: The seconds per step of each rank that has been measured, in rank order.
    seconds: Mapping[int, float]
    #: How the times were measured: by the ranks' ``work_seconds`` metric, as the step time less each rank's waits in
    #: collectives, or as the time between calls of ``report()``.
    source: Literal["work", "waits", "reports"]
    median: float
    #: A rank is a straggler if its step takes more than this many times the median.
    factor: float
    #: The ranks that are stragglers, slowest first.
    stragglers: tuple[int, ...]


def step_times(job: Snapshot) -> StepTimes:
    """Returns each rank's time per step and the stragglers, from the best measurement that is available.

    Collectives slow every rank to the slowest one's pace, so the time between reports is the last resort.
    """
    records = sorted(job.ranks.items())
    work = {rank: seconds for rank, record in records if (seconds := record.work.per_step)}
    if len(work) > 1:  # Comparing work_seconds needs at least two ranks that report it.
        return _compare(work, "work", _FACTOR, _LEAST_SECONDS)
    pace = {rank: seconds for rank, record in records if (seconds := record.pace.per_step)}
    by_reports = _compare(pace, "reports", _FACTOR, _LEAST_SECONDS)
    # Waits in collectives reveal a straggler only if the ranks run in lockstep. So they are used only if the ranks'
    # times between report() calls show no straggler.
    if job.busy_shares and (step := job.leader.pace.per_step) and not by_reports.stragglers:
        busy = {rank: step * share for rank, share in job.busy_shares.items()}
        return _compare(busy, "waits", _FACTOR_FOR_WAITS, _LEAST_SECONDS_FOR_WAITS)
    return by_reports


def _compare(
    times: Mapping[int, float], source: Literal["work", "waits", "reports"], factor: float, least: float
) -> StepTimes:
    # Use the lower median, so that the slower of two ranks can be a straggler.
    median = median_low(times.values()) if times else 0.0
    limit = max(median * factor, median + least)
    slow = sorted((rank for rank in times if times[rank] > limit), key=lambda rank: -times[rank])
    return StepTimes(times, source, median, factor, tuple(slow))
