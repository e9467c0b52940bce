"""Failures of a registered task on two rig hosts, judged as Flyte would judge them."""

import signal

import pytest

from tests.rigs.pods import PORT
from tests.runtime.failures.cases import FAULTY, RANK_FAILURES, WITHOUT_TORCH


def job_of(cluster, name, inputs, *, with_torch=False):
    return cluster.job(FAULTY, name, inputs, env={} if with_torch else WITHOUT_TORCH, registration_env=WITHOUT_TORCH)


def start(cluster, name, folder, *, with_torch=False, **inputs):
    job = job_of(cluster, name, {"folder": str(folder), **inputs}, with_torch=with_torch).start()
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


# test_local.py has each of these, and tests/runtime/on_hosts/test_results.py takes an exception to the error document.
@pytest.mark.soak
@pytest.mark.parametrize("how", ["recoverable subclass", "late", "sigkill", "early return", "hang"])
def test_a_rank_failure_is_the_error_document_and_in_every_log(how, cluster, tmp_path):
    name, headline, more, retryable = RANK_FAILURES[how]
    job = job_of(cluster, name, {"how": how, "rank": 1, "folder": str(tmp_path)}, with_torch=True).start()

    assert job.exit_codes() == {0: 0, 1: 0}
    message = assert_failed(job, retryable=retryable)
    assert message.startswith(f"rank 1 on {job.pod_names[1]} {headline}")
    assert more in message
    assert all(message in pod.output for pod in job.pods.values())


# tests/flyte1/backend/test_staged.py drains either host, and resumes in the very next attempt.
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


# tests/flyte1/backend/test_staged.py loses hosts in these ways too. Here the other host's ranks are in a collective.
@pytest.mark.soak
@pytest.mark.parametrize(("host", "number"), [(0, signal.SIGKILL), (1, signal.SIGSTOP)], ids=["0 killed", "1 frozen"])
def test_the_other_host_tells_of_a_lost_one(host, number, cluster, tmp_path):
    job, other = start(cluster, "trains_for_ever", tmp_path, with_torch=True), 1 - host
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


def test_a_cut_link_ends_both_sides_and_each_logs_its_view(cluster, tmp_path, time_limits):
    time_limits(turn=1, store_error=2)
    job = start(cluster, "trains_for_ever", tmp_path)
    job.hosts[1].cut()

    # Host 1 cannot reach the store either. It gives up, or the operator's clean-up kills it first.
    assert job.exit_codes() in ({0: 0, 1: 1}, {0: 0, 1: 137})
    assert assert_failed(job, retryable=True).startswith(f"rank 2 on {job.pod_names[1]} was lost with its host")
    assert f"rank 0 on {job.pod_names[0]} was lost" in job.containers[1][0].output


def test_a_held_port_is_named(cluster):
    job = job_of(cluster, "succeeds", {}).start(0)
    with job.hosts[0].listen(PORT):
        assert job.exit_codes() == {0: 0}
    assert f"Cannot listen on port {PORT}" in assert_failed(job, retryable=False)


def test_no_host_reports_success_when_the_outputs_cannot_be_stored(cluster, blobstore, time_limits):
    time_limits(turn=1)
    blobstore.fail("*/outputs.pb")
    job = job_of(cluster, "succeeds", {}).start()
    assert job.exit_codes() == {0: 1, 1: 0}
    assert "ended before it had stored the result" in assert_failed(job, retryable=True)
