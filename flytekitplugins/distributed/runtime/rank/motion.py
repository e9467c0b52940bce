"""Tells the coordinator whether a rank's collectives are moving, so that it can look for a deadlock when they stop."""

import time

from ...frameworks.collectives import Recorder
from ...limits import LIMITS
from ..protocol import messages as m


class Motion:
    """Polled by a rank's listener. It reads the whole record only during a standstill, because that takes a while."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._counters: object = None
        self._waiting_with: m.RankEvent | None = None
        self._polled_at = self._read_at = time.monotonic()
        #: What the coordinator has been told of the present standstill.
        self._told: m.Standstill | None = None

    def news(self, waiting_with: m.RankEvent | None) -> m.Pulse | m.Standstill | None:
        """``waiting_with`` is the message to which the user's function awaits the answer, if it does."""
        if (now := time.monotonic()) - self._polled_at < LIMITS.batch / 2:
            return None
        self._polled_at, counters = now, self._recorder.counters()
        if counters != self._counters or waiting_with is not self._waiting_with:
            has_news = counters != self._counters or self._told is not None
            self._counters, self._waiting_with, self._read_at, self._told = counters, waiting_with, now, None
            return m.Pulse(time.time()) if has_news else None
        is_at_barrier = isinstance(waiting_with, m.AtBarrier | m.Done)
        if now - self._read_at < LIMITS.standstill or not (is_at_barrier or self._recorder.may_have_open()):
            return None
        # It is read again and again, since the function may begin to wait for a collective long after its call.
        self._read_at, record = now, self._recorder.read()
        standstill = m.Standstill(record, is_at_barrier) if record and (is_at_barrier or record.has_open) else None
        if standstill in (None, self._told):
            return None
        self._told = standstill
        return standstill
