"""The connector's three calls, each of which returns before Flyte stops waiting, however slow AWS is.

Flyte keeps nothing of an answer that comes late. After a late create it would not know the job, and could not stop it.
"""

import time
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from typing import TypeVar

from flytekit.models.task import TaskExecutionMetadata, TaskTemplate

from ....concurrency import start_thread
from ....errors import DistributedError
from ....limits import LIMITS
from . import control
from .connector_state import JobState
from .job_status import Phase

T = TypeVar("T")


def create(task: TaskTemplate, output_prefix: str, metadata: TaskExecutionMetadata | None) -> JobState:
    deadline, state = time.monotonic() + LIMITS.connector_call, JobState(output_prefix=output_prefix)
    try:
        submission = _by(deadline, partial(control.prepare, task, output_prefix, metadata))
        state = control.state_of(submission)
        _by(deadline, partial(control.store, submission))
    except control.ERRORS as error:
        return control.refuse(state, error)
    try:
        return _by(deadline, partial(control.create, submission))
    except DistributedError as late:  # The job may yet come to be, so the polls look for it and create it if need be.
        return replace(control.refuse(state, late), retry_until=time.time() + LIMITS.create_job)


def poll(state: JobState) -> tuple[Phase, str]:
    """Raises if the status cannot be read just now."""
    deadline = time.monotonic() + LIMITS.connector_call
    return control.poll_with_retries(state, partial(_by, deadline))


def delete(state: JobState) -> None:
    _by(time.monotonic() + LIMITS.connector_call, partial(control.stop, state))


def _by(deadline: float, call: Callable[[], T]) -> T:
    """A call that misses the deadline goes on in the background, since a request to AWS cannot be taken back."""
    result = start_thread(call)
    if wait([result], deadline - time.monotonic()).not_done:
        raise DistributedError(f"AWS did not answer within {LIMITS.connector_call:g} s.", retryable=True)
    return result.result()
