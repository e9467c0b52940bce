"""Measures for how long checkpoints hold up a rank's work."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from ..runtime.job import Worker


class Stopwatch:
    """Rank 0's times stand for the job's. A call within another counts once, and one on another thread not at all."""

    def __init__(self, worker: "Worker") -> None:
        self._worker, self._owner = worker, (os.getpid(), threading.get_ident())
        self._is_running = False
        #: The checkpoint that the running call has saved or found.
        self.step: int | None = None

    @contextmanager
    def timing(self, activity: Literal["saving", "loading"]) -> Iterator[None]:
        if self._is_running or self._worker.place.rank != 0 or self._owner != (os.getpid(), threading.get_ident()):
            yield
            return
        self._is_running, self.step, began = True, None, time.monotonic()
        try:
            yield
        finally:
            self._is_running = False
            self._worker.client.spent(activity, time.monotonic() - began, self.step)
