"""Uploads a job's logs, and each Flyte attempt's metric curves and timings, so that they outlive the hosts.

An attempt's record is JSON: ``{"format": 1, "times": ..., "curves": ...}``. Its curves include those of the earlier
attempts.
"""

import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from ..concurrency import Periodic, in_parallel
from ..errors import DistributedError
from ..limits import LIMITS
from ..log import logger
from ..storage.files import Storage
from ..storage.versioned_json import JsonFormat
from .history import History
from .series import Curve, Point
from .timeline import AttemptTimes

if TYPE_CHECKING:
    from ..runtime.spec import JobSpec

_RANK_LOGS = "rank-*.log"
_REQUESTS = 4

_FORMAT = JsonFormat()
_FILE = "record.json"


class RecordKeeper:
    """Periodically uploads this process's logs, and on host 0 the attempt's metric curves and timings, until closed."""

    def __init__(self, job: "JobSpec", history: History) -> None:
        logs, attempts, storage = job.stored_logs, job.attempts, job.storage.with_timeout(LIMITS.record_timeout)
        #: Set this to true to make :meth:`close` stop waiting for the uploads.
        self.is_urgent = False
        history.logs = logs or str(job.folder / "logs")
        if logs and job.keeps_output and job.plan.leads:
            logger.info("The ranks' logs are stored in %s", logs)
        self._timeout = LIMITS.last_logs_after_failure
        self._attempt = None
        if attempts and job.plan.leads:
            record = AttemptRecord(history, storage, attempts[-1], attempts[:-1])
            self._attempt = RepeatedUpload(record.store, f"The curves and times in {attempts[-1]}")
        self._logs = []
        for host in [member.host for member in job.plan.members] if logs else ():
            # The ranks' output has its own uploads, so that it never waits behind traces or thousands of other files.
            for is_output, what in ((True, "The logs"), (False, "The files of log_dir")):
                folder = LogFolder(job.log_dir(host), storage, f"{logs}/{host}", is_output=is_output)
                self._logs.append(RepeatedUpload(folder.store, f"{what} in {logs}/{host}"))

    def job_ended(self, *, has_failed: bool) -> None:
        """Starts the final uploads of the logs and the metric curves.

        It waits briefly for the curves and not at all for the logs, so that reporting a failure is not delayed.
        """
        self._timeout = LIMITS.last_logs_after_failure if has_failed else LIMITS.last_logs
        for each in self._logs:
            each.end()
        if self._attempt:
            self._attempt.wait(LIMITS.last_record)

    def close(self) -> None:
        """Waits for the last uploads of the logs and the metric curves, up to a timeout."""
        deadline = time.monotonic() + self._timeout
        for each in filter(None, [*self._logs, self._attempt]):
            each.wait(deadline - time.monotonic(), lambda: self.is_urgent)


class RepeatedUpload:
    """Repeats an upload at growing intervals. A failing upload logs one warning, and never fails the job."""

    def __init__(self, store: Callable[[], None], what: str) -> None:
        self._what, self._has_warned = what, False
        self._periodic = Periodic(
            store, _doubling_pauses(), lambda error: self._warn(f"{type(error).__name__}: {error}")
        )

    def end(self) -> None:
        """Begins the last upload, and does not wait for it."""
        self._periodic.stop()

    def wait(self, limit: float, unless: Callable[[], bool] = lambda: False) -> None:
        """Waits up to ``limit`` seconds for the final upload. Gives up early if ``unless()`` returns true."""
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


class LogFolder:
    """Uploads the ranks' output in a host's log folder, or else the other files there.

    Each call of :meth:`store` sends the files that have changed since the last.
    """

    def __init__(self, folder: Path, storage: Storage, uri: str, *, is_output: bool) -> None:
        self._folder, self._uri, self._is_output = folder, uri, is_output
        # With a budget of its own, a log does not wait behind the parts of a checkpoint.
        self._storage = replace(storage, budget=threading.Semaphore(_REQUESTS))
        self._stored: dict[Path, tuple[int, int]] = {}
        self._destinations: dict[Path, str] = {}

    def store(self) -> None:
        files = [Path(parent, name) for parent, _, names in os.walk(self._folder) for name in names]

        def failure_of(file: Path) -> Exception | None:
            try:
                self._store_if_changed(file)
            except Exception as error:
                # An upload error is ignored if the file is gone, since the user's code may have renamed it.
                return error if file.exists() else None
            return None

        own = [each for each in files if each.match(_RANK_LOGS) == self._is_output]
        for failure in filter(None, in_parallel(failure_of, own, _REQUESTS)):
            raise failure

    def _store_if_changed(self, file: Path) -> None:
        status = file.stat()
        if file.is_file() and self._stored.get(file) != (version := (status.st_size, status.st_mtime_ns)):
            if file not in self._destinations:
                self._destinations[file] = self._destination(file)
            self._storage.copy(file, self._destinations[file])
            self._stored[file] = version

    def _destination(self, file: Path) -> str:
        """Returns the URI to upload a file to. A rank's log goes under ``start-N/`` if its usual URI is taken.

        A restarted container keeps its host name, and must not overwrite the logs of the container that died.
        """
        name = file.relative_to(self._folder).as_posix()
        later = (f"{self._uri}/start-{number}/{name}" for number in itertools.count(2))
        uris = itertools.chain([f"{self._uri}/{name}"], later)
        return next(uri for uri in uris if not self._is_output or self._storage.size(uri) is None)


@dataclass(frozen=True)
class _StoredCurve:
    """A metric curve as it is stored in JSON, where a NaN becomes ``null``."""

    points: tuple[Point, ...]
    latest: float | None
    first_not_finite: tuple[int, float] | None


@dataclass(frozen=True)
class _StoredAttempt:
    """The content of an attempt's ``record.json``: its timings and its metric curves."""

    times: AttemptTimes
    curves: dict[str, _StoredCurve]


class AttemptRecord:
    """Stores this attempt's metric curves and timings, and loads those of earlier attempts into the history.

    ``own`` is this attempt's remote folder, and ``earlier`` lists the earlier attempts' folders, oldest first.
    """

    def __init__(self, history: History, storage: Storage, own: str, earlier: Sequence[str]) -> None:
        self._history, self._storage, self._own, self._earlier = history, storage, own, earlier
        self._found: dict[str, _StoredAttempt] = {}
        self._has_read_own = False

    def store(self) -> None:
        # Kubernetes restarts a killed container within the same attempt, so this attempt may already have a record.
        if not self._has_read_own:
            self._read(self._own)
            self._has_read_own = True
        try:
            for folder in self._earlier:
                # The previous attempt may still be saving, so its record is reread until it shows that attempt's end.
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
            # A damaged record.json is skipped. The deck then only lacks that attempt's curves and timings.
            with suppress(ValueError, DistributedError, msgspec.ValidationError):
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
