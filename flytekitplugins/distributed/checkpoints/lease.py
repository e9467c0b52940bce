"""A job's lease: a file in the checkpoint store that tells a retry whether to wait for a checkpoint or a result.

A retry can start while the previous attempt is still saving, and the two share only the store. A job that is saving or
stopping rewrites its lease every few seconds. A lease that has stopped changing therefore belongs to a dead job, and no
two hosts' clocks have to be compared.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass

from ..limits import LIMITS
from ..log import logger
from ..storage.files import Storage
from .format import FORMAT, Origin

RENEWAL_SECONDS = 2.0
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class _Status:
    """The fields of a lease that a later attempt polls."""

    #: How many seconds a later attempt should wait: 0 while training, the grace period while saving, and what is left
    #: of the grace period after a stop signal.
    wait: float
    stopping: bool
    renewals: int


class Lease:
    """Writes, renews and removes this job's own lease file. Any thread may use it."""

    def __init__(self, storage: Storage, origin: Origin, grace: float) -> None:
        self._storage, self._origin, self._grace = storage, origin, grace
        self._lock = threading.Lock()
        #: The URI of the lease file, or ``None`` before it is posted and after it is withdrawn.
        self.uri: str | None = None
        self.saving = False
        self._stop_by: float | None = None
        self._renewals = 0
        #: Whether the stored lease may still ask later attempts to wait, so that one more write is needed to clear it.
        self._may_ask_to_wait = False

    @property
    def stopping(self) -> bool:
        return self._stop_by is not None

    def stop(self) -> None:
        if self._stop_by is None:
            self._stop_by = self._storage.clock.now() + self._grace

    def go_on(self) -> None:
        """Clears the stopping state, because the ranks are restarting."""
        self._stop_by = None

    def post(self, uri: str) -> None:
        with self._lock:
            self._write(self._storage, uri)
            self.uri = uri

    def renew(self) -> None:
        """Renews the lease while the job is saving or stopping, and once afterwards so that a retry stops waiting."""
        with self._lock, suppress(Exception):  # The next renewal retries a failed write.
            if self.uri and (self.saving or self.stopping or self._may_ask_to_wait):
                self._write(self._storage.with_timeout(0), self.uri)

    def withdraw(self) -> None:
        with self._lock:
            uri, self.uri, self.saving, self._stop_by = self.uri, None, False, None
            if uri:
                try:
                    self._storage.with_timeout(0).remove(uri)
                # The job may be allowed to write but not to delete, so the lease is overwritten with a wait of 0.
                except Exception:
                    self._write(self._storage.with_timeout(0), uri)

    def _write(self, storage: Storage, uri: str) -> None:
        wait = self._grace if self.saving else 0
        if (stop_by := self._stop_by) is not None:
            wait = max(0, stop_by - storage.clock.now())
        self._renewals += 1
        # A write that raises may still have reached the store. So until the write succeeds, assume that the stored
        # lease still tells the next attempt to wait.
        self._may_ask_to_wait = True
        storage.write(
            uri, FORMAT.encode(**asdict(self._origin), **asdict(_Status(wait, self.stopping, self._renewals)))
        )
        self._may_ask_to_wait = bool(wait)


def await_save(storage: Storage, uri: str, own_lease: str | None, until: Callable[[], bool] = lambda: False) -> None:
    """Waits until the job whose lease is at ``uri`` has saved, has ended or died, or has used up its grace period.

    The wait also ends as soon as ``until`` returns true.
    """
    clock = storage.clock
    status = _read(storage, uri)
    if status is None or not status.wait:
        return
    left = status.wait - (storage.age(uri, own_lease) if own_lease else 0)
    if left > 0:
        logger.info(
            "An earlier attempt is still saving to %s. Waiting up to %.0f s for it.", uri.rpartition("/")[0], left
        )
    deadline, silence, first = clock.now() + left, 0.0, status
    while clock.now() < deadline and silence < LIMITS.lease_expiry:
        clock.sleep(_POLL_SECONDS)
        latest = _read(storage, uri)
        if latest is None or not latest.wait or until():
            return
        # Only successful polls add to the time for which the lease has been unchanged. With elapsed time, an outage of
        # the store would make a live job look dead.
        silence = silence + _POLL_SECONDS if latest == status else 0
        if latest.stopping and latest != status:
            deadline = clock.now() + latest.wait
        status = latest
    if status.stopping or status == first or silence >= LIMITS.lease_expiry:
        # The earlier job is over. Removing its lease spares later jobs the wait, and lets them delete its unfinished
        # checkpoint.
        with suppress(Exception):
            storage.with_timeout(0).remove(uri)


def _read(storage: Storage, uri: str) -> _Status | None:
    if data := storage.read(uri):
        with suppress(ValueError):
            found = FORMAT.decode(uri, data, wait=int | float, stopping=bool, renewals=int)
            return _Status(found["wait"], found["stopping"], found["renewals"])
    return None
