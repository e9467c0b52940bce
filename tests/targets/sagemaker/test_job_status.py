import pytest

from flytekitplugins.distributed.targets.sagemaker.error_document import TaskError, cause_first
from flytekitplugins.distributed.targets.sagemaker.submitting.job_status import JobDescription, judge, links
from tests.rigs.sagemaker_model import service_model

PERMANENT, PASSING = TaskError("rank 3 on algo-2: NaN", False, 20), TaskError("rank 3 on algo-2: lost", True, 20)


def job(status, secondary=None, reason="", history=()):
    return JobDescription(
        name="j", status=status, secondary_status=secondary or status, failure_reason=reason, history=history
    )


def test_every_status_of_the_service_model_has_its_phase():
    starting = ["Starting", "LaunchingMLInstances", "PreparingTrainingStack", "Downloading", "DownloadingTrainingImage"]
    expected = {
        **{("InProgress", secondary): "INITIALIZING" for secondary in starting},
        **{("InProgress", secondary): "WAITING_FOR_RESOURCES" for secondary in ("Pending", "Interrupted")},
        **{("InProgress", secondary): "RUNNING" for secondary in ("Training", "Uploading", "Updating", "Restarting")},
        ("Completed", "Completed"): "SUCCEEDED",
        ("Failed", "Failed"): "FAILED",
        ("Stopping", "Stopping"): "RUNNING",
        ("Stopped", "Stopped"): "FAILED",
        ("Stopped", "MaxRuntimeExceeded"): "FAILED",
        ("Stopped", "MaxWaitTimeExceeded"): "RETRYABLE_FAILED",
        ("Deleting", "Completed"): "FAILED",
    }
    assert {key: judge(job(*key), None)[0] for key in expected} == expected
    assert {status for status, _ in expected} == set(service_model().shape_for("TrainingJobStatus").enum)
    assert {secondary for _, secondary in expected} == set(service_model().shape_for("SecondaryStatus").enum)
    assert judge(job("InProgress", "SomethingNew"), None) == ("RUNNING", "SomethingNew")


@pytest.mark.parametrize(
    ("reason", "error", "phase"),
    [
        ("CapacityError: none", PERMANENT, "RETRYABLE_FAILED"),
        ("InternalServerError: oops", None, "RETRYABLE_FAILED"),
        ("ClientError: no such image", None, "FAILED"),
        ("ClientError: Please use an instance type with more memory", PERMANENT, "FAILED"),
        ("AlgorithmError: x", PERMANENT, "FAILED"),
        ("AlgorithmError: x", PASSING, "RETRYABLE_FAILED"),
        ("AlgorithmError: x", None, "RETRYABLE_FAILED"),
    ],
)
def test_a_failure_is_retried_by_its_reason_and_then_by_the_tasks_error(reason, error, phase):
    found, message = judge(job("Failed", reason=reason), error)
    assert found == phase
    assert message.endswith(reason)


def test_the_cause_is_given_once():
    _, message = judge(job("Failed", reason=f"AlgorithmError: {PERMANENT.message}, exit code: 1"), PERMANENT)
    assert message == "rank 3 on algo-2: NaN\n\nIt ran as SageMaker job j."


def test_an_error_from_before_a_restart_does_not_count():
    history = [("Starting", 0), ("Training", 10), ("Interrupted", 19), ("Starting", 30)]
    assert judge(job("InProgress", "Starting", history=history), None)[0] == "RUNNING"
    assert judge(job("Completed", history=history), PASSING)[0] == "SUCCEEDED"
    failed = job("Failed", reason="ClientError: the image is gone", history=history)
    assert judge(failed, PASSING) == ("FAILED", "SageMaker job j failed: ClientError: the image is gone")


def test_flytekits_own_document_is_turned_cause_first():
    from flytekit.bin.entrypoint import get_traceback_str

    try:
        raise ImportError("no module named model")
    except ImportError as error:
        message = cause_first(get_traceback_str(error))
    assert message.startswith("ImportError: no module named model\n\nTraceback (most recent call last):\n  File")
    assert cause_first("rank 0 on algo-1\nMessage:\n\nx") == "rank 0 on algo-1\nMessage:\n\nx"


@pytest.mark.parametrize(
    ("region", "domain"),
    [("eu-west-1", "aws.amazon.com"), ("cn-north-1", "amazonaws.cn"), ("us-gov-west-1", "amazonaws-us-gov.com")],
)
def test_links(region, domain):
    console = f"https://{region}.console.{domain}"
    assert links("job-1", region) == {
        "SageMaker console": f"{console}/sagemaker/home?region={region}#/jobs/job-1",
        "CloudWatch logs": f"{console}/cloudwatch/home?region={region}#logsV2:log-groups/log-group/"
        "$252Faws$252Fsagemaker$252FTrainingJobs$3FlogStreamNameFilter$3Djob-1$252F",
    }
