"""A job's lease in the store, which tells the job after it whether a checkpoint or a result may still come.

A retry can start while its predecessor is still saving, and the store is all that the two share. A job that is saving
or stopping rewrites its lease every few seconds. A reader therefore needs only its own clock: a lease that has
stopped changing belongs to a job that is dead.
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
    """What a job's lease says, as host 0's task process writes it and a later attempt's reads it."""

    #: How long the job asks its successor to wait: 0, its grace period, or what is left of that.
    wait: float
    stopping: bool
    renewals: int


class Lease:
    """This job's own lease, in host 0's task process. Any thread may use it."""

    def __init__(self, storage: Storage, origin: Origin, grace: float) -> None:
        self._storage, self._origin, self._grace = storage, origin, grace
        self._lock = threading.Lock()
        #: Where the lease is, from its posting to its withdrawal.
        self.uri: str | None = None
        self.saving = False
        self._stop_by: float | None = None
        self._renewals = 0
        #: Whether the stored lease may have a wait above 0, which one more write has to take back.
        self._may_ask_to_wait = False

    @property
    def stopping(self) -> bool:
        return self._stop_by is not None

    def stop(self) -> None:
        if self._stop_by is None:
            self._stop_by = self._storage.clock.now() + self._grace

    def go_on(self) -> None:
        """The ranks are restarting, so whatever stop they were in is over."""
        self._stop_by = None

    def post(self, uri: str) -> None:
        with self._lock:
            self._write(self._storage, uri)
            self.uri = uri

    def renew(self) -> None:
        """Call it every ``RENEWAL_SECONDS``. It writes nothing while the job is only training."""
        with self._lock, suppress(Exception):  # The next call tries again.
            if self.uri and (self.saving or self.stopping or self._may_ask_to_wait):
                self._write(self._storage.with_timeout(0), self.uri)

    def withdraw(self) -> None:
        with self._lock:
            uri, self.uri, self.saving, self._stop_by = self.uri, None, False, None
            if uri:
                try:
                    self._storage.with_timeout(0).remove(uri)
                except Exception:  # The job may have the right to write and not the right to delete.
                    self._write(self._storage.with_timeout(0), uri)

    def _write(self, storage: Storage, uri: str) -> None:
        wait = self._grace if self.saving else 0
        if (stop_by := self._stop_by) is not None:
            wait = max(0, stop_by - storage.clock.now())
        self._renewals += 1
        self._may_ask_to_wait = True  # A write that reports a failure may still have happened.
        storage.write(
            uri, FORMAT.encode(**asdict(self._origin), **asdict(_Status(wait, self.stopping, self._renewals)))
        )
        self._may_ask_to_wait = bool(wait)


def await_save(storage: Storage, uri: str, own_lease: str | None, until: Callable[[], bool] = lambda: False) -> None:
    """Returns once the job whose lease is at ``uri`` has saved, has ended or died, or has used up its grace period.

    ``until`` can end the wait sooner.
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
        # Polls are counted instead of time, so that an outage of the store is not taken for the job's silence.
        silence = silence + _POLL_SECONDS if latest == status else 0
        if latest.stopping and latest != status:
            deadline = clock.now() + latest.wait
        status = latest
    if status.stopping or status == first or silence >= LIMITS.lease_expiry:
        # The job is over. Without its lease no later job waits again, and its unfinished folder can be removed.
        with suppress(Exception):
            storage.with_timeout(0).remove(uri)


def _read(storage: Storage, uri: str) -> _Status | None:
    if data := storage.read(uri):
        with suppress(ValueError):
            found = FORMAT.decode(uri, data, wait=int | float, stopping=bool, renewals=int)
            return _Status(found["wait"], found["stopping"], found["renewals"])
    return None
