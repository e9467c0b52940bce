"""Records a job's events in bounded memory, and gives snapshots of them to the status line and the deck."""

import math
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from ..frameworks.collectives import Arrivals
from ..log import logger
from .lateness import Lateness
from .series import Curve, Series, continued
from .timeline import Activity, AttemptTimes, Progress, Timeline

#: The largest step that is recorded. Above it, a float cannot distinguish consecutive integers.
LARGEST_STEP = 2**53
#: The decay per batch in the moving average of the step time, which makes it reflect about the last ten batches.
_DECAY = 0.9

State = Literal["starting", "joining", "running", "failing", "succeeded", "failed"]

#: The name of the metric in which a rank can report its own time per step, without the wait for its peers.
WORK_METRIC = "work_seconds"

MAX_METRICS = 24
MAX_LINES = 10
MAX_FAILURES = 10
MAX_CHECKPOINTS = 20
MAX_WARNINGS = 20
_NAME_LENGTH = 80
_LINE_LENGTH = 300
_WARNING_LENGTH = 2000
_FAILURE_LENGTH = 50_000

# Matches terminal escape sequences, control characters other than tab and newline, and lone surrogates.
_UNPRINTABLE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True)
class Pace:
    """A moving average of the seconds per step, kept as two decaying sums."""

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
    """A rank's latest step, speed and output lines."""

    step: float | None = None
    #: The rank's time per step, measured between its calls of ``report()``.
    pace: Pace = Pace()
    #: The rank's time per step without waiting for peers, as it reported in the ``work_seconds`` metric.
    work: Pace = Pace()
    lines: tuple[str, ...] = ()


@dataclass(frozen=True)
class Failure:
    """One failure of the job's ranks, as the deck shows it."""

    #: When the ranks failed, in seconds since the job began.
    at: float
    restart: int
    rank: int | None
    #: The last step that was reported before the failure.
    step: float | None
    cause: str
    details: str


@dataclass(frozen=True)
class SavedCheckpoint:
    """A checkpoint that the job has saved, as the deck shows it."""

    at: float
    step: int
    uri: str


@dataclass(frozen=True)
class Snapshot:
    """The state of the job at one moment. Its strings are free of control characters, but are not HTML-escaped."""

    state: State
    elapsed: float
    #: How many hosts have joined, and how many are expected.
    joined: tuple[int, int]
    restart: int
    #: The host name of each rank. It is empty until the ranks have started.
    hosts: tuple[str, ...]
    ranks: Mapping[int, RankRecord]
    #: The record of the lowest rank that calls ``report()``. Its step and speed are shown as the job's.
    leader: RankRecord
    #: The fraction of a step in which each rank is not waiting for a slower rank. It is empty until measured.
    busy_shares: Mapping[int, float]
    metrics: Mapping[str, Curve]
    #: Whether some metrics were dropped, because more than ``MAX_METRICS`` names were reported.
    metrics_dropped: bool
    #: The job's most recent failures, oldest first.
    failures: tuple[Failure, ...]
    checkpoints: tuple[SavedCheckpoint, ...]
    checkpoint_count: int
    #: The job's first few distinct warnings.
    warnings: tuple[str, ...]
    #: The timings of all Flyte attempts so far, ending with the current one.
    attempts: tuple[AttemptTimes, ...]
    #: Where the hosts' log folders are kept.
    logs: str | None


