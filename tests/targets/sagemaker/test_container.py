"""The entry point as PID 1 of real containers, with small commands in the place of pyflyte-execute."""

import json
import signal
import sys

import psutil
import pytest
from flyteidl.core.errors_pb2 import ErrorDocument

from tests.rigs.processes import wait_until

pytestmark = pytest.mark.slow


def python(script, *arguments):
    return [sys.executable, "-ISc", script, *arguments]


def store_error(aws, made, message):
    document = ErrorDocument(error={"message": message})
    document.error.timestamp.GetCurrentTime()
    aws.store.write(f"{made.output_prefix}/error.pb", document.SerializeToString())


def test_arguments_variables_and_ids_arrive_exactly(aws, attempt):
    arguments = ["two words", 'it\'s "$HOME" `id`', "a\nb", "", "x" * 3000, *map(str, range(120))]
    variables = {"LONG": "é" * 600, "my.setting": "1", "EMPTY": "", **{f"V{n}": str(n) for n in range(120)}}
    dump = "import json, os, sys; json.dump([sys.argv[1:], dict(os.environ)], open('/opt/ml/model/seen', 'w'))"
    made = attempt(command=python(dump, *arguments), number=3, folder="/".join(["deep"] * 80))
    made.metadata.environment_variables.update({**variables, "FLYTE_FAIL_ON_ERROR": "false", "SM_NUM_CPUS": "77"})
    made.metadata.environment_variables["SM_NUM_GPUS"] = "4"
    aws.store.write(f"{aws.store.prefix}/images/part-0", b"pixels")
    source = {
        "S3DataType": "S3Prefix",
        "S3Uri": f"{aws.store.prefix}/images",
        "S3DataDistributionType": "FullyReplicated",
    }
    made.template.custom["request"]["InputDataConfig"] = [
        {"ChannelName": "train-set", "DataSource": {"S3DataSource": source}}
    ]
    job = made.create().job.run()
    assert job.wait() == [0, 0]
    assert made.status()[0] == "SUCCEEDED"

    seen, env = json.loads((job.hosts[1].opt_ml / "model/seen").read_text())
    assert seen == arguments
    expected = {
        **variables,
        "FLYTE_FAIL_ON_ERROR": "true",
        "FLYTE_ATTEMPT_NUMBER": "3",
        "FLYTE_INTERNAL_EXECUTION_ID": made.execution,
        "FLYTE_INTERNAL_EXECUTION_PROJECT": "team",
        "FLYTE_INTERNAL_EXECUTION_DOMAIN": "development",
        "FLYTE_INTERNAL_TASK_PROJECT": "vision",
        "FLYTE_INTERNAL_TASK_DOMAIN": "staging",
        "FLYTE_INTERNAL_TASK_NAME": "sagemaker_tasks.pair",
        "FLYTE_INTERNAL_TASK_VERSION": "v7",
        "SM_CURRENT_HOST": "algo-2",
        "SM_CURRENT_HOST_RANK": "1",
        "SM_HOSTS": '["algo-1", "algo-2"]',
        "SM_HOST_COUNT": "2",
        "SM_MASTER_ADDR": "algo-1",
        "SM_NETWORK_INTERFACE_NAME": "eth0",
        "SM_CURRENT_INSTANCE_TYPE": "ml.m5.large",
        "SM_NUM_CPUS": "77",
        "FLYTE_DISTRIBUTED_GPUS": "4",
        "SM_MODEL_DIR": "/opt/ml/model",
        "SM_OUTPUT_DATA_DIR": "/opt/ml/output/data",
        "SM_CHANNELS": '["train-set"]',
        "SM_CHANNEL_TRAIN_SET": "/opt/ml/input/data/train-set",
        "SM_HPS": "{}",
    }
    assert {name: env.get(name) for name in expected} == expected
    assert json.loads(env["SM_TRAINING_ENV"])["job_name"] == job.name
    assert (job.hosts[1].opt_ml / "input/data/train-set/part-0").read_bytes() == b"pixels"


SHOW_REGION = """
import os, botocore.session
print("region", botocore.session.get_session().create_client("sqs").meta.region_name, os.environ["SM_MASTER_ADDR"])
"""


