"""Which ranks hold the others up."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median_low

from .history import Snapshot

FACTOR = 1.25
#: Smaller differences are the scheduler's noise.
_LEAST_SECONDS = 0.001


@dataclass(frozen=True)
class StepTimes:
    """The ranks' speeds, as the page in host 0's task process compares them."""

    #: Seconds per step, for the ranks that have a figure, in rank order.
    seconds: Mapping[int, float]
    #: Whether these are the ranks' own figures for their work, rather than the time between their reports.
    own_work: bool
    median: float
    #: Slowest first.
    stragglers: tuple[int, ...]


def step_times(job: Snapshot) -> StepTimes:
    """A collective gives every rank the slowest one's pace, so the ranks' own figures come first where they exist."""
    records = sorted(job.ranks.items())
    work = {rank: seconds for rank, record in records if (seconds := record.work.per_step)}
    pace = {rank: seconds for rank, record in records if (seconds := record.pace.per_step)}
    # One rank's figure for its work has nothing to be compared with.
    own_work = len(work) > 1
    times = work if own_work else pace
    # The lower median, so that the slower of two ranks can stand out.
    median = median_low(times.values()) if times else 0.0
    limit = max(median * FACTOR, median + _LEAST_SECONDS)
    slow = sorted((rank for rank in times if times[rank] > limit), key=lambda rank: -times[rank])
    return StepTimes(times, own_work, median, tuple(slow))
