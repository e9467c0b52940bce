"""Keeps a job's record for as long as its task process runs."""

import time

from ..limits import LIMITS
from ..log import logger
from ..monitor.history import History
from ..runtime.job import JobSpec
from .attempts import AttemptRecord
from .log_folders import LogFolder
from .periodic import RepeatedUpload


class RecordKeeper:
    """Uploads this process's logs, and on host 0 the attempt's curves and times, from its creation to its close."""

    def __init__(self, job: JobSpec, history: History) -> None:
        logs, attempts, storage = job.stored_logs, job.attempts, job.storage.hurried(LIMITS.record_patience)
        #: Once this is true, :meth:`close` stops waiting for the uploads.
        self.is_hurried = False
        history.logs = logs or str(job.folder / "logs")
        if logs and job.keeps_output and job.plan.leads:
            logger.info("The ranks' logs are stored in %s", logs)
        self._patience = LIMITS.last_logs_after_failure
        self._attempt = None
        if attempts and job.plan.leads:
            record = AttemptRecord(history, storage, attempts[-1], attempts[:-1])
            self._attempt = RepeatedUpload(record.store, f"The curves and times in {attempts[-1]}")
        self._logs = [
            RepeatedUpload(LogFolder(job.log_dir(host), storage, f"{logs}/{host}").store, f"The logs in {logs}/{host}")
            for host in ([member.host for member in job.plan.members] if logs else ())
        ]

    def job_ended(self, *, has_failed: bool) -> None:
        """Begins the last uploads, and waits briefly for the curves alone, so that an error is not held back."""
        self._patience = LIMITS.last_logs_after_failure if has_failed else LIMITS.last_logs
        for each in self._logs:
            each.end()
        if self._attempt:
            self._attempt.wait(LIMITS.last_record)

    def close(self) -> None:
        """Waits for the last uploads."""
        deadline = time.monotonic() + self._patience
        for each in filter(None, [*self._logs, self._attempt]):
            each.wait(deadline - time.monotonic(), lambda: self.is_hurried)
