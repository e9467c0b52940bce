"""Failures of a registered task on two rig hosts with two ranks each, judged as Flyte would judge them."""

import signal

import pytest

from tests.rigs.pods import PORT
from tests.runtime.failures.cases import FAULTY, RANK_FAILURES


def start(cluster, name, folder, **inputs):
    job = cluster.job(FAULTY, name, {"folder": str(folder), **inputs}).start()
    for rank in range(4):
        job.pods[rank // 2].wait_for(rf"\[rank {rank}\] training")
    return job


def assert_failed(job, *, retryable):
    """One error document, no outputs and no process. Returns the message."""
    verdict = job.wait()
    assert verdict.phase == ("retryable" if retryable else "permanent")
    assert set(verdict.files) - {"checkpoints.json", "record.json"} == {"error.pb"}
    assert job.writes("error.pb") == 1
    assert job.survivors() == []
    return verdict.message


# test_local.py has every failure. These are the ways in which one reaches host 0 from another host.
@pytest.mark.parametrize("how", ["recoverable subclass", "late", "sigkill", "early return", "hang"])
def test_a_rank_failure_is_the_error_document_and_in_every_log(how, cluster, tmp_path):
    name, headline, more, retryable = RANK_FAILURES[how]
    job = cluster.job(FAULTY, name, {"how": how, "rank": 3, "folder": str(tmp_path)}).start()

    assert job.exit_codes() == {0: 0, 1: 0}
    message = assert_failed(job, retryable=retryable)
    assert message.startswith(f"rank 3 on {job.pod_names[1]} {headline}")
    assert more in message
    assert all(message in pod.output for pod in job.pods.values())


# tests/flyte1/backend/test_endings.py drains either host, and resumes in the very next attempt.
def test_sigterm_to_one_host_saves_on_all_and_a_later_attempt_resumes(cluster, tmp_path):
    job = start(cluster, "stops", tmp_path, finish_at=1000)
    job.pods[1].signal(signal.SIGTERM)

    assert job.exit_codes() == {0: 0, 1: 0}
    message = assert_failed(job, retryable=True)
    assert message.startswith(f"rank 2 on {job.pod_names[1]} was stopped by SIGTERM")
    (step,) = {int((tmp_path / f"stopped-{rank}").read_text()) for rank in range(4)}
    assert len(list(tmp_path.glob("handled-*"))) == 4
    assert message.endswith(f"Another attempt would resume from the checkpoint of step {step}.")

    later = job.retry().retry()  # The attempt between them never ran.
    assert later.start().wait().outputs == {"o0": step + 1000}


# tests/flyte1/backend/test_endings.py has the other two combinations.
@pytest.mark.parametrize(("host", "number"), [(0, signal.SIGKILL), (1, signal.SIGSTOP)], ids=["0 killed", "1 frozen"])
def test_the_other_host_tells_of_a_lost_one(host, number, cluster, tmp_path):
    job, other = start(cluster, "trains_for_ever", tmp_path), 1 - host
    job.hosts[host].signal_all(number)

    verdict = job.wait()
    assert verdict.phase == "retryable"
    assert verdict.message.startswith(f"rank {2 * host} on {job.pod_names[host]} was lost with its host")
    assert job.pods[other].wait() == 0
    # The operator deletes the frozen pod, or the container that was started again, which changes nothing.
    job.exit_codes()
    assert job.survivors() == []
    assert job.files().keys() - {"record.json"} == verdict.files.keys() - {"record.json"}
    assert job.writes("error.pb") == 1
    assert "training" not in job.pods[host].output or number == signal.SIGSTOP


def test_a_frozen_task_process_is_noticed_although_its_ranks_run_on(cluster, tmp_path):
    job = start(cluster, "trains_for_ever", tmp_path)
    job.pods[0].signal(signal.SIGSTOP)
    assert "no heartbeat" in job.wait().message
    assert job.hosts[1].survivors() == []
    job.pods[0].signal(signal.SIGKILL)
    assert job.survivors() == []


def test_a_cut_link_ends_both_sides_and_each_logs_its_view(cluster, tmp_path):
    job = start(cluster, "trains_for_ever", tmp_path)
    job.hosts[1].cut()

    # Host 1 cannot reach the store either. It gives up, or the operator's clean-up kills it first.
    assert job.exit_codes() in ({0: 0, 1: 1}, {0: 0, 1: 137})
    assert assert_failed(job, retryable=True).startswith(f"rank 2 on {job.pod_names[1]} was lost with its host")
    assert f"rank 0 on {job.pod_names[0]} was lost" in job.containers[1][0].output


def test_ranks_that_compute_for_longer_than_the_heartbeat_limit_are_left_alone(cluster, tmp_path):
    verdict = cluster.run(FAULTY, "computes_for_long", {"folder": str(tmp_path), "seconds": 16})
    assert verdict.outputs == {"o0": 16}


def test_a_held_port_is_named(cluster, tmp_path):
    job = cluster.job(FAULTY, "trains_for_ever", {"folder": str(tmp_path)}).start(0)
    with job.hosts[0].listen(PORT):
        assert job.exit_codes() == {0: 0}
    assert f"Cannot listen on port {PORT}" in assert_failed(job, retryable=False)


def test_a_host_that_is_torn_down_after_a_failure_does_not_hide_the_cause(cluster, blobstore, tmp_path):
    upload = blobstore.hold("*/error.pb")
    job = cluster.job(FAULTY, "fails", {"how": "exception", "rank": 3, "folder": str(tmp_path)}).start()
    upload.wait()
    for pod in job.pods.values():
        pod.signal(signal.SIGTERM)
    upload.lift()

    assert job.exit_codes() == {0: 0, 1: 0}
    assert "raised ValueError" in assert_failed(job, retryable=False)


def test_no_host_reports_success_when_the_outputs_cannot_be_stored(cluster, blobstore, tmp_path):
    blobstore.fail("*/outputs.pb")
    job = cluster.job(FAULTY, "computes_for_long", {"folder": str(tmp_path), "seconds": 0}).start()
    assert job.exit_codes() == {0: 1, 1: 0}
    assert "ended before it had stored the result" in assert_failed(job, retryable=True)
