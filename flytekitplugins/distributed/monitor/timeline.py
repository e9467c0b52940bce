"""Measures how a job's time divides into joining, starting, training and checkpoints, over all its attempts."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Literal

from ..log import logger
from .figures import count, duration

Activity = Literal["saving", "loading"]
_MOST_SAVES = 100
#: How many of the last saves the pause of the next one is estimated from.
RECENT_PAUSES = 5

JOINING, STARTING, KEPT, REDONE, SAVING, LOADING, WAITING = PARTS = (
    "joining",
    "starting",
    "training that was kept",
    "training that was done again",
    "pauses for checkpoints",
    "loading",
    "waiting between attempts",
)


@dataclass(frozen=True)
class Progress:
    """A batch of one rank's ``report()`` calls. A rank sends such a batch about twice a second."""

    #: How many ``report()`` calls this batch covers. ``samples`` has the metrics of only a few, including the last.
    calls: int
    #: The seconds between the last ``report()`` call of the previous batch and the last call of this one. It is
    #: ``None`` in a rank's first batch.
    elapsed: float | None
    #: The (step, metrics) pairs of some ``report()`` calls. A call without a step gets the number of calls so far as
    #: its step. Metric values may be NaN.
    samples: Sequence[tuple[float, Mapping[str, float]]]
    #: How many seconds ago the rank made its very first call of ``report()``, and its latest.
    ages: tuple[float, float] = (0, 0)


@dataclass(frozen=True)
class RoundTimes:
    """The seconds that one start of the ranks spent on start-up, loading, saving and training."""

    starting: float = 0
    loading: float = 0
    saving: float = 0
    training: float = 0
    #: The most recent checkpoint saves, as (step, seconds of training between the ranks' start and that save).
    saves: tuple[tuple[int, float], ...] = ()
    #: The step of the checkpoint from which the ranks resumed.
    resumed: int | None = None
    #: The first and the last step that was reported.
    steps: tuple[float, float] | None = None
    #: The seconds for which the most recent saves held up training, leaving out those after a stop signal.
    pauses: tuple[float, ...] = ()
    #: The step of the last save after a stop signal.
    stop_step: int | None = None


@dataclass(frozen=True)
class AttemptTimes:
    """The timings of one Flyte attempt. ``began`` is wall-clock time, so that the gap between attempts is known."""

    began: float
    joining: float
    rounds: tuple[RoundTimes, ...]
    #: The step of the last checkpoint that this attempt stored.
    stored: int | None = None
    has_failed: bool = False

    @property
    def seconds(self) -> float:
        return self.joining + sum(each.starting + each.loading + each.saving + each.training for each in self.rounds)

    def after(self, earlier: "AttemptTimes | None") -> "AttemptTimes":
        """Adds these timings to ``earlier``, which the same attempt recorded before its container was restarted.

        The time between the two containers counts as time spent waiting for hosts to join.
        """
        if earlier is None:
            return self
        between = max(0, self.began - earlier.began - earlier.seconds)
        return replace(
            self,
            began=earlier.began,
            joining=earlier.joining + between + self.joining,
            rounds=(*earlier.rounds, *self.rounds),
            stored=earlier.stored if self.stored is None else self.stored,
        )


@dataclass
class _OpenRound:
    """The timings of the current round, which lasts from one start of the ranks until they fail or finish.

    :meth:`work` returns the seconds since the ranks started, without the time spent saving and loading checkpoints.
    """

    began: float
    started: float | None = None
    times: RoundTimes = field(default_factory=RoundTimes)
    reporter: int | None = None
    reports: int = 0
    #: When the first and the last ``report()`` came, in seconds since the ranks started, not counting checkpoint time.
    first_report: float = 0
    last_report: float = 0

    def work(self, now: float) -> float:
        return 0 if self.started is None else max(0, now - self.started - self.times.loading - self.times.saving)

    def closed(self, now: float) -> RoundTimes:
        # The time before the first step, such as for building the model, recurs at each restart and counts as start-up.
        step = (self.last_report - self.first_report) / (self.reports - 1) if self.reports > 1 else self.first_report
        setting_up = max(0, self.first_report - step)
        return replace(
            self.times,
            starting=max(0, (now if self.started is None else self.started) - self.began) + setting_up,
            training=max(0, self.work(now) - setting_up),
            saves=tuple((saved, max(0, at - setting_up)) for saved, at in self.times.saves),
        )


