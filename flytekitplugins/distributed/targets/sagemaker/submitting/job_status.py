"""Translates a SageMaker training job's status into a Flyte phase and message."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Literal
from urllib.parse import quote

from ..error_document import TaskError

LOG_GROUP = "/aws/sagemaker/TrainingJobs"

#: The names of the values of flyteidl's ``TaskExecution.Phase`` that a SageMaker job can be in.
Phase = Literal["QUEUED", "WAITING_FOR_RESOURCES", "INITIALIZING", "RUNNING", "SUCCEEDED", "FAILED", "RETRYABLE_FAILED"]
ENDED = ("SUCCEEDED", "FAILED", "RETRYABLE_FAILED")

_STARTING = {"Starting", "LaunchingMLInstances", "PreparingTrainingStack", "Downloading", "DownloadingTrainingImage"}


@dataclass(frozen=True, kw_only=True)
class JobDescription:
    """The fields of SageMaker's DescribeTrainingJob response that the plugin uses."""

    name: str
    status: str
    secondary_status: str
    status_message: str = ""
    failure_reason: str = ""
    #: Each secondary status that the job has had, with its start time in seconds since the epoch.
    history: Sequence[tuple[str, float]] = ()
    instance_count: int = 1
    entry_point: Sequence[str] = ()
    arguments: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    remote_debug: bool = False

    @property
    def restarted_at(self) -> float:
        """When the job last restarted after it had begun training, in seconds since the epoch, or 0 if never."""
        later = dropwhile(lambda transition: transition[0] != "Training", self.history)
        return max((time for status, time in later if status in _STARTING), default=0)

    @property
    def state(self) -> str:
        return self.secondary_status + (f": {self.status_message}" if self.status_message else "")


def judge(job: JobDescription, error: TaskError | None) -> tuple[Phase, str]:
    """Returns the Flyte phase and message for a SageMaker job. ``error`` is the error the task stored, if any."""
    subject = f"SageMaker job {job.name}"
    # An error from before a spot restart is ignored, since the restarted job keeps its earlier run's files.
    if error is not None and error.time < job.restarted_at:
        error = None
    match job.status, job.secondary_status:
        case "Completed", _ if error is None:
            return "SUCCEEDED", f"{subject} completed."
        case "Failed", _ if job.failure_reason.startswith(("CapacityError", "InternalServerError")):
            return "RETRYABLE_FAILED", f"{subject} failed: {job.failure_reason}"
        case "Completed" | "Failed", _ if error is not None:
            # SageMaker's failure reason is shown only if it differs from the task's error, as when the instance failed
            # or the task wrote the failure file.
            news = job.failure_reason and error.message.partition("\n")[0][:200] not in job.failure_reason
            ending = f"{subject} failed: {job.failure_reason}" if news else f"It ran as {subject}."
            return "RETRYABLE_FAILED" if error.retryable else "FAILED", f"{error.message.rstrip()}\n\n{ending}"
        case "Failed", _:
            # SageMaker reports a container that died as an AlgorithmError, which is retried as a crashed pod would be.
            # Other reasons, such as ClientError, would recur on a retry.
            phase: Phase = "RETRYABLE_FAILED" if job.failure_reason.startswith("AlgorithmError") else "FAILED"
            return phase, f"{subject} failed: {job.failure_reason or 'SageMaker gave no reason.'}"
        case "Stopped", "MaxRuntimeExceeded":
            return "FAILED", f"{subject} was stopped at its time limit. Raise max_run in SageMaker(...)."
        case "Stopped", "MaxWaitTimeExceeded":
            return "RETRYABLE_FAILED", f"{subject} did not get enough spot capacity to finish within max_wait."
        case "Stopped", _:
            # A job stopped from outside is reported as FAILED, since Flyte drops the message of an ABORTED phase.
            return "FAILED", f"{subject} was stopped from outside Flyte. {job.failure_reason}".rstrip()
        case "Deleting", _:
            return "FAILED", f"{subject} is being deleted."
        case "InProgress", "Pending" | "Interrupted":
            return "WAITING_FOR_RESOURCES", job.state
        case "InProgress", secondary if secondary in _STARTING and not job.restarted_at:
            return "INITIALIZING", job.state
    return "RUNNING", job.state


def links(name: str, region: str) -> dict[str, str]:
    domain = "aws.amazon.com"
    if region.startswith("cn-"):
        domain = "amazonaws.cn"
    elif region.startswith("us-gov-"):
        domain = "amazonaws-us-gov.com"
    console = f"https://{region}.console.{domain}"
    # CloudWatch's console escapes a value twice, the second time with $ for %.
    view = f"{quote(LOG_GROUP, safe='')}?logStreamNameFilter={quote(f'{name}/', safe='')}"
    return {
        "SageMaker console": f"{console}/sagemaker/home?region={region}#/jobs/{name}",
        "CloudWatch logs": f"{console}/cloudwatch/home?region={region}#logsV2:log-groups/log-group/"
        + quote(view, safe="").replace("%", "$"),
    }
