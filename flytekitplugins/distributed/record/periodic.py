"""A thread of the task process that keeps something stored while the job runs, and once more when it has ended."""

import threading
import time
from collections.abc import Callable

from ..limits import LIMITS
from ..log import logger


class Periodic:
    """Calls ``store`` at growing intervals. A store that fails costs one warning, and never the job."""

    def __init__(self, store: Callable[[], None], what: str) -> None:
        self._store, self._what = store, what
        self._has_warned = False
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._run, name="distributed-record", daemon=True)
        self._thread.start()

    def end(self) -> None:
        """Begins the last call, and does not wait for it."""
        self._ending.set()

    def wait(self, limit: float, unless: Callable[[], bool] = lambda: False) -> None:
        self.end()
        deadline = time.monotonic() + limit
        while True:
            self._thread.join(min(max(0, deadline - time.monotonic()), LIMITS.last_record))
            if not self._thread.is_alive() or unless() or time.monotonic() >= deadline:
                break
        if self._thread.is_alive():
            self._warn("the store did not take all of it in time")

    def _run(self) -> None:
        pause = LIMITS.first_record
        while not self._ending.wait(pause):
            self._try()
            pause = min(2 * pause, LIMITS.later_record)
        self._try()

    def _try(self) -> None:
        try:
            self._store()
        except Exception as error:
            self._warn(f"{type(error).__name__}: {error}")

    def _warn(self, why: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s may be incomplete (%s). That does not fail the task.", self._what, why)
