"""Starting, following and stopping an attempt's job, for the connector and for a submission from a laptop."""

import json
import time
from dataclasses import replace

from flytekit.models.task import TaskExecutionMetadata, TaskTemplate

from ....errors import DistributedError
from ..error_document import read_error
from ..payload import job_folder, payload_uri
from ..s3 import AWS_ERRORS, PROMPT, S3Objects, error_code
from . import jobs
from .connector_state import JobState
from .job_status import Phase, judge
from .request import Submission, build

#: How long a create that is throttled or unanswered is repeated, in seconds.
CREATE_PATIENCE = 600
#: Flyte keeps the state in the workflow's Kubernetes object.
_LONGEST_REFUSAL = 1500

storage = S3Objects(PROMPT)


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


def start(submission: Submission) -> JobState:
    """Create the job. An error is kept in the state, for ``poll`` to report."""
    state = state_of(submission)
    try:
        storage.write(payload_uri(state.output_prefix), submission.payload.encode())
        storage.write(_request_uri(state), json.dumps(submission.request).encode())
    except (*AWS_ERRORS, DistributedError) as error:
        return refuse(state, error)
    try:
        jobs.create(submission.request, state.region)
    except (*AWS_ERRORS, DistributedError) as error:
        state = refuse(state, error)
        return replace(state, retry_until=time.time() + CREATE_PATIENCE) if jobs.is_transient(error) else state
    return state


def refuse(state: JobState, error: Exception) -> JobState:
    over_quota = error_code(error) == "ResourceLimitExceeded"
    retryable = error.retryable if isinstance(error, DistributedError) else over_quota or jobs.is_transient(error)
    refusal = f"The SageMaker job could not be created. {error}"[:_LONGEST_REFUSAL]
    return replace(state, refusal=refusal, retryable=retryable)


def poll(state: JobState) -> tuple[Phase, str]:
    """Raises one of ``AWS_ERRORS`` if the status cannot be read just now, which says nothing about the job."""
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
        # Waiting would not help, and the containers' exit codes tell success from failure.
        phase, message = judge(job, None)
        return phase, f"{message}\nThe task's error document could not be read. {error}"


def stop(state: JobState) -> None:
    if state.retry_until is not None:
        # A poll that is still to come must not create the job.
        storage.write(_request_uri(state), b"")
    elif state.refusal:
        return
    jobs.stop(state.name, state.region)


def _create_again(state: JobState, until: float) -> tuple[Phase, str]:
    if time.time() > until or not (request := storage.read(_request_uri(state))):
        return _refused(state)
    try:
        jobs.create(json.loads(request), state.region)
    except (*AWS_ERRORS, DistributedError) as error:
        if jobs.is_transient(error):
            raise
        return _refused(refuse(state, error))
    return "QUEUED", f"SageMaker job {state.name} is created."


def _refused(state: JobState) -> tuple[Phase, str]:
    return "RETRYABLE_FAILED" if state.retryable else "FAILED", state.refusal or ""


def _request_uri(state: JobState) -> str:
    return f"{job_folder(state.output_prefix)}/request.json"
