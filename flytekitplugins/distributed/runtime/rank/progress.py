"""Prepares a rank's progress messages: batches of its ``report()`` calls, and whether its collectives advance."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from ...frameworks.collectives import Recorder
from ...limits import LIMITS
from ...monitor.history import MAX_METRICS, WORK_METRIC
from ...monitor.timeline import Progress
from ..protocol import messages as m

_MOST_SAMPLES = 32
_MOST_METRIC_SETS = 64
#: How many metric names a rank sends: one more than the deck shows, so that the deck can say some were left out.
_MOST_NAMES = MAX_METRICS + 1

#: One call of ``report()``: its sequence number, its step and its metrics.
_Sample = tuple[int, float, Mapping[str, float]]


@dataclass(slots=True)
class _Thinned:
    """A sample of the ``report()`` calls that share their metric names: every ``stride``-th call, and the last one."""

    last: _Sample
    kept: list[_Sample] = field(default_factory=list)
    seen: int = 0
    stride: int = 1


class Reports:
    """Collects a rank's ``report()`` calls into batches. ``add`` runs in the training loop, so it never blocks.

    A batch stays small however much is reported, because stop and checkpoint messages queue behind it.
    """

    def __init__(self) -> None:
        self._calls = self._calls_taken = 0
        self.last_call = self._first_call = 0.0
        #: The metric names that are sent to the coordinator. Names beyond ``_MOST_NAMES`` are dropped.
        self._names: dict[str, None] = {}
        self._last_call_taken: float | None = None
        # Samples are kept per set of metric names, so that per-step metrics do not crowd out a per-epoch metric.
        self._samples: dict[tuple[str, ...], _Thinned] = {}

    def add(self, step: float | None, metrics: Mapping[str, float]) -> None:
        self._calls = calls = self._calls + 1
        self.last_call = time.monotonic()
        if calls == 1:
            self._first_call = self.last_call
        sample, samples, names = (calls, calls if step is None else step, metrics), self._samples, tuple(metrics)
        thinned = samples.get(names)
        if thinned is None:
            if len(samples) == _MOST_METRIC_SETS:
                return
            thinned = samples[names] = _Thinned(sample)
        thinned.last = sample
        if thinned.seen % thinned.stride == 0:
            thinned.kept.append(sample)
            if len(thinned.kept) == _MOST_SAMPLES:
                del thinned.kept[1::2]
                thinned.stride *= 2
        thinned.seen += 1

    def take(self) -> Progress | None:
        """Returns a batch of the ``report()`` calls since the last batch, or ``None`` if there were none."""
        calls, last_call = self._calls, self.last_call
        if calls == self._calls_taken:
            return None
        samples, self._samples = self._samples, {}
        by_call = {sample[0]: sample for each in list(samples.values()) for sample in [*each.kept, each.last]}
        batch = Progress(
            calls=calls - self._calls_taken,
            elapsed=None if self._last_call_taken is None else last_call - self._last_call_taken,
            samples=[(step, self._narrowed(metrics)) for _, (_, step, metrics) in sorted(by_call.items())],
            ages=(time.monotonic() - self._first_call, time.monotonic() - last_call),
        )
        self._calls_taken, self._last_call_taken = calls, last_call
        return batch

    def _narrowed(self, metrics: Mapping[str, float]) -> dict[str, float]:
        for name in metrics:
            if len(self._names) == _MOST_NAMES:
                break
            self._names[name] = None
        return {name: metrics[name] for name in (*self._names, WORK_METRIC) if name in metrics}


class CollectivePoller:
    """Polls whether a rank's collectives advance. It reads their full record, which is slow, only when they stall."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._counters: object = None
        self._waiting_with: m.RankEvent | None = None
        self._polled_at = self._read_at = time.monotonic()
        #: The last ``Standstill`` that was sent for the current stall, so that it is not sent twice.
        self._told: m.Standstill | None = None
        self._has_warned = False

    def news(self, waiting_with: m.RankEvent | None) -> m.Pulse | m.Standstill | m.Warned | None:
        """Returns a ``Pulse`` if the collectives have advanced, a ``Standstill`` if they have stalled, or ``None``.

        ``waiting_with`` is the message whose answer the user's function is waiting for, if any. If their record cannot
        be read, it returns a warning once.
        """
        if self._recorder.problem and not self._has_warned:
            self._has_warned = True
            return m.Warned(self._recorder.problem)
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
        # Keep rereading the record of collectives during a stall, since the user's code may only later begin to wait
        # for an asynchronous collective.
        self._read_at, record = now, self._recorder.read()
        standstill = m.Standstill(record, is_at_barrier) if record and (is_at_barrier or record.has_open) else None
        if standstill in (None, self._told):
            return None
        self._told = standstill
        return standstill
