"""From a task to a request that the service model accepts."""

import json
import re
import subprocess
import sys
from collections import OrderedDict
from datetime import timedelta
from pathlib import Path

import pytest
from flyteidl.admin import agent_pb2
from flytekit import PodTemplate, Secret, map_task, task
from flytekit.configuration import ImageConfig, SerializationSettings
from flytekit.extend import get_serializable
from flytekit.models.task import TaskExecutionMetadata, TaskTemplate
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st

from flytekitplugins.distributed import Distributed, DistributedError, SageMaker
from flytekitplugins.distributed.targets.sagemaker.payload import Payload, from_arguments
from flytekitplugins.distributed.targets.sagemaker.submitting.request import build
from flytekitplugins.distributed.targets.sagemaker.submitting.template import has_local_disks
from tests.rigs.sagemaker_model import service_model, validate

ROLE = "arn:aws:iam::111122223333:role/training"
PREFIX = "s3://flyte/metadata/n0/data/0"
SETTINGS = SerializationSettings(ImageConfig.auto(img_name="image:1"), project="p", domain="d", version="v")
QUICK = settings(
    derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)


def train(size: int) -> int:
    return size


def declared(target=None, **options):
    target = SageMaker(**{"instance_type": "ml.m5.large", "role_arn": ROLE, **(target or {})})
    return task(train, task_config=Distributed(nnodes=4, target=target), **options)


def registered(target=None, **options):
    """As the connector gets it, after a trip through protobuf."""
    template = get_serializable(OrderedDict(), SETTINGS, declared(target, **options)).template
    return TaskTemplate.from_flyte_idl(template.to_flyte_idl())


def metadata(execution="f1", **fields):
    ids = {"node_execution_id": {"execution_id": {"name": execution}}, "retry_attempt": 2}
    return TaskExecutionMetadata.from_flyte_idl(agent_pb2.TaskExecutionMetadata(task_execution_id=ids, **fields))


def request_for(defaults=None, **target):
    request = build(registered(target), PREFIX, metadata(), defaults or {}).request
    validate("CreateTrainingJob", request)
    return request


def test_a_plain_request_asks_for_nothing_extra():
    request = request_for()
    assert re.fullmatch("flyte-f1-train-2-[0-9a-f]{12}", request.pop("TrainingJobName"))
    assert not any(name.startswith("SM_") or "SHELL" in name for name in request.pop("Environment"))
    assert request == {
        "RoleArn": ROLE,
        "AlgorithmSpecification": {
            "TrainingImage": "image:1",
            "TrainingInputMode": "File",
            "ContainerEntrypoint": ["flyte-distributed-sagemaker"],
            "ContainerArguments": [f"{PREFIX}/sagemaker/payload.json"],
        },
        "ResourceConfig": {"InstanceType": "ml.m5.large", "InstanceCount": 4, "VolumeSizeInGB": 30},
        "StoppingCondition": {"MaxRuntimeInSeconds": 86400},
        "OutputDataConfig": {"S3OutputPath": f"{PREFIX}/sagemaker"},
    }


