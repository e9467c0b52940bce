"""A job at one moment, as the status line and the deck read it in host 0's task process."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from .series import Curve
from .timeline import AttemptTimes

#: Above this a float no longer tells one step from the next.
LARGEST_STEP = 2**53
#: What is left of the earlier batches' weight after each new one, so that a pace follows the last ten or so.
_DECAY = 0.9

State = Literal["starting", "joining", "running", "failing", "succeeded", "failed"]


@dataclass(frozen=True)
class Pace:
    """Seconds per step, as two sums in which recent batches weigh most."""

    seconds: float = 0.0
    steps: float = 0.0

    def after(self, seconds: float, steps: float) -> "Pace":
        if not (0 <= seconds < LARGEST_STEP and steps >= 0):
            return self
        decay = _DECAY if steps else 1.0
        return Pace((self.seconds + seconds) * decay, (self.steps + steps) * decay)

    @property
    def per_step(self) -> float | None:
        return self.seconds / self.steps if self.seconds > 1e-9 and self.steps > 1e-9 else None


@dataclass(frozen=True)
class RankRecord:
    """What host 0's task process remembers of one rank."""

    step: float | None = None
    #: By the time between calls of ``report()``.
    pace: Pace = Pace()
    #: By what the rank reported as ``WORK_METRIC``.
    work: Pace = Pace()
    lines: tuple[str, ...] = ()


@dataclass(frozen=True)
class Failure:
    """One failure of the ranks, as host 0's task process remembers it."""

    #: Seconds since the job began.
    at: float
    restart: int
    rank: int | None
    #: How far the ranks had come.
    step: float | None
    cause: str
    details: str


@dataclass(frozen=True)
class SavedCheckpoint:
    """One save, as host 0's task process remembers it."""

    at: float
    step: int
    uri: str


@dataclass(frozen=True)
class Snapshot:
    """The job at one moment. Its text is free of control characters, but is not escaped."""

    state: State
    elapsed: float
    #: (hosts present, hosts expected)
    joined: tuple[int, int]
    restart: int
    #: ``hosts[rank]``; empty until the ranks are up.
    hosts: tuple[str, ...]
    ranks: Mapping[int, RankRecord]
    #: The lowest rank that reports, whose step and pace stand for the job's.
    leader: RankRecord
    #: By rank, the share of a step in which it does not wait for a slower rank. It is empty until that is known.
    busy_shares: Mapping[int, float]
    metrics: Mapping[str, Curve]
    #: Whether more than ``MAX_METRICS`` names were reported.
    metrics_dropped: bool
    #: The latest few, oldest first.
    failures: tuple[Failure, ...]
    checkpoints: tuple[SavedCheckpoint, ...]
    checkpoint_count: int
    #: The first few different ones.
    warnings: tuple[str, ...]
    #: All attempts so far. The last is this one.
    attempts: tuple[AttemptTimes, ...]
    #: Where the hosts' log folders are kept.
    logs: str | None
