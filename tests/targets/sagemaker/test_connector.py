"""The real connector over gRPC, with jobs that start no container."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from flyteidl.core.errors_pb2 import ContainerError, ErrorDocument
from google.protobuf.json_format import ParseDict

from flytekitplugins.distributed import DistributedError
from flytekitplugins.distributed.limits import LIMITS
from tests.rigs.processes import wait_until
from tests.rigs.sagemaker import DENIED, NO_CAPACITY, OVER_QUOTA, THROTTLED, UNAVAILABLE
from tests.rigs.sagemaker_model import ApiError

SAMPLES = Path(__file__).with_name("samples")
#: The calls that botocore makes for one of the connector's.
TRIES = 2


def test_flyte_discovers_the_task_type(connector, tasks):
    template = tasks.template("pair")
    served = {(each.name, each.version) for agent in connector.agents for each in agent.supported_task_categories}
    assert (template.type, template.task_type_version) in served


def test_the_sdk_is_loaded_before_flytes_first_call_and_its_deadline(connector):
    imports, _, _ = connector.process.output.partition("Starting the connector service")
    assert "sagemaker.core.resources" in imports


def test_phases_and_links_follow_the_job(attempt):
    made = attempt().create()
    seen = []
    for status in ("Starting", "Pending", "Downloading", "Training", "Interrupted", "Starting", "Completed"):
        made.job.enter(status)
        seen.append(made.status()[0])
    waiting = "WAITING_FOR_RESOURCES"
    assert seen == ["INITIALIZING", waiting, "INITIALIZING", "RUNNING", waiting, "RUNNING", "SUCCEEDED"]
    resource = made.get()
    # Even empty outputs would take the place of outputs.pb.
    assert not resource.HasField("outputs")
    assert [link.name for link in resource.log_links if made.job.name in link.uri] == [
        "SageMaker console",
        "CloudWatch logs",
    ]
    assert dict(resource.custom_info) == {"job_name": made.job.name, "region": "us-east-1"}


def test_a_repeated_create_adopts_the_job_and_a_retry_gets_its_own(aws, attempt):
    first = attempt().create()
    state = first.state
    assert first.create().state == state
    assert len(aws.jobs) == 1
    retry = attempt(execution=first.execution, number=1).create()
    assert retry.job.name != first.job.name
    assert retry.job.request["Environment"]["FLYTE_ATTEMPT_NUMBER"] == "1"


def test_a_job_of_another_owner_is_neither_adopted_nor_stopped(attempt):
    made = attempt().create()
    made.job.request["AlgorithmSpecification"]["ContainerArguments"] = ["train"]
    phase, message = made.create().status()
    assert phase == "RETRYABLE_FAILED"
    assert "belongs to another SageMaker job" in message
    made.delete()
    assert made.job.status == "InProgress"


def test_one_connector_serves_two_regions(attempt):
    east, west = attempt("pair").create(), attempt("single").create()
    assert (east.job.region, west.job.region) == ("us-east-1", "eu-west-1")
    east.job.enter("Training")
    west.delete()
    assert (east.status()[0], west.job.status) == ("RUNNING", "Stopped")
    assert west.get().log_links[0].uri.startswith("https://eu-west-1.console.aws.amazon.com/")


def test_no_capacity_is_retried(attempt):
    made = attempt().create()
    made.job.enter("Failed", NO_CAPACITY)
    assert made.status() == ("RETRYABLE_FAILED", f"SageMaker job {made.job.name} failed: {NO_CAPACITY}")


@pytest.mark.parametrize(
    ("error", "phase"), [(OVER_QUOTA, "RETRYABLE_FAILED"), (DENIED, "FAILED")], ids=["quota", "iam"]
)
def test_a_refused_create_gives_the_reason(aws, attempt, error, phase):
    aws.errors["CreateTrainingJob"] = [error]
    made = attempt().create()
    assert made.status()[0] == phase
    assert error.message in made.get().message
    assert not made.get().log_links
    made.delete()
    assert aws.calls == ["CreateTrainingJob"]


def test_the_endpoint_enforces_the_service_model(attempt):
    made = attempt()
    made.template.container.image = "i" * 256
    phase, message = made.create().status()
    assert phase == "FAILED"
    assert "at 'algorithmSpecification.trainingImage' failed to satisfy constraint" in message
    assert "Member must have length less than or equal to 255" in message


def test_a_failed_poll_keeps_the_phase(aws, attempt):
    made = attempt().create()
    for status, phase in (("Starting", "INITIALIZING"), ("Training", "RUNNING")):
        made.job.enter(status)
        assert made.status()[0] == phase
        for errors in ([THROTTLED] * TRIES, [UNAVAILABLE] * TRIES, [DENIED]):
            aws.errors["DescribeTrainingJob"] = list(errors)
            found, message = made.status()
            assert found == phase
            assert errors[0].message in message
            assert not aws.errors["DescribeTrainingJob"]
    made.job.enter("Completed")
    assert made.status()[0] == "SUCCEEDED"


def test_a_throttled_create_is_repeated_by_the_polls(aws, attempt):
    aws.errors["CreateTrainingJob"] = [THROTTLED] * TRIES * 2
    made = attempt().create()
    assert (made.status()[0], aws.jobs) == ("QUEUED", [])
    assert [made.status()[0], made.status()[0]] == ["QUEUED", "INITIALIZING"]
    assert len(aws.jobs) == 1


@pytest.mark.parametrize("ending", ["abort", "patience"])
def test_a_throttled_create_is_given_up(aws, attempt, ending):
    aws.errors["CreateTrainingJob"] = [THROTTLED] * TRIES
    made = attempt().create()
    if ending == "abort":
        made.delete()
    else:
        made.state = json.dumps({**json.loads(made.state), "retry_until": 1.0}).encode()
    phase, message = made.status()
    assert (phase, aws.jobs) == ("RETRYABLE_FAILED", [])
    assert "Rate exceeded" in message


def test_a_job_whose_creation_was_not_confirmed_is_followed_and_stopped(aws, attempt):
    aws.lost_answers["CreateTrainingJob"] = UNAVAILABLE
    aws.errors["DescribeTrainingJob"] = [UNAVAILABLE] * TRIES
    made = attempt().create()
    assert json.loads(made.state)["refusal"]
    assert made.status()[0] == "INITIALIZING"
    made.delete()
    assert [job.status for job in aws.jobs] == ["Stopped"]


def test_stopping_a_job_that_has_ended_or_is_gone_is_harmless(aws, attempt):
    made = attempt().create()
    # It ends between the connector's look and its call.
    rejected = "The request was rejected because the training job is in status Completed."
    aws.errors["StopTrainingJob"] = [ApiError("ValidationException", rejected)]
    made.delete()
    assert not aws.errors["StopTrainingJob"]
    made.job.enter("Completed")
    made.delete()
    assert made.job.status == "Completed"
    aws.jobs.clear()
    made.delete()
    phase, message = made.status()
    assert phase == "FAILED"
    assert "no longer exists in us-east-1" in message


def test_a_stop_that_fails_is_reported_so_that_flyte_repeats_it(aws, attempt):
    made = attempt().create()
    aws.errors["StopTrainingJob"] = [DENIED]
    with pytest.raises(Exception, match="not authorized"):
        made.delete()
    made.delete()
    assert made.job.status == "Stopped"


def test_the_error_document_decides_also_if_the_job_completed(aws, attempt):
    made = attempt().create()
    document = ErrorDocument(error={"message": "rank 1 on algo-2: full", "kind": ContainerError.RECOVERABLE})
    document.error.timestamp.GetCurrentTime()
    aws.store.write(f"{made.output_prefix}/error.pb", document.SerializeToString())
    made.job.enter("Completed")
    assert not made.template.interface.outputs.variables
    assert made.status() == ("RETRYABLE_FAILED", f"rank 1 on algo-2: full\n\nIt ran as SageMaker job {made.job.name}.")


def test_role_vpc_key_and_tags_fall_back_to_the_defaults_file(attempt, defaults_file):
    phase, message = attempt("without_role").create().status()
    assert phase == "FAILED"
    assert "Give role_arn=" in message

    defaults = {
        "RoleArn": "arn:aws:iam::111122223333:role/default",
        "VpcConfig": {"Subnets": ["subnet-1"], "SecurityGroupIds": ["sg-1"]},
        "OutputDataConfig": {"KmsKeyId": "alias/output"},
        "ResourceConfig": {"VolumeKmsKeyId": "alias/volume"},
        "Tags": [{"Key": "team", "Value": "platform"}, {"Key": "cost", "Value": "research"}],
    }
    defaults_file.write_text(json.dumps({"SchemaVersion": "1.0", "SageMaker": {"TrainingJob": defaults}}))
    request = attempt("without_role").create().job.request
    assert (request["RoleArn"], request["VpcConfig"]) == (defaults["RoleArn"], defaults["VpcConfig"])
    assert request["OutputDataConfig"]["KmsKeyId"] == "alias/output"
    assert request["ResourceConfig"]["VolumeKmsKeyId"] == "alias/volume"
    assert {tag["Key"]: tag["Value"] for tag in request["Tags"]} == {"team": "vision", "cost": "research", "note": ""}
    assert attempt("pair").create().job.request["RoleArn"].endswith("role/training")

    defaults_file.write_text("SchemaVersion: '1.0'\nSageMaker: {TrainingJob: {Role: x}}")
    phase, message = attempt().create().status()
    assert phase == "FAILED"
    assert "defaults file cannot be used" in message
    assert "'Role'" in message


def test_storage_other_than_s3_is_refused(aws, attempt):
    made = attempt()
    made.output_prefix = "gs://bucket/n0/data/0"
    phase, message = made.create().status()
    assert (phase, aws.calls) == ("FAILED", [])
    assert "needs Flyte's storage to be S3" in message


def test_a_template_and_a_state_of_format_1_still_work(aws, attempt):
    made = attempt()
    made.template.custom.Clear()
    ParseDict(json.loads((SAMPLES / "template-v1.json").read_text()), made.template.custom)
    job = made.create().job
    assert (job.region, job.request["ResourceConfig"]["InstanceCount"]) == ("eu-west-1", 4)
    assert job.request["StoppingCondition"] == {"MaxRuntimeInSeconds": 7200, "MaxWaitTimeInSeconds": 14400}

    made.state = (SAMPLES / "state-v1.json").read_bytes()
    job.name = "vision-f0a1b2c3-train-0-0123456789ab"
    job.enter("Training")
    assert made.status() == ("RUNNING", "Training: The rig has set Training.")


def test_a_template_of_a_later_format_is_refused(attempt):
    made = attempt()
    made.template.custom["version"] = 2
    phase, message = made.create().status()
    assert phase == "FAILED"
    assert "this release reads format 1" in message


@pytest.mark.slow
def test_a_create_that_aws_does_not_answer_leaves_no_job_that_flyte_does_not_know(aws, attempt):
    answer = aws.holds["CreateTrainingJob"] = threading.Event()
    both = goes_on, aborted = attempt(), attempt()
    with ThreadPoolExecutor() as pool:
        states = [json.loads(made.state) for made in pool.map(lambda made: made.create(), both)]
    assert all("did not answer within 8 s" in state["refusal"] for state in states)
    aborted.delete()
    answer.set()
    wait_until(lambda: len(aws.jobs) == 2, "the late jobs")
    assert [made.job.name for made in both] == [state["name"] for state in states]
    wait_until(lambda: aborted.job.status == "Stopped", "the late job to be stopped")
    assert goes_on.status()[0] == "INITIALIZING"


@pytest.mark.parametrize(("stop", "ending"), [([], "It has been stopped"), ([DENIED], "It may still be running")])
@pytest.mark.slow
def test_a_status_that_stays_unreadable_is_a_failure_with_the_cause(aws, attempt, monkeypatch, stop, ending):
    from flytekitplugins.distributed.targets.sagemaker.submitting import connector_calls, connector_state

    made = attempt().create()
    state = connector_state.JobState.decode(made.state)
    aws.errors.update(DescribeTrainingJob=[DENIED] * 3, StopTrainingJob=list(stop))
    with pytest.raises(Exception, match="not authorized"):
        connector_calls.poll(state)
    with pytest.raises(Exception, match="not authorized"):
        connector_calls.poll(state)
    monkeypatch.setattr(LIMITS, "job_status", 0)
    phase, message = connector_calls.poll(state)
    assert phase == "FAILED" and "not authorized" in message and ending in message
    assert made.job.status == ("InProgress" if stop else "Stopped")


@pytest.mark.slow
def test_a_poll_and_a_stop_that_aws_does_not_answer_end_at_the_limit(aws, attempt, monkeypatch):
    from flytekitplugins.distributed.targets.sagemaker.submitting import connector_calls, connector_state

    state = connector_state.JobState.decode(attempt().create().state)
    answer = aws.holds["DescribeTrainingJob"] = threading.Event()
    monkeypatch.setattr(LIMITS, "connector_call", 0.1)
    for call in (connector_calls.poll, connector_calls.delete):
        with pytest.raises(DistributedError, match="did not answer"):
            call(state)
    answer.set()
    wait_until(lambda: aws.jobs[0].status == "Stopped", "the stop to take effect all the same")