def test_every_option_reaches_the_request():
    plan = "arn:aws:sagemaker:us-east-1:111122223333:training-plan/plan"
    shards = {"uri": "s3://b/s", "input_mode": "FastFile", "distribution": "ShardedByS3Key", "content_type": "text/csv"}
    request = request_for(
        volume_size_gb=200,
        max_run=0.5,
        keep_alive_period=timedelta(minutes=10),
        subnets=["subnet-1", "subnet-2"],
        security_group_ids=["sg-1"],
        kms_key="alias/key",
        tags={"team": "vision"},
        channels={"labels": "s3://b/l", "shards": shards},
        metric_definitions={"loss": r"loss=(\S+)"},
        training_plan_arn=plan,
        log_level="DEBUG",
        job_name_prefix="vision",
        shell=True,
    )
    assert request["TrainingJobName"].startswith("vision-f1-")
    assert request["ResourceConfig"] == {
        "InstanceType": "ml.m5.large",
        "InstanceCount": 4,
        "VolumeSizeInGB": 200,
        "VolumeKmsKeyId": "alias/key",
        "KeepAlivePeriodInSeconds": 600,
        "TrainingPlanArn": plan,
    }
    assert request["StoppingCondition"] == {"MaxRuntimeInSeconds": 1}
    assert request["VpcConfig"] == {"Subnets": ["subnet-1", "subnet-2"], "SecurityGroupIds": ["sg-1"]}
    assert request["OutputDataConfig"]["KmsKeyId"] == "alias/key"
    assert request["Tags"] == [{"Key": "team", "Value": "vision"}]
    assert request["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3DataDistributionType"] == "FullyReplicated"
    assert request["InputDataConfig"][1] == {
        "ChannelName": "shards",
        "DataSource": {
            "S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": "s3://b/s", "S3DataDistributionType": "ShardedByS3Key"}
        },
        "InputMode": "FastFile",
        "ContentType": "text/csv",
    }
    assert request["AlgorithmSpecification"]["MetricDefinitions"] == [{"Name": "loss", "Regex": r"loss=(\S+)"}]
    assert request["RemoteDebugConfig"] == {"EnableRemoteDebug": True}
    assert request["Environment"]["SM_LOG_LEVEL"] == request["Environment"]["FLYTE_SDK_LOGGING_LEVEL"] == "10"


@pytest.mark.parametrize(
    ("options", "wait"),
    [({"max_run": 100}, 200), ({"max_run": 100, "max_wait": 150}, 150), ({"max_run": 2e6}, 2419200)],
)
def test_spot_always_has_a_wait(options, wait):
    request = request_for(spot=True, **options)
    assert (request["EnableManagedSpotTraining"], request["StoppingCondition"]["MaxWaitTimeInSeconds"]) == (True, wait)


def test_an_instance_with_local_disks_gets_no_volume_key():
    defaults = {"ResourceConfig": {"VolumeKmsKeyId": "alias/default"}}
    request = request_for(defaults, instance_type="ml.p4d.24xlarge", kms_key="alias/key")
    assert "VolumeKmsKeyId" not in request["ResourceConfig"]
    assert request["OutputDataConfig"]["KmsKeyId"] == "alias/key"
    assert defaults == {"ResourceConfig": {"VolumeKmsKeyId": "alias/default"}}


def test_local_disks_agree_with_the_sdk():
    from sagemaker.core.common_utils import volume_size_supported

    names = service_model().shape_for("TrainingInstanceType").enum
    differing = {name for name in names if has_local_disks(name) == volume_size_supported(name)}
    # The SDK's list lags behind the newest GPU families, all of which have local disks.
    assert all(re.match(r"ml\.[gp][6-9]", name) and has_local_disks(name) for name in differing)


def test_network_isolation_in_the_defaults_is_refused():
    with pytest.raises(DistributedError, match="EnableNetworkIsolation"):
        request_for({"EnableNetworkIsolation": True})


def test_the_execution_outranks_the_task_and_nothing_outranks_the_ids():
    template = registered(environment={"A": "task", "B": "task", "FLYTE_ATTEMPT_NUMBER": "9"})
    defaults = {"Environment": {"A": "default", "C": "default"}}
    found = build(template, PREFIX, metadata(environment_variables={"B": "execution"}), defaults).request["Environment"]
    assert [found[name] for name in ("A", "B", "C", "FLYTE_ATTEMPT_NUMBER")] == ["task", "execution", "default", "2"]


long_text = st.builds(lambda text, times: text * times, st.text(max_size=8), st.sampled_from([1, 64, 65, 300]))


