"""FLYTE_DISTRIBUTED_SUBMIT=1, with the laptop in the rig's network."""

import json
import signal
import sys
import time
from pathlib import Path

import boto3
import pytest
from flytekit import task

from flytekitplugins.distributed import Distributed, DistributedError, SageMaker, get_context
from tests.rigs.sagemaker import THROTTLED
from tests.rigs.sagemaker_job import LOG_GROUP

pytestmark = pytest.mark.slow

TASKS = Path(__file__).parent / "tasks" / "sagemaker_tasks.py"

CALLER = """
import json, sys
from pathlib import Path
from flytekit import FlyteContextManager, FlyteDirectory, FlyteFile
from flytekit.core.data_persistence import FileAccessProvider
from sagemaker_tasks import Corpus, echo

ctx = FlyteContextManager.current_context()
with FlyteContextManager.with_context(ctx.with_file_access(FileAccessProvider("sandbox", sys.argv[1]))):
    text, file = echo(
        words=json.loads(sys.argv[2]),
        flag=False,
        file=FlyteFile("one"),
        folder=FlyteDirectory("folder"),
        corpus=Corpus("c", FlyteFile("three"), {"a": [FlyteDirectory("folder")]}),
    )
    print("returned", json.dumps([text, Path(file).read_text()]))
"""


def laptop(aws, command):
    """Its home, where the command runs, is on no instance."""
    host = aws.network.add("laptop")
    (host.home / "folder").mkdir()
    for name, text in {"one": "1", "folder/part": "2", "three": "3", TASKS.name: TASKS.read_text()}.items():
        (host.home / name).write_text(text)
    variables = {**aws.env, "FLYTE_DISTRIBUTED_SUBMIT": "1"}
    return host.start(["env", "--chdir", "/run/home", *command], env=variables)


def pyflyte_run(aws, *arguments):
    return ["pyflyte", "run", "--raw-output-data-prefix", f"{aws.store.prefix}/runs", TASKS.name, *arguments]


def job_of(aws, process):
    process.wait_for("Submitted SageMaker job")
    return aws.next_job()


def test_a_call_from_python_sends_code_and_local_files_and_returns_typed_outputs(aws):
    words = ["two words", 'it\'s "so"', "a\nb", ""]
    aws.errors["DescribeTrainingJob"] = [THROTTLED] * 2
    process = laptop(aws, [sys.executable, "-c", CALLER, f"{aws.store.prefix}/runs", json.dumps(words)])
    job = job_of(aws, process)
    assert "FLYTE_DISTRIBUTED_CONFIG" not in job.request["Environment"]
    # A job this short can run between two polls, so its status is held until the caller has shown it.
    job.enter("Training")
    process.wait_for("^Training: ")
    job.run()
    assert process.wait() == 0, process.output
    assert json.loads(process.wait_for("^returned (.*)")[1]) == [repr((words, False, job.name)), "1 2 3 2"]
    process.wait_for(r"^algo-1 \| .*a line with \[bold\]markup\[/bold\]$")
    process.wait_for(f"^SageMaker console: https://.*{job.name}$")


def test_pyflyte_run_submits_and_reports_the_tasks_failure(aws):
    process = laptop(aws, pyflyte_run(aws, "explain"))
    job = job_of(aws, process).run()
    assert process.wait() == 1
    assert job.failure_files() == ["shard 7 is corrupt"]
    report = " ".join(process.output.rpartition(f"SageMaker job {job.name} failed.")[2].split())
    assert "rank 0 on algo-1" in report
    assert "shard 7 is corrupt" in report


def test_ctrl_c_stops_the_job(aws):
    process = laptop(aws, pyflyte_run(aws, "pair"))
    job = job_of(aws, process)
    process.wait_for("^Starting: ")
    process.signal(signal.SIGINT)
    assert process.wait() != 0
    assert job.status == "Stopped"
    assert process.output.endswith(f"Stopped SageMaker job {job.name}.\n")


@task(task_config=Distributed(nnodes=2, target=SageMaker(instance_type="ml.m5.large", shell=True, shell_wait=3600)))
def world_size() -> int:
    return get_context().world_size


def test_without_the_variable_the_job_is_simulated(aws):
    uploads = list(aws.store.uploads)
    assert world_size() == 2
    assert (aws.calls, aws.store.uploads) == ([], uploads)


def nothing() -> None:
    pass


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        (Distributed(), r"Give it target=SageMaker\(...\)"),
        (Distributed(target=SageMaker(instance_type="ml.m5.large")), "--raw-output-data-prefix s3://"),
    ],
)
def test_what_cannot_be_submitted_is_refused(monkeypatch, config, advice):
    monkeypatch.setenv("FLYTE_DISTRIBUTED_SUBMIT", "1")
    with pytest.raises(DistributedError, match=advice):
        task(nothing, task_config=config)()


def test_the_log_is_this_jobs_alone_and_no_line_comes_twice(aws):
    from flytekitplugins.distributed.targets.sagemaker.submitting.follow import LogTail

    tail = LogTail("job", "ap-south-1")
    assert list(tail.new_lines()) == []
    logs = boto3.client("logs", region_name="ap-south-1")
    logs.create_log_group(logGroupName=LOG_GROUP)

    def write(stream, line, new=True):
        if new:
            logs.create_log_stream(logGroupName=LOG_GROUP, logStreamName=stream)
        event = {"timestamp": int(time.time() * 1000), "message": line}
        logs.put_log_events(logGroupName=LOG_GROUP, logStreamName=stream, logEvents=[event])

    write("job/algo-1-100", "first")
    write("job/algo-1-100/ssm", "the agent's")
    write("job-2/algo-1-100", "another job's")
    assert list(tail.new_lines()) == [("algo-1", "first")]
    write("job/algo-1-100", "second", new=False)
    write("job/algo-10-200", "after a restart")
    assert list(tail.new_lines()) == [("algo-1", "second"), ("algo-10", "after a restart")]
