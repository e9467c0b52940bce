"""Notices that a job has hung, or that it has been quiet for long."""

from collections import Counter

from ...diagnosis.faults import Fault, Kind
from ...limits import LIMITS
from ...monitor.timeline import Progress

#: A silence is long if it has lasted this many of the job's steps.
_STEPS = 10


class Watchdog:
    """One round's hang clock, in the coordinator. It runs from the first ``report()`` until all ranks have returned."""

    def __init__(self, hang_timeout: float | None, now: float) -> None:
        self._hang_timeout = hang_timeout
        self._last_progress: float | None = None
        self._last_sign_of_life = now
        #: By rank, how many checkpoint calls it is in. They nest, and several threads may make them.
        self._busy_ranks: Counter[int] = Counter()
        #: Seconds between two reports, once a rank has made two.
        self._step: float | None = None
        self._longest_silence = 0.0
        self._has_logged = False

    def begin(self, now: float) -> None:
        """The ranks have started. The time that they took for that is no silence of theirs."""
        self._last_sign_of_life, self._longest_silence = now, 0

    def saw_life(self, now: float) -> None:
        self._longest_silence = max(self._longest_silence, self.silence(now))
        self._last_sign_of_life, self._has_logged = now, False

    def saw_progress(self, progress: Progress, now: float) -> None:
        self.saw_life(now)
        self._last_progress = now
        if progress.elapsed is not None and progress.calls > 0:
            self._step = progress.elapsed / progress.calls
        elif progress.calls > 1:  # They were all made within the rank's first batch.
            self._step = LIMITS.batch

    def silence(self, now: float) -> float:
        return now - self._last_sign_of_life

    def logged_silence(self) -> None:
        self._has_logged = True

    def set_busy(self, rank: int, is_busy: bool, now: float) -> None:
        self._busy_ranks[rank] += 1 if is_busy else -1
        if self._busy_ranks[rank] <= 0:
            del self._busy_ranks[rank]
        self.saw_life(now)
        if self._last_progress is not None:
            self._last_progress = now

    def stop_hang_clock(self) -> None:
        """All ranks have returned, so the length of their steps no longer says anything either."""
        self._last_progress = self._step = None

    def hang(self, now: float) -> Fault | None:
        if self._hang_timeout is None or self._last_progress is None:
            return None
        limit = max(self._hang_timeout, LIMITS.checkpoint) if self._busy_ranks else self._hang_timeout
        if now - self._last_progress <= limit + LIMITS.batch:
            return None
        if self._busy_ranks:
            return Fault(kind=Kind.HUNG, summary=f"a checkpoint has taken more than {limit:g} s", retryable=True)
        summary = f"no rank has called report() for {limit:g} s (hang_timeout)"
        return Fault(kind=Kind.HUNG, summary=summary, retryable=True)

    def is_quiet(self, now: float, *, are_ranks_waiting: bool) -> bool:
        """Whether there has long been no sign of life, and the hang clock is not there to end the job."""
        if self._has_logged or (self._hang_timeout is not None and self._last_progress is not None):
            return False
        can_judge = (self._step is not None or are_ranks_waiting) and not self._busy_ranks
        # A job that has come back from a long silence, as for an evaluation, will probably have another like it.
        limit = max(_STEPS * (self._step or 0), 2 * self._longest_silence)
        return self.silence(now) > max(limit, LIMITS.least_quiet if can_judge else LIMITS.quiet)