class Timeline:
    """Measures one attempt's timings from the job's events. ``head_start`` is how long the process had already run."""

    def __init__(self, clock: Callable[[], float], head_start: float = 0) -> None:
        self._clock, self._began = clock, time.time() - head_start
        self._rounds: list[RoundTimes] = []
        self._open = _OpenRound(clock() - head_start)
        self._joining = 0.0
        self._waiting_since: float | None = None
        self._stored: int | None = None
        self._ended: float | None = None
        self._has_failed = False

    def joining(self, is_complete: bool) -> None:
        if self._rounds or self._open.started is not None:
            return
        if is_complete:
            self._stop_waiting()
        elif self._waiting_since is None:
            self._waiting_since = self._clock()

    def started(self) -> None:
        self._stop_waiting()
        if self._open.started is not None:  # An elastic job has restarted its ranks to admit a new host.
            self.failed()
        self._open.started = self._clock()

    def progressed(self, rank: int, progress: Progress, first_step: float, last_step: float) -> None:
        own, now = self._open, self._clock()
        if own.started is None or own.reporter not in (None, rank):
            return
        if own.reporter is None:
            own.reporter, own.first_report = rank, own.work(now - progress.ages[0])
        own.reports, own.last_report = own.reports + progress.calls, own.work(now - progress.ages[1])
        own.times = replace(own.times, steps=((own.times.steps or [first_step])[0], last_step))

    def spent(self, activity: Activity, seconds: float, step: int | None, is_stopping: bool) -> None:
        own, times = self._open, self._open.times
        if own.started is None:
            return
        if activity == "loading":
            resumed = step if times.resumed is None and not times.saves else times.resumed
            own.times = replace(times, loading=times.loading + seconds, resumed=resumed)
            return
        own.times = replace(times, saving=times.saving + seconds)
        if step is not None:
            saves = (*times.saves, (step, own.work(self._clock())))[-_MOST_SAVES:]
            pauses = times.pauses if is_stopping else (*times.pauses, seconds)[-RECENT_PAUSES:]
            own.times = replace(own.times, saves=saves, pauses=pauses, stop_step=step if is_stopping else None)

    def checkpointed(self, step: int) -> None:
        self._stored = step

    def failed(self) -> None:
        self._stop_waiting()
        self._rounds.append(self._open.closed(now := self._clock()))
        self._open = _OpenRound(now)

    def finished(self, succeeded: bool) -> None:
        self._stop_waiting()
        self._ended, self._has_failed = self._clock(), not succeeded

    def times(self) -> AttemptTimes:
        now = self._clock() if self._ended is None else self._ended
        waiting = 0 if self._waiting_since is None else now - self._waiting_since
        rounds = (*self._rounds, self._open.closed(now - waiting))
        return AttemptTimes(self._began, self._joining + waiting, rounds, self._stored, self._has_failed)

    def _stop_waiting(self) -> None:
        if self._waiting_since is not None:
            waited, self._waiting_since = self._clock() - self._waiting_since, None
            self._joining += waited
            self._open.began += waited


