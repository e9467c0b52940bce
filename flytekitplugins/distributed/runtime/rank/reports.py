"""A rank's calls of ``report()`` between two batches, thinned to a bounded and even sample."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from ...monitor.observer import Progress

_MOST_SAMPLES = 32
_MOST_METRIC_SETS = 64

#: The call's number, its step and its metrics.
_Sample = tuple[int, float, Mapping[str, float]]


@dataclass(slots=True)
class _Thinned:
    last: _Sample
    kept: list[_Sample] = field(default_factory=list)
    seen: int = 0
    stride: int = 1


class Reports:
    """``add`` is on the training loop's path: it takes no lock and does no I/O. One other thread may ``take``."""

    def __init__(self) -> None:
        self._calls = self._calls_taken = 0
        self._last_call = 0.0
        self._last_call_taken: float | None = None
        # By the metrics' names, so that one reported once an epoch is not crowded out by those of every step.
        self._samples: dict[tuple[str, ...], _Thinned] = {}

    def add(self, step: float | None, metrics: Mapping[str, float]) -> None:
        self._calls = calls = self._calls + 1
        self._last_call = time.monotonic()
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
        """The calls since the last batch, or ``None`` if there has been no call."""
        calls, last_call = self._calls, self._last_call
        if calls == self._calls_taken:
            return None
        samples, self._samples = self._samples, {}
        by_call = {sample[0]: sample[1:] for each in list(samples.values()) for sample in [*each.kept, each.last]}
        batch = Progress(
            calls=calls - self._calls_taken,
            elapsed=None if self._last_call_taken is None else last_call - self._last_call_taken,
            samples=[by_call[call] for call in sorted(by_call)],
        )
        self._calls_taken, self._last_call_taken = calls, last_call
        return batch
