"""Implements the connector's create, poll and delete, so that each returns within Flyte's timeout.

Flyte discards a late answer. After a late create it would not know about the job, and could not stop it.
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
    # AWS may still create the job after the timeout, so later polls look for it, and create it if it is missing.
    except DistributedError as late:
        return replace(control.refuse(state, late), retry_until=time.time() + LIMITS.create_job)


def poll(state: JobState) -> tuple[Phase, str]:
    """Returns the job's Flyte phase and message. Raises if the status cannot be read at the moment."""
    deadline = time.monotonic() + LIMITS.connector_call
    return control.poll_with_retries(state, partial(_by, deadline))


def delete(state: JobState) -> None:
    _by(time.monotonic() + LIMITS.connector_call, partial(control.stop, state))


def _by(deadline: float, call: Callable[[], T]) -> T:
    """Returns the result of ``call``, or raises a retryable error at the deadline.

    A late call continues in the background, since a request to AWS cannot be cancelled.
    """
    result = start_thread(call)
    if wait([result], deadline - time.monotonic()).not_done:
        raise DistributedError(f"AWS did not answer within {LIMITS.connector_call:g} s.", retryable=True)
    return result.result()
