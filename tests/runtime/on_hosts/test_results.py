"""The first pod to exit ends the job, so the truth must be in the blob store by then."""

import signal
from pathlib import Path

import pytest
from flyteidl.core.dynamic_job_pb2 import DynamicJobSpec
from flyteidl.core.errors_pb2 import ErrorDocument

from tests.rigs.templates import pytorch_job

JOBS = Path(__file__).with_name("tasks") / "jobs.py"


def assert_goes_on(job, seconds):
    with pytest.raises(TimeoutError):
        job.wait(seconds)


def test_a_success_is_not_spoilt_by_an_earlier_error_nor_by_pauses_that_are_longer_than_host_timeout(cluster):
    upload, pause = cluster.store.hold("*/outputs.pb"), 7
    job = cluster.job(JOBS, "fails_once_and_computes", {"seconds": pause})
    stale = ErrorDocument(error={"message": "from a pod that ran here before"})
    cluster.store.write(f"{job.output_prefix}/error.pb", stale.SerializeToString())

    job.start(pid1=True)
    upload.wait()
    assert_goes_on(job, 2 * pause)
    upload.lift()

    assert job.wait().outputs == {"o0": 1}
    assert set(job.wait().files) == {"outputs.pb", "record.json"}
    assert job.exit_codes() == {0: 0, 1: 0}


def test_a_task_without_outputs_fails_when_its_last_rank_fails_late_and_a_teardown_does_not_hide_why(cluster, tmp_path):
    gate = tmp_path / "gate"
    upload = cluster.store.hold("*/error.pb")
    job = cluster.job(JOBS, "last_rank_fails_after", {"gate": str(gate)}).start()
    for rank in range(3):
        job.pods[rank // 2].wait_for(f"rank {rank} is done")
    assert_goes_on(job, 2)
    gate.touch()
    upload.wait()
    assert_goes_on(job, 2)
    for pod in job.pods.values():
        pod.signal(signal.SIGTERM)
    upload.lift()

    verdict = job.wait()
    assert verdict.phase == "retryable"
    assert verdict.message.startswith(f"rank 3 on {job.pod_names[1]} raised NotYet: ")
    assert "too late" in verdict.message
    assert job.exit_codes() == {0: 0, 1: 0}
    assert (job.writes("error.pb"), job.writes("outputs.pb")) == (1, 0)
    assert all(verdict.message in pod.output for pod in job.pods.values())
    assert set(verdict.files) - {"record.json"} == {"error.pb"} and job.survivors() == []


def test_an_error_that_cannot_be_stored_is_not_a_success(cluster, tmp_path, time_limits):
    time_limits(turn=0.5)
    cluster.store.fail("*/error.pb")
    job = cluster.job(JOBS, "last_rank_fails_after", {"gate": str(tmp_path)}).start()
    # With no outputs and no error file, any pod that exits with 0 would be the task's success.
    assert 0 not in [job.containers[index][0].wait() for index in range(2)]
    assert (job.wait().phase, job.wait().message) == ("retryable", "The job has reached the specified backoff limit.")


def test_one_host_runs_with_the_config_that_was_registered(cluster):
    # In the container the variable is unset, so the decorator there asks for one rank.
    verdict = cluster.run(JOBS, "places_on_one_host", registration_env={"RANKS_AT_REGISTRATION": "3"})
    assert [place.split()[0] for place in verdict.outputs["o0"]] == ["0/3", "1/3", "2/3"]


def test_a_dynamic_workflow_submits_a_job(cluster):
    verdict = cluster.job(JOBS, "chosen", {"number": 1}).start().wait()
    [template] = DynamicJobSpec.FromString(verdict.files["futures.pb"]).tasks
    assert (template.type, pytorch_job(template).worker_replicas.replicas) == ("pytorch", 2)


def test_a_directory_gets_the_shards_on_all_hosts_disks_also_if_they_are_at_rank_0s_path(cluster, tmp_path):
    for folder in cluster.run(JOBS, "writes_shards", {"note": str(tmp_path / "note")}).outputs.values():
        assert cluster.store.list(folder) == [".metadata", "__0_0.distcp", "__1_0.distcp"]
        assert [cluster.store.read(f"{folder}/__{rank}_0.distcp") for rank in range(2)] == [b"shard 0", b"shard 1"]


@pytest.mark.soak
def test_a_workflow_hands_a_model_that_is_sharded_over_the_hosts_disks_to_a_plain_task(cluster):
    file = JOBS.with_name("handing_over.py")
    model = cluster.run(file, "train", {"seed": 3}).literals["o0"]
    assert cluster.store.list(model.scalar.blob.uri) == [".metadata", "__0_0.distcp", "__1_0.distcp"]
    assert cluster.run(file, "is_whole", {"model": model, "seed": 3}).outputs == {"o0": True}
