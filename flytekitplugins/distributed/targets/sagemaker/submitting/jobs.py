"""Training jobs through the SageMaker SDK, whose import takes seconds: only the submitting side loads this."""

import functools
from collections.abc import Mapping
from typing import Any

from botocore.config import Config
from botocore.exceptions import ClientError, ConnectionError, HTTPClientError

from ....errors import DistributedError
from ..s3 import SHORT_TIMEOUTS, error_code
from .job_status import JobDescription

try:
    import boto3
    from sagemaker.core.config import load_sagemaker_config
    from sagemaker.core.resources import TrainingJob
except ImportError as error:
    raise DistributedError(
        f"Submitting to SageMaker needs its SDK ({error}). Run: pip install 'flytekitplugins-distributed[sagemaker]'"
    ) from error


class _Session(boto3.Session):  # type: ignore[misc]
    """The submitting process's session. It cuts the SDK's ten tries, which would outlast a connector's call."""

    def client(self, *args: Any, config: Config | None = None, **kwargs: Any) -> Any:
        return super().client(*args, config=config.merge(SHORT_TIMEOUTS) if config else SHORT_TIMEOUTS, **kwargs)


@functools.cache
def session() -> _Session:
    return _Session()


def resolve_region(region: str | None) -> str:
    if not (region := region or session().region_name):
        raise DistributedError(
            "No AWS region is set. Give region= in SageMaker(...), --region to a command, or set AWS_DEFAULT_REGION."
        )
    return region


def defaults() -> Mapping[str, Any]:
    """The TrainingJob section of the SDK's defaults files."""
    try:
        section: Mapping[str, Any] = load_sagemaker_config().get("SageMaker", {}).get("TrainingJob", {})
    except Exception as error:  # From YAML, jsonschema, the disk or S3.
        raise DistributedError(
            f"The SageMaker SDK's defaults file cannot be used: {getattr(error, 'message', error)}",
            retryable=is_transient(error),
        ) from error
    return section


def is_transient(error: Exception) -> bool:
    """Whether the same call may work in a moment. If so, it may also have taken effect."""
    if isinstance(error, ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return bool(status >= 500 or status == 429 or error_code(error).startswith(("Throttl", "RequestTimeout")))
    return isinstance(error, ConnectionError | HTTPClientError)


def create(request: Mapping[str, Any], region: str) -> None:
    """Create the job, unless an earlier call has."""
    # TrainingJob.create() would drop a tag's empty value, and fail when its closing describe is throttled.
    client = TrainingJob.get_sagemaker_client(session=session(), region_name=region)
    try:
        client.create_training_job(**request)
    except ClientError as error:
        if error_code(error) != "ResourceInUse":
            raise
        job = describe(request["TrainingJobName"], region)
        if job is None or list(job.arguments) != request["AlgorithmSpecification"]["ContainerArguments"]:
            raise DistributedError(
                f"The name {request['TrainingJobName']} belongs to another SageMaker job. The next attempt gets a "
                "new name.",
                retryable=True,
            ) from error


def describe(name: str, region: str) -> JobDescription | None:
    if (job := _get(name, region)) is None:
        return None
    # The SDK's marker for a field that AWS left out is false.
    transitions = job.secondary_status_transitions or []
    container = job.algorithm_specification
    return JobDescription(
        name=name,
        status=job.training_job_status,
        secondary_status=job.secondary_status or job.training_job_status,
        status_message=(transitions and transitions[-1].status_message) or "",
        failure_reason=job.failure_reason or "",
        history=[(transition.status, transition.start_time.timestamp()) for transition in transitions],
        instance_count=(job.resource_config and job.resource_config.instance_count) or 1,
        entry_point=(container and container.container_entrypoint) or (),
        arguments=(container and container.container_arguments) or (),
        environment=job.environment or {},
        remote_debug=bool(job.remote_debug_config and job.remote_debug_config.enable_remote_debug),
    )


def stop(name: str, region: str) -> bool:
    """Whether there was a running job to stop."""
    job = _get(name, region)
    if job is None or job.training_job_status != "InProgress":
        return False
    try:
        job.stop()
    except ClientError as error:
        # It may have ended since it was described.
        if _is_unknown_job(error) or "job is in status" in str(error):
            return False
        raise
    return True


def _get(name: str, region: str) -> Any:
    try:
        return TrainingJob.get(name, session=session(), region=region)
    except ClientError as error:
        if _is_unknown_job(error):
            return None
        raise


def _is_unknown_job(error: ClientError) -> bool:
    # The API's model says ResourceNotFound; the service itself answers with a ValidationException.
    return error_code(error) == "ResourceNotFound" or (
        error_code(error) == "ValidationException"
        and any(text in str(error) for text in ("Requested resource not found", "Could not find"))
    )
