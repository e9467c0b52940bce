"""Keeps a job's record for as long as its task process runs."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ..checkpoints.storage import Storage
from ..limits import LIMITS
from ..log import logger
from ..monitor.history import History
from ..monitor.time_split import tell_time_split
from ..runtime import JobSpec
from .attempts import AttemptRecord
from .log_folders import LogFolder
from .periodic import Periodic


class RecordKeeper:
    """``logs`` is where the log folders go, and ``attempts`` has each attempt's folder, ending with this one's.

    Without them the logs stay where they are, and no other attempt is known.
    """

    def __init__(
        self, job: JobSpec, history: History, storage: Storage, logs: str | None, attempts: Sequence[str] = ()
    ) -> None:
        self._job, self._history, storage = job, history, storage.hurried(LIMITS.record_patience)
        history.logs = logs or str(job.folder / "logs")
        if logs and job.keeps_output and job.plan.leads:
            logger.info("The ranks' logs are stored in %s", logs)
        self._patience = LIMITS.last_logs_after_failure
        self._attempt = None
        if attempts and job.plan.leads:
            record = AttemptRecord(history, storage, attempts[-1], attempts[:-1])
            self._attempt = Periodic(record.store, f"The curves and times in {attempts[-1]}")
        self._logs = [
            Periodic(LogFolder(job.log_dir(host), storage, f"{logs}/{host}").store, f"The logs in {logs}/{host}")
            for host in ([member.host for member in job.plan.members] if logs else ())
        ]

    def job_ended(self, *, has_failed: bool) -> None:
        """Begins the last uploads, which do not hold back an error, and says where the time went."""
        self._patience = LIMITS.last_logs_after_failure if has_failed else LIMITS.last_logs
        for each in self._logs:
            each.end()
        if self._attempt:
            self._attempt.wait(LIMITS.last_record)
        if self._job.plan.leads:
            tell_time_split(self._history.snapshot().attempts)

    @contextmanager
    def finishing(self, unless: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """However the block ends, the last uploads are then waited for, unless the result has become urgent."""
        try:
            yield
        finally:
            deadline = time.monotonic() + self._patience
            for each in filter(None, [*self._logs, self._attempt]):
                each.wait(deadline - time.monotonic(), unless)