@QUICK
@given(
    name=long_text,
    execution=long_text,
    arguments=st.lists(long_text, max_size=5),
    variables=st.dictionaries(st.text(min_size=1, max_size=6) | st.sampled_from(["A", "B", "C" * 513]), long_text),
    count=st.sampled_from([0, 150]),
    depth=st.integers(1, 800),
)
def test_anything_fits_the_limits_and_nothing_is_lost(name, execution, arguments, variables, count, depth):
    variables = {**variables, **{f"V{number}": "" for number in range(count)}}
    template = registered({"job_name_prefix": "p" * 32}, environment=variables)
    template = TaskTemplate.from_flyte_idl(renamed(template.to_flyte_idl(), name, arguments * (count or 1)))
    prefix = f"s3://flyte/{'d' * depth}/0"
    submission = build(template, prefix, metadata(execution), {})
    validate("CreateTrainingJob", submission.request)
    payload = Payload.decode(submission.payload.encode())
    assert payload.command == arguments * (count or 1)
    assert {**submission.request["Environment"], **payload.environment}.items() >= variables.items()
    assert from_arguments(submission.request["AlgorithmSpecification"]["ContainerArguments"]).startswith(prefix)
    assert build(template, f"{prefix}1", metadata(execution), {}).name != submission.name


def renamed(message, name, arguments):
    message.id.name = name
    message.container.args[:] = arguments
    return message


@QUICK
@given(
    st.one_of(
        st.fixed_dictionaries({"tags": st.dictionaries(long_text, long_text, min_size=1, max_size=1)}),
        st.fixed_dictionaries({"metric_definitions": st.dictionaries(long_text, long_text.map("({})".format))}),
        st.fixed_dictionaries({"channels": st.dictionaries(long_text, long_text.map("s3://b/{}".format))}),
        *(st.fixed_dictionaries({name: long_text}) for name in ("kms_key", "job_name_prefix")),
        st.fixed_dictionaries({"role_arn": long_text.map((ROLE + "{}").format)}),
    )
)
def test_what_the_config_accepts_the_service_model_accepts(options):
    try:
        declared(options)
    except ValueError:
        reject()
    request_for(**options)


@pytest.mark.parametrize(
    ("options", "alternative"),
    [
        ({"secret_requests": [Secret(group="hub", key="token")]}, "AWS Secrets Manager"),
        ({"pod_template": PodTemplate()}, "has a pod_template, .* environment="),
        ({"pod_template_name": "gpu"}, "has a pod_template_name, .* environment="),
    ],
)
def test_what_cannot_reach_the_job_is_refused_at_registration(options, alternative):
    with pytest.raises(ValueError, match=alternative):
        registered(**options)


def test_map_task_is_refused():
    with pytest.raises(ValueError, match="@dynamic"):
        map_task(declared())


def test_a_payload_of_format_1_is_read_and_a_later_one_refused():
    data = (Path(__file__).with_name("samples") / "payload-v1.json").read_bytes()
    command = ["pyflyte-execute", "--inputs", "s3://flyte/metadata/n0/data/inputs.pb"]
    assert Payload.decode(data) == Payload(command, {"my.setting": "1"}, PREFIX, 300)
    with pytest.raises(DistributedError, match="this release reads format 1"):
        Payload.decode(json.dumps({**json.loads(data), "version": 2}).encode())


@pytest.mark.slow
def test_import_flytekit_finds_the_connector_and_loads_nothing_more():
    script = """
import sys
sys.modules.update(dict.fromkeys(["sagemaker", "boto3"]))  # As without the extra.
import flytekit
from flytekit.extend.backend.base_connector import ConnectorRegistry
ConnectorRegistry.get_connector("distributed-sagemaker")
print(*sorted(name.removeprefix("flytekitplugins.") for name in sys.modules if name.startswith("flytekitplugins.")))
from flytekitplugins.distributed import DistributedError, SageMaker, shell_targets
print("botocore" in sys.modules)
SageMaker(instance_type="ml.m5.large")
try:
    shell_targets("job")
except DistributedError as error:
    print(error)
"""
    modules, has_botocore, error = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    parts = [
        "",
        ".errors",
        ".storage",
        ".storage.versioned_json",
        ".targets",
        ".targets.sagemaker",
        ".targets.sagemaker.connector",
        ".targets.sagemaker.submitting",
        ".targets.sagemaker.submitting.connector_state",
    ]
    assert modules.split() == [f"distributed{part}" for part in parts]
    assert has_botocore == "False"
    assert "pip install 'flytekitplugins-distributed[sagemaker]'" in error
