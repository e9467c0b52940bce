"""Starts, polls and stops an attempt's SageMaker job, for the connector and for a submission from a laptop."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from flytekit.models.task import TaskExecutionMetadata, TaskTemplate

from ....errors import DistributedError
from ....limits import LIMITS
from ..error_document import read_error
from ..payload import job_folder, payload_uri
from ..s3 import AWS_ERRORS, SHORT_TIMEOUTS, S3Objects, error_code
from . import jobs
from .connector_state import JobState
from .job_status import Phase, judge
from .request import Submission, build

#: The exceptions that a call to AWS can raise, directly or through this package.
ERRORS = (*AWS_ERRORS, DistributedError)
#: The most characters kept of a job creation error, since Flyte stores it in the workflow's Kubernetes object.
_LONGEST_REFUSAL = 1500

storage = S3Objects(SHORT_TIMEOUTS)
#: When each job's status first became unreadable, by job name. Restarting the connector resets these times.
_unreadable_since: dict[str, float] = {}


def prepare(task: TaskTemplate, output_prefix: str, metadata: TaskExecutionMetadata | None) -> Submission:
    submission = build(task, output_prefix, metadata, jobs.defaults())
    if "RoleArn" not in submission.request:
        raise DistributedError(
            f"Task {task.id.name} has no role to run as. Give role_arn= in SageMaker(...), or set "
            "SageMaker.TrainingJob.RoleArn in the SageMaker SDK's defaults file where jobs are submitted."
        )
    return replace(submission, region=jobs.resolve_region(submission.region))


def state_of(submission: Submission) -> JobState:
    return JobState(
        output_prefix=submission.payload.output_prefix, name=submission.name, region=submission.region or ""
    )


def store(submission: Submission) -> None:
    """Uploads the payload for the job's containers, and the request with which a later poll can create the job."""
    state = state_of(submission)
    storage.write(payload_uri(state.output_prefix), submission.payload.encode())
    storage.write(_request_uri(state), json.dumps(submission.request).encode())


def create(submission: Submission) -> JobState:
    """Creates the SageMaker job after ``store()``. An error is returned in the state, for ``poll()`` to report."""
    state = state_of(submission)
    try:
        _create_unless_stopped(state, submission.request)
    except ERRORS as error:
        state = refuse(state, error)
        return replace(state, retry_until=time.time() + LIMITS.create_job) if jobs.is_transient(error) else state
    return state


def _create_unless_stopped(state: JobState, request: Any) -> None:
    try:
        jobs.create(request, state.region)
    finally:
        # An emptied request file in S3 means that stop() was called while the job was still being created. stop() found
        # no job then, so the job is stopped here.
        with suppress(*AWS_ERRORS):
            if storage.read(_request_uri(state)) == b"":
                jobs.stop(state.name, state.region)


def refuse(state: JobState, error: Exception) -> JobState:
    over_quota = error_code(error) == "ResourceLimitExceeded"
    retryable = error.retryable if isinstance(error, DistributedError) else over_quota or jobs.is_transient(error)
    refusal = f"The SageMaker job could not be created. {error}"[:_LONGEST_REFUSAL]
    return replace(state, refusal=refusal, retryable=retryable)


def poll_with_retries(
    state: JobState, run: Callable[[Callable[[], Any]], Any] = lambda call: call()
) -> tuple[Phase, str]:
    """Polls the job, and fails the attempt if the status stays unreadable. Calls to AWS go through ``run``."""
    try:
        status: tuple[Phase, str] = run(partial(poll, state))
    except Exception as error:
        if time.monotonic() - _unreadable_since.setdefault(state.name, time.monotonic()) < LIMITS.job_status:
            raise
        try:
            run(partial(stop, state))
            ending = "It has been stopped."
        except Exception:
            ending = f"It may still be running: stop it in SageMaker's console, in {state.region}."
        # The failure is not retryable, since a retry would start a second job whose status is unreadable too.
        minutes = LIMITS.job_status / 60
        status = (
            "FAILED",
            f"The status of SageMaker job {state.name} was unreadable for {minutes:g} min. {error} {ending}",
        )
    _unreadable_since.pop(state.name, None)
    return status


def poll(state: JobState) -> tuple[Phase, str]:
    """Returns the job's Flyte phase and message. Raises one of ``AWS_ERRORS`` if the status cannot be read."""
    if state.refusal and state.retry_until is None:
        return _refused(state)
    if (job := jobs.describe(state.name, state.region)) is None:
        if state.retry_until is None:
            return "FAILED", f"SageMaker job {state.name} no longer exists in {state.region}."
        return _create_again(state, state.retry_until)
    if job.status not in ("Completed", "Failed"):
        return judge(job, None)
    try:
        return judge(job, read_error(storage, state.output_prefix))
    except AWS_ERRORS as error:
        if error_code(error) not in ("AccessDenied", "NoSuchBucket"):
            raise
        # The task's error file cannot be read, and retrying will not fix a denied or missing bucket. So the outcome is
        # taken from SageMaker's job status alone.
        phase, message = judge(job, None)
        return phase, f"{message}\nThe task's error document could not be read. {error}"


def stop(state: JobState) -> None:
    if state.refusal and state.retry_until is None:
        return
    try:
        if state.retry_until is not None:
            # Polls retry a failed job creation from the request stored in S3. Emptying that file stops them.
            storage.write(_request_uri(state), b"")
    finally:
        jobs.stop(state.name, state.region)


def _create_again(state: JobState, until: float) -> tuple[Phase, str]:
    if time.time() > until or not (request := storage.read(_request_uri(state))):
        return _refused(state)
    try:
        _create_unless_stopped(state, json.loads(request))
    except ERRORS as error:
        if jobs.is_transient(error):
            raise
        return _refused(refuse(state, error))
    return "QUEUED", f"SageMaker job {state.name} is created."


def _refused(state: JobState) -> tuple[Phase, str]:
    return "RETRYABLE_FAILED" if state.retryable else "FAILED", state.refusal or ""


def _request_uri(state: JobState) -> str:
    return f"{job_folder(state.output_prefix)}/request.json"
