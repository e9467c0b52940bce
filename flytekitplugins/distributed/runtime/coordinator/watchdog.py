"""Detects hangs, deadlocks and long silences among the ranks, and collects their stacks."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace

from ...diagnosis import deadlocks
from ...diagnosis.faults import Fault, Kind
from ...diagnosis.stacks import RankState
from ...limits import LIMITS
from ...monitor.timeline import Progress
from ..protocol import messages as m

#: The ranks' stacks are logged only after a silence of at least this many training steps.
_STEPS = 10


class Watchdog:
    """Detects hangs and long silences. ``hang_timeout`` applies from the first ``report()`` until all ranks return."""

    def __init__(self, hang_timeout: float | None, now: float) -> None:
        self._hang_timeout = hang_timeout
        self._last_progress: float | None = None
        self._last_sign_of_life = now
        #: How many checkpoint calls the ranks are inside, and how many of those are writing a checkpoint's files.
        self._busy = self._writing = 0
        #: The seconds per step, measured between calls of ``report()``. It is ``None`` until a rank has made two.
        self._step: float | None = None
        self._longest_silence = 0.0
        self._has_logged = False

    def begin(self, now: float) -> None:
        """Resets the silence timer when the ranks have started, so that their start-up does not count as silence."""
        self._last_sign_of_life, self._longest_silence = now, 0

    def saw_life(self, now: float) -> None:
        self._longest_silence = max(self._longest_silence, self.silence(now))
        self._last_sign_of_life, self._has_logged = now, False

    def saw_progress(self, progress: Progress, now: float) -> None:
        self.saw_life(now)
        self._last_progress = now
        if progress.elapsed is not None and progress.calls > 0:
            self._step = progress.elapsed / progress.calls
        # The rank's first batch of reports has no timing. If it holds several report() calls, the batch interval is an
        # upper bound for the step time.
        elif progress.calls > 1:
            self._step = LIMITS.batch

    def silence(self, now: float) -> float:
        return now - self._last_sign_of_life

    def logged_silence(self) -> None:
        self._has_logged = True

    def set_busy(self, event: m.Busy, now: float) -> None:
        change = 1 if event.is_busy else -1
        self._busy += change
        self._writing += change * event.is_writing
        self.saw_life(now)
        if self._last_progress is not None:
            self._last_progress = now

    def stop_hang_clock(self) -> None:
        """Turns off ``hang_timeout`` and forgets the step time, because all ranks have returned."""
        self._last_progress = self._step = None

    def hang(self, now: float) -> Fault | None:
        if self._hang_timeout is None or self._last_progress is None:
            return None
        limit = max(self._hang_timeout, LIMITS.checkpoint) if self._busy else self._hang_timeout
        if now - self._last_progress <= limit + LIMITS.batch:
            return None
        if self._busy:
            return Fault(kind=Kind.HUNG, summary=f"a checkpoint has taken more than {limit:g} s", retryable=True)
        summary = f"no rank has called report() for {limit:g} s (hang_timeout)"
        return Fault(kind=Kind.HUNG, summary=summary, retryable=True)

    def is_quiet(self, now: float, *, are_ranks_waiting: bool) -> bool:
        """Returns whether the ranks have been silent long enough to log their stacks.

        A running ``hang_timeout`` reports a silence by itself, but it is paused while the ranks write a checkpoint.
        """
        is_timed = self._hang_timeout is not None and self._last_progress is not None
        if self._has_logged or (is_timed and not self._writing):
            return False
        can_judge = self._writing or ((self._step is not None or are_ranks_waiting) and not self._busy)
        # A job that has recovered from a long silence, such as an evaluation, will probably have another as long.
        limit = max(_STEPS * (self._step or 0), 2 * self._longest_silence)
        return self.silence(now) > max(limit, LIMITS.least_quiet if can_judge else LIMITS.quiet)


class StackCollection:
    """Collects the ranks' answers to one request for their stacks."""

    def __init__(self, world_size: int, now: float) -> None:
        self._world_size, self._due = world_size, now + LIMITS.stacks
        self.by_rank: dict[int, RankState] = {}

    def is_over(self, now: float, failed_ranks: Set[int]) -> bool:
        # Compare the counts first, so that a large job does not compute a set union at every message.
        if len(self.by_rank) + len(failed_ranks) < self._world_size:
            return now >= self._due
        return now >= self._due or len(self.by_rank.keys() | failed_ranks) >= self._world_size


class Standstills:
    """Tracks the ranks that have been blocked for some seconds, and looks for a deadlock among them.

    ``barrier_of`` returns the barrier at which a rank waits now, which may be newer than the rank's last report.
    """

    def __init__(self, barrier_of: Callable[[int], m.AtBarrier | None]) -> None:
        self._barrier_of = barrier_of
        self._ranks: dict[int, tuple[RankState, m.AtBarrier | None]] = {}
        self._check_at: float | None = None

    def __bool__(self) -> bool:
        return bool(self._ranks)

    def add(self, rank: int, standstill: m.Standstill, now: float) -> None:
        barrier = self._barrier_of(rank) if standstill.is_at_barrier else None
        self._ranks[rank] = RankState(record=standstill.record), barrier
        # Check a little later, since the other ranks of a deadlock report at about the same time.
        if self._check_at is None:
            self._check_at = now + LIMITS.batch

    def remove(self, rank: int) -> None:
        self._ranks.pop(rank, None)

    def deadlock(self, hosts: Sequence[str], now: float) -> Fault | None:
        if self._check_at is None or now < self._check_at:
            return None
        self._check_at = None
        return deadlocks.prove(self._current(), hosts)

    def _current(self) -> Mapping[int, RankState]:
        return {
            rank: replace(each, barrier=barrier.name) if barrier and barrier is self._barrier_of(rank) else each
            for rank, (each, barrier) in self._ranks.items()
        }