class History:
    """Records the job's events on host 0. Any thread may take a snapshot, and ``version`` rises with every change.

    A job with a Flyte deck passes ``show_tab(title, html)``, which receives the tabs that ranks make. Only such a job
    looks for stragglers, because each survey pauses every rank for some milliseconds.
    """

    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        *,
        show_tab: Callable[[str, str], None] | None = None,
        head_start: float = 0,
    ) -> None:
        self.version = 0
        #: Where the hosts' log folders are kept.
        self.logs: str | None = None
        self._timeline = Timeline(clock, head_start)
        self._earlier_attempts: tuple[AttemptTimes, ...] = ()
        self._earlier_container: AttemptTimes | None = None
        self._earlier_curves: Mapping[str, Curve] = {}
        self._lock = threading.Lock()
        self._clock = clock
        self._began = clock()
        self._took: float | None = None
        self._state: State = "starting"
        self._joined = (0, 0)
        self._restart = 0
        self._hosts: tuple[str, ...] = ()
        self._ranks: dict[int, RankRecord] = {}
        self._leader: int | None = None
        self._show_tab = show_tab
        #: For each deck tab's title, the rank whose tab is shown.
        self._tab_authors: dict[str, int] = {}
        self._lateness: Lateness | None = None
        self._series: dict[str, Series] = {}
        self._metrics_dropped = False
        self._failures: deque[Failure] = deque(maxlen=MAX_FAILURES)
        self._checkpoints: deque[SavedCheckpoint] = deque(maxlen=MAX_CHECKPOINTS)
        self._checkpoint_count = 0
        self._warnings: list[str] = []

    def go_on_from(
        self, attempts: Sequence[AttemptTimes], curves: Mapping[str, Curve], container: AttemptTimes | None = None
    ) -> None:
        """Sets the timings and metric curves of earlier attempts, and of an earlier container of this attempt.

        Each call replaces the values of the previous call.
        """
        with self._changing():
            self._earlier_attempts, self._earlier_container = tuple(attempts), container
            self._earlier_curves = {_one_line(name, _NAME_LENGTH): curve for name, curve in curves.items()}

    def joining(self, present: int, expected: int) -> None:
        """Records that another host has joined."""
        with self._changing():
            self._timeline.joining(present >= expected)
            self._joined = (present, expected)
            # A host may join an elastic job that is already running. The job's state then stays as it is.
            if self._state in ("starting", "joining"):
                self._state = "joining" if present < expected else "starting"

    def started(self, restart: int, hosts: Sequence[str]) -> None:
        """Records that all ranks have started. ``hosts`` has the host name of each rank."""
        with self._changing():
            self._timeline.started()
            if restart != self._restart:
                self._leader = None
                self._ranks = {rank: RankRecord(lines=old.lines) for rank, old in self._ranks.items()}
                for series in self._series.values():
                    series.restart()
            self._state, self._restart = "running", restart
            self._hosts = tuple(_one_line(host, _LINE_LENGTH) for host in hosts)
            self._lateness = Lateness(hosts, self._clock()) if self._show_tab and len(hosts) > 1 else None

    def progressed(self, rank: int, progress: Progress) -> None:
        """Records a batch of a rank's ``report()`` calls."""
        samples = [(step, metrics) for step, metrics in progress.samples if abs(step) <= LARGEST_STEP]
        if not samples:
            return
        with self._changing():
            self._timeline.progressed(rank, progress, samples[0][0], samples[-1][0])
            old = self._ranks.get(rank, RankRecord())
            step, pace, work = samples[-1][0], old.pace, old.work
            if old.step is not None and progress.elapsed is not None:
                pace = pace.after(progress.elapsed, step - old.step)
            if own := [m[WORK_METRIC] for _, m in samples if 0 <= m.get(WORK_METRIC, math.nan) < math.inf]:
                work = work.after(sum(own), len(own))
            self._ranks[rank] = RankRecord(step, pace, work, old.lines)
            if self._leader is None or rank < self._leader:
                self._leader = rank
            for at, metrics in samples:
                for name, value in metrics.items():
                    self._record(name, rank, at, value)

    def read_clock(self, rank: int, clock: float) -> None:
        """Records a reading of a rank's wall clock, from which its host's clock offset is estimated."""
        if self._lateness and self._state == "running":
            self._lateness.read_clock(rank, clock, self._clock())

    def wants_arrivals(self) -> bool:
        """Returns whether it is time to ask all ranks when they entered their collectives, to find stragglers."""
        return self._lateness is not None and self._leader is not None and self._lateness.begin_survey(self._clock())

    def arrived(self, rank: int, arrivals: Arrivals) -> None:
        """Records when a rank entered its recent collectives, for the straggler survey."""
        if self._lateness:
            self._lateness.add_answer(rank, arrivals, self._leading().pace.per_step or 0)

    def printed(self, rank: int, lines: Sequence[str]) -> None:
        """Records the latest lines of a rank's output."""
        # A progress bar redraws itself after a carriage return; only its last state was meant to be seen.
        shown = [_one_line(line.rstrip().rpartition("\r")[2], _LINE_LENGTH) for line in lines[-MAX_LINES:]]
        with self._changing():
            old = self._ranks.get(rank, RankRecord())
            self._ranks[rank] = replace(old, lines=(*old.lines, *shown)[-MAX_LINES:])

    def checkpointed(self, step: int, uri: str) -> None:
        """Records that a checkpoint has been stored for all ranks."""
        with self._changing():
            self._checkpoints.append(SavedCheckpoint(self._elapsed(), step, _one_line(uri, 2048)))
            self._checkpoint_count += 1
            self._timeline.checkpointed(step)

    def spent(self, activity: Activity, seconds: float, step: int | None, is_stopping: bool = False) -> None:
        """Records how long rank 0 was blocked by saving or loading the checkpoint of ``step``."""
        with self._changing():
            self._timeline.spent(activity, seconds, step, is_stopping)

    def warned(self, text: str) -> None:
        """Records and logs a warning, unless it is a duplicate. Any thread may call this."""
        line = _one_line(text, _WARNING_LENGTH)
        with self._changing():
            if line in self._warnings:
                return
            if len(self._warnings) < MAX_WARNINGS:
                self._warnings.append(line)
        logger.warning("%s", text)

    def made_tabs(self, rank: int, html: Mapping[str, str]) -> None:
        """Shows a rank's HTML tabs in the deck. If several ranks use the same title, the lowest rank's tab is shown."""
        for title, page in html.items():
            if self._show_tab and rank <= self._tab_authors.get(title, rank):
                self._tab_authors[title] = rank
                self._show_tab(title, page)
                self.version += 1

    def failed(self, restart: int, rank: int | None, text: str) -> None:
        """Records a failure. The first line of ``text`` is the cause, and a traceback or the ranks' stacks follow."""
        if len(text) > _FAILURE_LENGTH:
            # Cut out the middle, since the cause comes first and a traceback's innermost frame last.
            text = f"{text[: _FAILURE_LENGTH // 2]}\n[...]\n{text[-_FAILURE_LENGTH // 2 :]}"
        cause, _, details = _UNPRINTABLE.sub("", text).partition("\n")
        with self._changing():
            self._state = "failing"
            self._timeline.failed()
            self._failures.append(
                Failure(self._elapsed(), restart, rank, self._leading().step, cause, details.strip("\n"))
            )

    def finished(self, succeeded: bool) -> None:
        """Records that the job has ended."""
        with self._changing():
            self._timeline.finished(succeeded)
            self._state, self._took = "succeeded" if succeeded else "failed", self._elapsed()

    def attempts(self) -> tuple[AttemptTimes, ...]:
        with self._lock:
            return self._attempts()

    def snapshot(self) -> Snapshot:
        with self._lock:
            return Snapshot(
                state=self._state,
                elapsed=self._elapsed(),
                joined=self._joined,
                restart=self._restart,
                hosts=self._hosts,
                ranks=dict(self._ranks),
                leader=self._leading(),
                busy_shares=self._lateness.busy_shares if self._lateness else {},
                metrics=self._curves(),
                metrics_dropped=self._metrics_dropped,
                failures=tuple(self._failures),
                checkpoints=tuple(self._checkpoints),
                checkpoint_count=self._checkpoint_count,
                warnings=tuple(self._warnings),
                attempts=self._attempts(),
                logs=self.logs,
            )

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            self.version += 1
            yield

    def _attempts(self) -> tuple[AttemptTimes, ...]:
        return (*self._earlier_attempts, self._timeline.times().after(self._earlier_container))

    def _curves(self) -> dict[str, Curve]:
        curves = dict(self._earlier_curves)
        for name, series in self._series.items():
            curves[name] = continued(curves[name], series.curve()) if name in curves else series.curve()
        return dict(list(curves.items())[-MAX_METRICS:])

    def _elapsed(self) -> float:
        return self._clock() - self._began if self._took is None else self._took

    def _leading(self) -> RankRecord:
        return RankRecord() if self._leader is None else self._ranks[self._leader]

    def _record(self, name: str, rank: int, step: float, value: float) -> None:
        if name not in self._series:
            name = _one_line(name, _NAME_LENGTH)
        if name not in self._series:
            if len(self._series) == MAX_METRICS:
                self._metrics_dropped = True
                return
            self._series[name] = Series()
        self._series[name].add(rank, step, value)


def _one_line(text: str, length: int) -> str:
    # Truncate before removing control characters too, so that a huge line costs no more than a short one.
    line = _UNPRINTABLE.sub("", text[: 8 * length]).replace("\n", " ").expandtabs(4)
    return line if len(line) <= length else f"{line[: length - 3]}..."