@pytest.mark.parametrize("own", [None, "", "ap-south-1"])
def test_the_first_process_and_the_task_get_the_jobs_region_unless_the_user_chose_one(attempt, monkeypatch, own):
    from werkzeug.serving import WSGIRequestHandler

    made = attempt("single", command=[sys.executable, "-c", SHOW_REGION])
    made.template.custom["region"] = "eu-west-1"
    job = made.create().job
    signatures, send = [], WSGIRequestHandler.run_wsgi

    def note_signature(handler):
        if handler.path.endswith("payload.json") and handler.command == "GET":
            signatures.append(handler.headers["Authorization"])
        send(handler)

    monkeypatch.setattr(WSGIRequestHandler, "run_wsgi", note_signature)
    assert job.run(env={"AWS_DEFAULT_REGION": own, "SM_MASTER_ADDR": ""}).wait() == [0]
    region = own or "eu-west-1"
    assert [f"/{region}/s3/" in signature for signature in signatures] == [True]
    assert job.containers[0].output == f"region {region} algo-1\n"


def test_a_volume_that_cannot_be_written_gives_a_warning(attempt):
    def forbid_on_second_host(host):
        # The tests run as root, whom only a read-only mount stops. Each host has its own mounts.
        if host.name == "algo-2":
            host.run(["sh", "-ec", "mount --rbind /tmp /tmp; mount -o remount,bind,ro /tmp"])

    env = dict.fromkeys(("TMPDIR", "TEMP", "TMP"))
    job = attempt(command=["true"]).create().job.run(env=env, prepare=forbid_on_second_host)
    assert job.wait() == [0, 0]
    assert ["cannot write to /tmp" in container.output for container in job.containers] == [False, True]


STOPPABLE = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
if os.fork() == 0:
    os.fork()
    os._exit(0)
os.wait()
print("ready under", os.getppid(), flush=True)
signal.sigwait([signal.SIGTERM])
print("saved", flush=True)
sys.exit(3)
"""


def test_abort_reaches_every_hosts_command_and_orphans_are_reaped(attempt):
    made = attempt(command=python(STOPPABLE)).create()
    job = made.job.run()
    for container in job.containers:
        container.wait_for("^ready under 1$")
        init = psutil.Process(container.pid)
        wait_until(lambda init=init: len(init.children()) == 1, "the orphan to be reaped")
    made.delete()
    assert job.wait() == [3, 3]
    assert all("saved" in container.output for container in job.containers)
    assert made.status() == ("FAILED", f"SageMaker job {job.name} was stopped from outside Flyte.")
    made.delete()


def test_a_timeout_names_the_setting(attempt):
    made = attempt("single", command=python(STOPPABLE)).create()
    job = made.job.run()
    job.containers[0].wait_for("^ready")
    job.stop("MaxRuntimeExceeded")
    assert job.wait() == [3]
    phase, message = made.status()
    assert phase == "FAILED"
    assert "Raise max_run" in message


def test_a_crash_after_a_restart_is_not_blamed_on_the_earlier_runs_files(aws, attempt):
    made = attempt("single", command=python("import os; os.kill(os.getpid(), 9)")).create()
    made.job.enter("Training")
    store_error(aws, made, "stale")
    made.job.enter("Interrupted")
    job = made.job.run(prepare=lambda host: (host.opt_ml / "output/failure").write_text("stale"))
    assert job.wait() == [128 + signal.SIGKILL]
    phase, message = made.status()
    assert phase == "RETRYABLE_FAILED"
    assert "The task's process on algo-1 was ended by signal 9 (Killed) and stored no error." in message
    assert "stale" not in message


def test_a_host_whose_process_died_stays_until_the_cause_is_stored(aws, attempt):
    script = """
import os, signal
print("up", flush=True)
if os.environ["SM_CURRENT_HOST"] == "algo-2":
    os.kill(os.getpid(), signal.SIGKILL)
signal.pause()
"""
    made = attempt(command=python(script)).create()
    job = made.job.run()
    for container in job.containers:
        container.wait_for("^up$")
    wait_until(lambda: not psutil.Process(job.containers[1].pid).children(), "the command to die")
    store_error(aws, made, "algo-2 was lost")
    job.wait()
    assert job.failure_reason == f"AlgorithmError: algo-2 was lost, exit code: {128 + signal.SIGKILL}"


def test_a_command_that_cannot_start_says_why(attempt):
    job = attempt("single", command=["no-such-program"]).create().job.run()
    assert job.wait() == [1]
    assert job.failure_files() == [
        "The task could not be started: [Errno 2] No such file or directory: 'no-such-program'"
    ]
