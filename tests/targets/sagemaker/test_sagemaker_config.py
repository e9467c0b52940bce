import pickle
from dataclasses import replace
from datetime import timedelta

import pytest

from flytekitplugins.distributed.config import Distributed, SageMaker, grace_seconds
from flytekitplugins.distributed.config.transport import dump_config, load_config
from tests.rigs.sagemaker_model import service_model

PLAN = "arn:aws:sagemaker:us-east-1:111122223333:training-plan/plan"


def target(**options):
    return SageMaker(**{"instance_type": "ml.m5.large", **options})


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"instance_type": "p4d.24xlarge"}, "instance_type must look like"),
        ({"instance_type": None}, "instance_type must look like"),
        ({"instance_type": "ml.p4d.25xlarge"}, "The nearest are ml.p4d.24xlarge"),
        ({"role_arn": "training"}, "role_arn must look like arn:aws:iam"),
        ({"role_arn": "arn:aws:iam::111122223333:role/x\n"}, "role_arn must look like"),
        ({"region": "us-east-1a"}, "region must look like"),
        ({"volume_size_gb": 0}, "at least 1"),
        ({"volume_size_gb": 16385}, "at most 16384"),
        ({"max_run": 0}, "above zero"),
        ({"max_run": "1h"}, "number of seconds"),
        ({"max_run": timedelta(days=28, seconds=1)}, "at most 28 days"),
        ({"spot": "yes"}, "True or False"),
        ({"max_wait": 100}, "Set spot=True"),
        ({"spot": True, "max_run": 100, "max_wait": 99}, r"at least max_run \(100 s\)"),
        ({"spot": True, "keep_alive_period": 60}, "keep_alive_period does not work with spot"),
        ({"spot": True, "training_plan_arn": PLAN}, "training_plan_arn does not work with spot"),
        ({"keep_alive_period": 21601}, "at most 6 hours"),
        ({"subnets": ["subnet-1"]}, "both subnets and security_group_ids"),
        ({"security_group_ids": ["sg-1"]}, "both subnets and security_group_ids"),
        ({"subnets": "subnet-1", "security_group_ids": ["sg-1"]}, "subnets must be a list"),
        ({"subnets": ["subnet-1"] * 17, "security_group_ids": ["sg-1"]}, "at most 16"),
        ({"subnets": ["subnet-1"], "security_group_ids": ["sg-1"] * 6}, "at most 5"),
        ({"subnets": ["subnet 1"], "security_group_ids": ["sg-1"]}, "Each of subnets"),
        ({"kms_key": "my key"}, "kms_key must look like"),
        ({"tags": [{"Key": "a", "Value": "b"}]}, "tags must be a dictionary"),
        ({"tags": {str(n): "" for n in range(51)}}, "51 entries"),
        ({"tags": {"": "x"}}, "A key in tags"),
        ({"tags": {"team": "a,b"}}, r"tags\['team'\]"),
        ({"tags": {"team": 3}}, r"tags\['team'\]"),
        ({"tags": {"AWS:team": "x"}}, "reserves"),
        ({"channels": {"my data": "s3://b/k"}}, "A name in channels"),
        ({"channels": {"train": "/data"}}, "s3://BUCKET/PREFIX"),
        ({"channels": {"train": {"uri": "s3://b", "mode": "File"}}}, r"has \['mode'\]"),
        ({"channels": {"train": {"uri": "s3://b", "input_mode": "fast"}}}, "FastFile"),
        ({"channels": {f"c{n}": "s3://b" for n in range(21)}}, "at most 20"),
        ({"metric_definitions": {"loss": "loss=.*"}}, "with a group"),
        ({"metric_definitions": {"loss": "(" + "x" * 500 + ")"}}, "at most 500"),
        ({"metric_definitions": {f"m{n}": "(.)" for n in range(41)}}, "at most 40"),
        ({"training_plan_arn": "plan"}, "training_plan_arn must look like"),
        ({"log_level": "LOUD"}, "log_level"),
        ({"log_level": True}, "log_level"),
        ({"job_name_prefix": "my_team"}, "job_name_prefix"),
        ({"job_name_prefix": "x" * 33}, "at most 32"),
        ({"shell_hosts": 0}, "at least 1"),
        ({"shell_wait": -1}, "zero or more"),
        ({"shell": True, "shell_wait": 60, "max_run": 60}, "no time to train"),
    ],
)
def test_what_aws_would_reject_is_refused(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        target(**options)


def test_every_instance_type_of_the_service_model_is_accepted():
    names = service_model().shape_for("TrainingInstanceType").enum
    assert [target(instance_type=name).instance_type for name in names] == names


def test_a_running_task_accepts_a_type_that_its_own_botocore_lacks(monkeypatch):
    monkeypatch.setenv("FLYTE_INTERNAL_EXECUTION_ID", "f1")
    assert target(instance_type="ml.p99.48xlarge").instance_type == "ml.p99.48xlarge"


def test_the_grace_period_fits_in_sagemakers_two_minutes():
    assert grace_seconds(Distributed(target=target())) == 90
    assert grace_seconds(Distributed(target=target(), grace_period=110)) == 110
    with pytest.raises(ValueError, match="120 s after its stop signal"):
        Distributed(target=target(), grace_period=timedelta(minutes=2))


def test_elastic_membership_is_refused():
    with pytest.raises(ValueError, match=r"needs target=Kubernetes\(\)"):
        Distributed(nnodes="2:4", max_restarts=1, target=target())


def test_the_config_keeps_its_own_copy_and_survives_transport():
    tags = {"équipe": "vision 1"}
    made = target(
        tags=tags,
        subnets=["subnet-1"],
        security_group_ids=["sg-1"],
        channels={"train": "s3://b/k"},
        log_level="debug",
        max_run=timedelta(hours=2),
    )
    tags["late"] = "not, checked"
    assert made.tags == {"équipe": "vision 1"}
    config = Distributed(nnodes=2, target=made)
    assert load_config("t", dump_config("t", config)) == config == pickle.loads(pickle.dumps(config))
    assert hash(replace(made)) == hash(made)
