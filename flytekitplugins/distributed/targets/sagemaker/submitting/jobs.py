"""Creates, describes and stops training jobs through the SageMaker SDK, which takes seconds to import."""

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
    """A boto3 session with short timeouts, since the SageMaker SDK's ten retries would outlast a connector's call."""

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
    """Returns the TrainingJob section of the SageMaker SDK's defaults files."""
    try:
        section: Mapping[str, Any] = load_sagemaker_config().get("SageMaker", {}).get("TrainingJob", {})
    except Exception as error:  # The error may come from YAML, jsonschema, the disk or S3.
        raise DistributedError(
            f"The SageMaker SDK's defaults file cannot be used: {getattr(error, 'message', error)}",
            retryable=is_transient(error),
        ) from error
    return section


def is_transient(error: Exception) -> bool:
    """Returns whether a failed AWS call may succeed if retried. Such a call may also have taken effect already."""
    if isinstance(error, ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return bool(status >= 500 or status == 429 or error_code(error).startswith(("Throttl", "RequestTimeout")))
    return isinstance(error, ConnectionError | HTTPClientError)


def create(request: Mapping[str, Any], region: str) -> None:
    """Creates the training job, unless an earlier call with the same request already has."""
    # The raw client is used: TrainingJob.create() drops empty tag values, and fails if its final describe is throttled.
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
    # `or` supplies the defaults, since the SageMaker SDK marks a field that AWS left out with a falsy object.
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
    """Stops the training job, and returns whether it was still running."""
    job = _get(name, region)
    if job is None or job.training_job_status != "InProgress":
        return False
    try:
        job.stop()
    except ClientError as error:
        # The job may have ended between the describe call and the stop call.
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
    # For an unknown job, SageMaker's API model documents ResourceNotFound, but the service sends ValidationException.
    return error_code(error) == "ResourceNotFound" or (
        error_code(error) == "ValidationException"
        and any(text in str(error) for text in ("Requested resource not found", "Could not find"))
    )
