import json
import os
import signal
import subprocess
import sys
import threading

import pytest
from click.testing import CliRunner

from flytekitplugins.distributed import DistributedError, shell_targets
from flytekitplugins.distributed.cli.shell import shell
from flytekitplugins.distributed.targets.sagemaker.submitting import remote_shell as shells
from tests.rigs.components import PATH
from tests.rigs.processes import wait_until
from tests.rigs.sagemaker import DENIED, THROTTLED

pytestmark = pytest.mark.slow

TRAIN = ["echo", "training has started"]


def cli(*arguments):
    result = CliRunner().invoke(shell, arguments, catch_exceptions=False)
    # rich_click wraps an error in a box.
    return result.exit_code, " ".join(result.output.replace("│", " ").split())


def ids(job, count):
    return [f"sagemaker-training-job:{job.name}_algo-{number}" for number in range(1, count + 1)]


def waiting(made):
    job = made.create().job.run()
    for container in job.containers:
        container.wait_for(f"Waiting up to .* `flyte-distributed shell {job.name}`")
    return job


@pytest.mark.parametrize(
    ("task", "instances", "count"),
    [("shell_default", 3, 2), ("shell_all", 3, 3), ("shell_first", 3, 1), ("shell_single", 1, 1)],
)
def test_the_ids_are_those_of_the_first_hosts(attempt, task, instances, count):
    job = attempt(task).create().job
    job.enter("Training")
    assert len(job.names) == instances
    assert shell_targets(job.name) == ids(job, count)


def test_the_ids_are_waited_for_through_throttling(aws, attempt, monkeypatch):
    monkeypatch.setattr(shells, "_POLL_SECONDS", 0.05)
    job = attempt("shell_default").create().job
    with pytest.raises(DistributedError, match=r"not up within 0\.1 s; its status is Starting"):
        shell_targets(job.name, timeout=0.1)

    def start_later():
        wait_until(lambda: aws.calls.count("DescribeTrainingJob") > 4, "some polls")
        job.enter("Training")

    aws.calls.clear()
    aws.errors["DescribeTrainingJob"] = [THROTTLED] * 2
    threading.Thread(target=start_later, daemon=True).start()
    assert shell_targets(job.name) == ids(job, 2)


def test_a_job_that_will_never_have_a_shell_is_not_waited_for(aws, attempt):
    with pytest.raises(DistributedError, match=r"SageMaker\(shell=True\)"):
        shell_targets(attempt("pair").create().job.name)
    job = attempt("shell_default").create().job
    with pytest.raises(DistributedError, match=f"no SageMaker job {job.name} in eu-west-1"):
        shell_targets(job.name, region="eu-west-1")
    aws.errors["DescribeTrainingJob"] = [DENIED]
    with pytest.raises(DistributedError, match="not authorized"):
        shell_targets(job.name)
    job.enter("Failed")
    with pytest.raises(DistributedError, match="is Failed"):
        shell_targets(job.name)


def test_the_command_lists_and_stops(attempt, monkeypatch, tmp_path):
    job = attempt("shell_default").create().job
    job.enter("Training")
    assert cli(job.name, "--list")[1].endswith(" ".join(ids(job, 2)))
    monkeypatch.setenv("PATH", str(tmp_path))
    for arguments, complaint in (
        ([job.name], "needs the AWS CLI"),
        ([job.name, "--host", "3"], "offers a shell on 2 host(s)"),
        ([job.name, "--stop", "--release"], "only one of"),
        (["unknown", "--stop"], "no SageMaker job unknown"),
    ):
        code, output = cli(*arguments)
        assert code != 0
        assert complaint in output
    assert job.status == "InProgress"
    assert [cli(job.name, "--stop")[0], job.status, cli(job.name, "--stop")[0]] == [0, "Stopped", 0]


def test_the_command_hands_the_terminal_to_the_aws_cli(attempt, tmp_path):
    job = attempt("shell_default").create().job
    job.enter("Training")
    stand_in = tmp_path / "aws"
    stand_in.write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\nsys.exit(7)\n")
    stand_in.chmod(0o755)
    env = {**os.environ, "PATH": f"{tmp_path}{os.pathsep}{PATH}"}
    done = subprocess.run(["flyte-distributed", "shell", job.name, "--host", "2"], env=env, capture_output=True)
    assert done.returncode == 7, done.stderr
    assert json.loads(done.stdout) == ["ssm", "start-session", "--region", "us-east-1", "--target", ids(job, 2)[1]]


@pytest.mark.parametrize("by", ["the command", "a file"])
def test_all_hosts_wait_until_they_are_released(attempt, by):
    job = waiting(attempt("shell_first", command=TRAIN))
    assert not any(TRAIN[1] in container.output for container in job.containers)
    # No task process exists on any host, listed or not, so that join_timeout cannot have started.
    assert [len(host.processes()) for host in job.hosts] == [1, 1, 1]
    assert all("Waiting up to 3600 s" in container.output for container in job.containers)
    if by == "a file":
        job.hosts[0].run(["touch", "/opt/ml/output/release"])
    else:
        assert cli(job.name, "--release") == (0, f"Released {job.name}.")
    assert job.wait() == [0, 0, 0]
    assert all(TRAIN[1] in container.output for container in job.containers)


def test_the_wait_ends_at_its_deadline(attempt):
    job = waiting(attempt("shell_single", command=TRAIN))
    assert job.wait() == [0]
    assert TRAIN[1] in job.containers[0].output


def test_the_wait_ends_on_sigterm_and_nothing_trains(attempt):
    made = attempt("shell_first", command=TRAIN)
    job = waiting(made)
    made.delete()
    assert job.wait() == [128 + signal.SIGTERM] * 3
    assert not any(TRAIN[1] in container.output for container in job.containers)
    assert job.failure_files()[2] == "algo-3 was stopped by SIGTERM before the task started."
