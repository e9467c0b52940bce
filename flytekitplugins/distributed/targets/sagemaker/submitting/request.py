"""Builds the CreateTrainingJob request for one attempt of a registered task, without calling AWS."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from flytekit.models.task import TaskExecutionMetadata, TaskTemplate

from ....errors import DistributedError
from ..payload import ENTRY_POINT, Payload, as_arguments, job_folder, payload_uri
from .template import has_local_disks, load_template

_LONGEST_NAME = 63
_MOST_VARIABLES = 100
_LONGEST_VARIABLE = 512


@dataclass(frozen=True)
class Submission:
    """Everything needed to create one SageMaker job: the request, the containers' payload and the region."""

    request: dict[str, Any]
    payload: Payload
    region: str | None

    @property
    def name(self) -> str:
        return str(self.request["TrainingJobName"])


def build(
    task: TaskTemplate, output_prefix: str, metadata: TaskExecutionMetadata | None, defaults: Mapping[str, Any]
) -> Submission:
    """Returns the submission for one attempt of a task.

    ``defaults`` is the TrainingJob section of the SageMaker SDK's defaults file, which has the shape of a request.
    """
    template = load_template(task.custom)
    request = _merge(defaults, template.request)
    if request.get("EnableNetworkIsolation"):
        raise DistributedError(
            "The SageMaker SDK's defaults file sets EnableNetworkIsolation, under which the job could not reach its "
            "inputs and outputs in S3. Remove it there, and confine the job with subnets and security_group_ids."
        )
    if has_local_disks(request["ResourceConfig"]["InstanceType"]):
        request["ResourceConfig"].pop("VolumeKmsKeyId", None)
    if "Tags" in request:
        tags = [*defaults.get("Tags", ()), *request["Tags"]]
        request["Tags"] = list({tag["Key"]: tag for tag in tags}.values())

    own = _execution_variables(task, metadata)
    given = {
        **request.get("Environment", {}),
        **task.container.env,
        **((metadata and metadata.environment_variables) or {}),
    }
    # SageMaker limits a request's environment variables. Flyte's execution ids are put first, so that they always fit
    # in the request and show in SageMaker's console.
    request["Environment"], overflow = _split({**own, **given, **own})
    request["TrainingJobName"] = _name(template.job_name_prefix, task, output_prefix, metadata)
    request["AlgorithmSpecification"].update(
        TrainingImage=task.container.image,
        ContainerEntrypoint=[ENTRY_POINT],
        ContainerArguments=as_arguments(payload_uri(output_prefix)),
    )
    request.setdefault("OutputDataConfig", {})["S3OutputPath"] = job_folder(output_prefix)
    command = [*task.container.command, *task.container.args]
    return Submission(request, Payload(command, overflow, output_prefix, template.shell_wait), template.region)


def _merge(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**defaults, **given}
    return {
        key: _merge(defaults.get(key, {}), value) if isinstance(value, Mapping) else value
        for key, value in merged.items()
    }


def _name(prefix: str, task: TaskTemplate, output_prefix: str, metadata: TaskExecutionMetadata | None) -> str:
    """Returns a job name that is the same for every submission of one attempt, and differs between attempts.

    SageMaker deduplicates jobs only by name, so the name includes a hash of the attempt's output prefix.
    """
    words, attempt = [prefix, task.id.name.rpartition(".")[2]], 0
    if metadata is not None:
        words.insert(1, metadata.task_execution_id.node_execution_id.execution_id.name)
        attempt = metadata.task_execution_id.retry_attempt
    ending = f"-{attempt}-{hashlib.sha256(output_prefix.rstrip('/').encode()).hexdigest()[:12]}"
    readable = re.sub("[^a-zA-Z0-9-]+", "-", "-".join(words))
    return readable[: _LONGEST_NAME - len(ending)].rstrip("-") + ending


def _execution_variables(task: TaskTemplate, metadata: TaskExecutionMetadata | None) -> dict[str, str]:
    """Returns the execution's id variables, which Flyte sets in a pod but a connector has to set itself."""
    if metadata is None:
        task_id, attempt = task.id, 0
        project, domain, name = task.id.project, task.id.domain, "local"
    else:
        ids = metadata.task_execution_id
        task_id, attempt = ids.task_id, ids.retry_attempt
        execution = ids.node_execution_id.execution_id
        project, domain, name = execution.project, execution.domain, execution.name
    return {
        "FLYTE_INTERNAL_EXECUTION_ID": name,
        "FLYTE_INTERNAL_EXECUTION_PROJECT": project,
        "FLYTE_INTERNAL_EXECUTION_DOMAIN": domain,
        "FLYTE_INTERNAL_TASK_PROJECT": task_id.project,
        "FLYTE_INTERNAL_TASK_DOMAIN": task_id.domain,
        "FLYTE_INTERNAL_TASK_NAME": task_id.name,
        "FLYTE_INTERNAL_TASK_VERSION": task_id.version,
        "FLYTE_ATTEMPT_NUMBER": str(attempt),
    }


def _split(variables: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Splits environment variables into those that fit SageMaker's limits on a request, and the rest."""
    fitting: dict[str, str] = {}
    overflow: dict[str, str] = {}
    for name, value in variables.items():
        # A value's length is measured in bytes, the strictest reading, since AWS does not say how it counts characters.
        fits = (
            len(fitting) < _MOST_VARIABLES
            and re.fullmatch("[a-zA-Z_][a-zA-Z0-9_]*", name)
            and max(len(name), len(value.encode())) <= _LONGEST_VARIABLE
        )
        (fitting if fits else overflow)[name] = value
    return fitting, overflow
