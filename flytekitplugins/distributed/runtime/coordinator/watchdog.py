"""Notices that a job has hung, or that it has been quiet for long."""

from ...diagnosis.faults import Fault, Kind
from ...limits import LIMITS


class Watchdog:
    """One round's hang clock, in the coordinator. It runs from the first ``report()`` until all ranks have returned."""

    def __init__(self, hang_timeout: float | None, now: float) -> None:
        self._hang_timeout = hang_timeout
        self._last_progress: float | None = None
        self._last_sign_of_life = now
        self._busy_ranks: set[int] = set()

    def saw_life(self, now: float) -> None:
        self._last_sign_of_life = now

    def saw_progress(self, now: float) -> None:
        self._last_progress = self._last_sign_of_life = now

    def set_busy(self, rank: int, is_busy: bool, now: float) -> None:
        (self._busy_ranks.add if is_busy else self._busy_ranks.discard)(rank)
        self.saw_life(now)
        if self._last_progress is not None:
            self._last_progress = now

    def stop_hang_clock(self) -> None:
        self._last_progress = None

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

    def is_quiet(self, now: float) -> bool:
        """Whether there has long been no report and no output, and the hang clock is not there to end the job."""
        is_running = self._hang_timeout is not None and self._last_progress is not None
        return not is_running and now - self._last_sign_of_life > LIMITS.quiet
