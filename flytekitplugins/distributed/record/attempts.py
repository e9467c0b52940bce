"""An attempt's curves and times in the store, from which host 0 of a later attempt goes on.

The file is JSON: ``{"format": 1, "times": ..., "curves": ...}``. Its curves include those of the attempts before it.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from ..checkpoints.storage import Storage
from ..errors import DistributedError
from ..monitor.history import History
from ..monitor.series import Curve, Point
from ..monitor.timeline import AttemptTimes
from ..storage.versioned_json import JsonFormat

_FORMAT = JsonFormat()
_FILE = "record.json"


@dataclass(frozen=True)
class _StoredCurve:
    """A curve in JSON, which has no NaN."""

    points: tuple[Point, ...]
    latest: float | None
    first_not_finite: tuple[int, float] | None


@dataclass(frozen=True)
class _StoredAttempt:
    """The whole file."""

    times: AttemptTimes
    curves: dict[str, _StoredCurve]


class AttemptRecord:
    """``own`` is this attempt's folder in the store, and ``earlier`` has those of the others, oldest first."""

    def __init__(self, history: History, storage: Storage, own: str, earlier: Sequence[str]) -> None:
        self._history, self._storage, self._own, self._earlier = history, storage, own, earlier
        self._found: dict[str, _StoredAttempt] = {}
        self._has_read_own = False

    def store(self) -> None:
        # Kubernetes starts a killed container again within its attempt, so the file may hold that container's record.
        if not self._has_read_own:
            self._read(self._own)
            self._has_read_own = True
        try:
            for folder in self._earlier:
                # The attempt just before this one may still be saving, and so is read until it has recorded its end.
                if folder not in self._found or not self._found[folder].times.has_failed:
                    self._read(folder)
        finally:
            self._tell_history()
            job = self._history.snapshot()
            curves = {name: _StoredCurve(c.points, c.latest, c.first_not_finite) for name, c in job.metrics.items()}
            data = msgspec.json.encode(_FORMAT.stamp(times=job.attempts[-1], curves=curves))
            self._storage.write(f"{self._own}/{_FILE}", data)

    def _read(self, folder: str) -> None:
        if data := self._storage.read(f"{folder}/{_FILE}"):
            with suppress(ValueError, DistributedError, msgspec.ValidationError):  # That only leaves a gap.
                self._found[folder] = msgspec.convert(_FORMAT.decode(folder, data), _StoredAttempt)

    def _tell_history(self) -> None:
        found = {folder: self._found[folder] for folder in (*self._earlier, self._own) if folder in self._found}
        curves = {
            name: Curve(c.points, math.nan if c.latest is None else c.latest, c.first_not_finite)
            for each in found.values()
            for name, c in each.curves.items()
        }
        container = found.pop(self._own, None)
        self._history.go_on_from(
            [each.times for each in found.values()], curves, container.times if container else None
        )
