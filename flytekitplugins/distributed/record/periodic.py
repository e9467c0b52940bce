"""Keeps something stored while the job runs, and once more when it has ended."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait

from ..concurrency import Periodic
from ..limits import LIMITS
from ..log import logger


class RepeatedUpload:
    """Calls ``store`` at growing intervals. A store that fails costs one warning, and never the job."""

    def __init__(self, store: Callable[[], None], what: str) -> None:
        self._what, self._has_warned = what, False
        self._periodic = Periodic(
            store, _doubling_pauses(), lambda error: self._warn(f"{type(error).__name__}: {error}")
        )

    def end(self) -> None:
        """Begins the last upload, and does not wait for it."""
        self._periodic.stop()

    def wait(self, limit: float, unless: Callable[[], bool] = lambda: False) -> None:
        """Waits up to ``limit`` seconds for the last upload, or only briefly once ``unless`` returns true."""
        ended, deadline = self._periodic.stop(), time.monotonic() + limit
        while not wait([ended], min(deadline - time.monotonic(), LIMITS.last_record)).done:
            if unless() or time.monotonic() >= deadline:
                self._warn("the store did not take all of it in time")
                return

    def _warn(self, why: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s may be incomplete (%s). That does not fail the task.", self._what, why)


def _doubling_pauses() -> Iterator[float]:
    pause = LIMITS.first_record
    while True:
        yield pause
        pause = min(2 * pause, LIMITS.later_record)
