"""Decides when a save is due, for ``should_save()``, ``steps()`` and the trainers' callbacks.

The ranks' clocks disagree, so only host 0 keeps the time. Rank 0 asks it to wait until a save is due. The ranks then
agree on the call at which they hear of it, in the same way as they agree on the call at which they stop.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from statistics import median_low
from typing import TYPE_CHECKING

from ..monitor.timeline import RECENT_PAUSES, AttemptTimes
from .requests import AwaitDueSave

if TYPE_CHECKING:
    from ..runtime.rank.worker import Worker

#: The largest share of the time that pauses may take, until two failures have shown that more would pay.
_MOST_PAUSED = 0.05


@dataclass(frozen=True)
class Experience:
    """What a run has seen so far, over all its restarts and attempts."""

    #: The seconds for which a save holds up training, or 0 until a save has been timed.
    pause: float
    #: The seconds of training, including the training that was lost.
    training: float
    #: The failures that lost work. A stop whose checkpoint was stored is not one.
    failures: int

    @classmethod
    def of(cls, attempts: Sequence[AttemptTimes]) -> "Experience":
        rounds = [each for attempt in attempts for each in attempt.rounds]
        pauses = [pause for each in rounds for pause in each.pauses][-RECENT_PAUSES:]
        stored = {*(attempt.stored for attempt in attempts), *(each.resumed for each in rounds)} - {None}
        # Without report(), training cannot be told apart from the set-up before it.
        has_reports = any(each.steps for each in rounds)
        had_work = [each for each in rounds[:-1] if (each.steps if has_reports else each.training)]
        return cls(
            pause=median_low(pauses or [0]),
            training=sum(each.training for each in rounds),
            failures=sum(each.stop_step not in stored for each in had_work),
        )


def save_interval(seen: Experience) -> float:
    """Returns the seconds of training between two saves that lose the least time to pauses and failures together.

    That is Young's interval. The time between failures is estimated as if one were about to happen, so the interval
    grows while a run stays healthy.
    """
    interval = math.sqrt(2 * seen.pause * seen.training / (seen.failures + 1))
    return interval if seen.failures >= 2 else max(interval, seen.pause / _MOST_PAUSED - seen.pause)


class SaveTimer:
    """Tells one rank whether a save is due, with the same answer at the same call on all ranks.

    Each save, and each answer that one is due, begins a new *turn*. Host 0's news counts only in the turn for which it
    was asked, so a save that the ranks make for another reason puts the next one off.
    """

    def __init__(self, worker: "Worker") -> None:
        self._worker, self._turn, self._calls = worker, 0, 0
        self._is_running, self._every = False, timedelta()

    def is_due(self, every: int | timedelta | None) -> bool:
        if isinstance(every, int):
            self._calls += 1
            return self._calls % every == 0
        worker, self._every = self._worker, every or timedelta()
        if self._is_running:
            is_due = worker.client.agreements.is_save_due(self._turn)
        else:
            # A run's first save measures the pause, and shows at once whether the state can be saved.
            is_due = every is None and self._turn == worker.place.restart_count == worker.run.attempt == 0
        if is_due or not self._is_running:
            self._is_running = True
            self.reset()
        return is_due

    def reset(self) -> None:
        self._turn += 1
        if self._is_running and self._worker.place.rank == 0:
            self._worker.client.post(AwaitDueSave(self._turn, self._every.total_seconds() or None))