@dataclass(frozen=True)
class TimeSplit:
    """How a job's total time divides into joining, starting, training, checkpoints and waiting, in seconds."""

    seconds: Mapping[str, float]
    attempts: int
    #: Whether this breakdown of the job's time is worth showing. It is false if the job never called ``report()``,
    #: saved a checkpoint or restarted.
    is_telling: bool

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    def describe(self) -> str:
        parts = ", ".join(
            f"{name} {duration(each)}" for name, each in self.seconds.items() if each >= self.total / 1000
        )
        return f"{duration(self.total)} in {count(self.attempts, 'attempt')}: {parts}."


def split_time(attempts: Sequence[AttemptTimes]) -> TimeSplit:
    """Adds up the attempts' timings by activity. ``attempts`` are oldest first, and the last may still be running."""
    rounds = [each for attempt in attempts for each in attempt.rounds]
    training = sum(each.training for each in rounds)
    kept = _kept(rounds, attempts[-1])
    gaps = [later.began - earlier.began - earlier.seconds for earlier, later in pairwise(attempts)]
    seconds = {
        JOINING: sum(each.joining for each in attempts),
        STARTING: sum(each.starting for each in rounds),
        KEPT: kept,
        REDONE: max(0, training - kept),
        SAVING: sum(each.saving for each in rounds),
        LOADING: sum(each.loading for each in rounds),
        WAITING: sum(max(0, gap) for gap in gaps),
    }
    # Flyte starts a retry while the previous attempt's pods are still saving. That overlap must not count twice.
    overlap = sum(max(0, -gap) for gap in gaps)
    for name in (STARTING, JOINING, LOADING):
        taken = min(overlap, seconds[name])
        seconds[name], overlap = seconds[name] - taken, overlap - taken
    ran = [each for each in rounds if each.training]
    is_telling = len(attempts) > 1 or len(ran) > 1 or any(each.steps or each.saves for each in rounds)
    return TimeSplit(seconds, len(attempts), is_telling)


def tell_time_split(attempts: Sequence[AttemptTimes]) -> None:
    if (split := split_time(attempts)).is_telling:
        logger.info("%s", split.describe())


def _kept(rounds: Sequence[RoundTimes], last: AttemptTimes) -> float:
    """Returns the seconds of training whose progress was kept, leaving out work that failures and restarts undid."""
    line: list[tuple[RoundTimes, float]] = []
    for each in rounds:
        if each.resumed is not None:
            line = _up_to_checkpoint(line, each.resumed)
        elif each.steps:
            line = _up_to_step(line, each.steps[0])
        elif each.training and each is rounds[-1]:
            line = []
        line.append((each, each.training))
    if last.has_failed:
        saved = [step for step in (last.stored, *(each.resumed for each in reversed(rounds))) if step is not None]
        line = _up_to_checkpoint(line, saved[0]) if saved else []
    return sum(seconds for _, seconds in line)


def _up_to_checkpoint(line: list[tuple[RoundTimes, float]], step: int) -> list[tuple[RoundTimes, float]]:
    """Returns only the training time that the checkpoint of ``step`` preserves, dropping what came after it.

    ``line`` and the result have one (timings, seconds of training) pair for each start of the ranks.
    """
    for index, (each, _) in reversed(list(enumerate(line))):
        if (held := dict(each.saves).get(step)) is not None:
            return [*line[:index], (each, held)]
        if each.resumed == step:
            return line[:index]
    # No save of this step was recorded, because the host was lost right after it. The checkpoint is then newer than all
    # the recorded training, so all of that is kept.
    return line


def _up_to_step(line: list[tuple[RoundTimes, float]], step: float) -> list[tuple[RoundTimes, float]]:
    """Returns only the training time spent before ``step``, estimated from the steps that the ranks reported.

    This is for code that restarts without loading one of the plugin's checkpoints. The first step that it reports is
    then the only sign of how much progress it kept.
    """
    kept = []
    for each, seconds in line:
        if each.steps and step > each.steps[0]:
            share = (step - each.steps[0]) / (each.steps[1] - each.steps[0] + 1) if step <= each.steps[1] else 1
            kept.append((each, min(seconds, share * each.training)))
    return kept
