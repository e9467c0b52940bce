"""Converts a task's config into the partial SageMaker request that registration stores for the connector."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import msgspec

from ....config import Distributed, Duration, SageMaker, node_range, seconds
from ....config.on_sagemaker import LONGEST_RUN
from ....storage.versioned_json import JsonFormat

_FORMAT = JsonFormat(
    key="version",
    advice="Install the release of flytekitplugins-distributed that registered it in the connector's image.",
)
#: The variable that holds ``shell_hosts`` in the job's environment, where ``shell_targets()`` can look it up.
SHELL_HOSTS_VARIABLE = "FLYTE_DISTRIBUTED_SHELL_HOSTS"


@dataclass(frozen=True)
class Template:
    """The ``custom`` field of a SageMaker task's Flyte template. Registration writes it, and the connector reads it."""

    #: The fields of the CreateTrainingJob request that the task's config determines.
    request: dict[str, Any]
    region: str | None
    job_name_prefix: str
    shell_wait: float


def dump_template(config: Distributed) -> dict[str, Any]:
    target = config.target
    assert isinstance(target, SageMaker)
    template = Template(
        request=_request(target, instances=node_range(config)[1]),
        region=target.region,
        job_name_prefix=target.job_name_prefix,
        shell_wait=seconds(target.shell_wait) if target.shell else 0,
    )
    return _FORMAT.stamp(**asdict(template))


def load_template(custom: Mapping[str, Any]) -> Template:
    return msgspec.convert(_whole(_FORMAT.check("The registered task", {"version": None, **custom})), Template)


def has_local_disks(instance_type: str) -> bool:
    """Returns whether an instance type has local disks, in which case SageMaker refuses a volume encryption key."""
    return bool(re.match(r"ml\.([a-z]+[0-9]+[a-z]*d|[gp][5-9]|trn)", instance_type))


def _request(target: SageMaker, instances: int) -> dict[str, Any]:
    longest_wait = target.max_wait or min(2 * seconds(target.max_run), seconds(LONGEST_RUN))
    level = None if target.log_level is None else str(target.log_level)
    return _present(
        RoleArn=target.role_arn,
        AlgorithmSpecification=_present(
            TrainingInputMode="File",
            MetricDefinitions=[{"Name": name, "Regex": regex} for name, regex in target.metric_definitions.items()],
        ),
        ResourceConfig=_present(
            InstanceType=target.instance_type,
            InstanceCount=instances,
            VolumeSizeInGB=target.volume_size_gb,
            VolumeKmsKeyId=None if has_local_disks(target.instance_type) else target.kms_key,
            KeepAlivePeriodInSeconds=_whole_seconds(target.keep_alive_period or 0),
            TrainingPlanArn=target.training_plan_arn,
        ),
        StoppingCondition=_present(
            MaxRuntimeInSeconds=_whole_seconds(target.max_run),
            MaxWaitTimeInSeconds=target.spot and _whole_seconds(longest_wait),
        ),
        EnableManagedSpotTraining=target.spot,
        InputDataConfig=[_channel(name, spec) for name, spec in target.channels.items()],
        OutputDataConfig=_present(KmsKeyId=target.kms_key),
        VpcConfig=_present(Subnets=list(target.subnets), SecurityGroupIds=list(target.security_group_ids)),
        Tags=[{"Key": key, "Value": value} for key, value in target.tags.items()],
        RemoteDebugConfig=_present(EnableRemoteDebug=target.shell),
        Environment=_present(
            SM_LOG_LEVEL=level,
            FLYTE_SDK_LOGGING_LEVEL=level,
            **{SHELL_HOSTS_VARIABLE: target.shell and str(target.shell_hosts)},
        ),
    )


def _channel(name: str, spec: str | Mapping[str, str]) -> dict[str, Any]:
    assert isinstance(spec, Mapping)
    source = {
        "S3DataType": "S3Prefix",
        "S3Uri": spec["uri"],
        "S3DataDistributionType": spec.get("distribution", "FullyReplicated"),
    }
    return _present(
        ChannelName=name,
        DataSource={"S3DataSource": source},
        InputMode=spec.get("input_mode"),
        ContentType=spec.get("content_type"),
    )


def _present(**fields: object) -> dict[str, Any]:
    """Returns the fields that are not empty. AWS refuses empty lists, and omitted fields can take SDK defaults."""
    return {name: value for name, value in fields.items() if value}


def _whole_seconds(duration: Duration) -> int:
    return math.ceil(seconds(duration))


def _whole(value: Any) -> Any:
    """Returns a copy with whole floats turned back into integers, since protobuf's Struct stores only floats."""
    if isinstance(value, Mapping):
        return {key: _whole(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
