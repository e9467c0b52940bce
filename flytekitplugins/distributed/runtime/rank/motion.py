"""Tells the coordinator whether a rank's collectives are moving, so that it can look for a deadlock when they stop."""

import time

from ...frameworks.collectives import Recorder
from ...limits import LIMITS
from ..protocol import messages as m


class Motion:
    """Polled by a rank's listener. It reads the whole record only once per standstill, because that takes a while."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._counters: object = None
        self._waiting_with: m.RankEvent | None = None
        self._polled_at = self._changed_at = time.monotonic()
        self._has_read = False

    def news(self, waiting_with: m.RankEvent | None) -> m.Pulse | m.Standstill | None:
        """``waiting_with`` is the message to which the user's function awaits the answer, if it does."""
        if (now := time.monotonic()) - self._polled_at < LIMITS.batch / 2:
            return None
        self._polled_at, counters = now, self._recorder.counters()
        if counters != self._counters or waiting_with is not self._waiting_with:
            has_news = counters != self._counters or self._has_read
            self._counters, self._waiting_with, self._changed_at, self._has_read = counters, waiting_with, now, False
            return m.Pulse(time.time()) if has_news else None
        is_at_barrier = isinstance(waiting_with, m.AtBarrier | m.Done)
        if self._has_read or now - self._changed_at < LIMITS.standstill:
            return None
        if not (is_at_barrier or self._recorder.may_have_open()):
            return None
        self._has_read, record = True, self._recorder.read()
        return m.Standstill(record, is_at_barrier) if record and (is_at_barrier or record.has_open) else None
