"""Checkpoints of a registered task on two rig hosts, through outages of the store and across Flyte's attempts."""

import os
import random
import time
from pathlib import Path

import pytest

from tests.checkpoints.jobs import Job

SAVING = Path(__file__).with_name("tasks") / "saving.py"
#: `make soak` sets more.
HOST_KILLS = int(os.environ.get("SOAK_HOST_KILLS", 1))


@pytest.fixture(params=["default storage", "checkpoint_dir"])
def register(request, cluster):
    where = {"CHECKPOINT_DIR": f"{cluster.store.prefix}/run"} if request.param == "checkpoint_dir" else {}
    return lambda name, inputs: cluster.job(SAVING, name, inputs, registration_env=where)


def at_the_gate(job, name):
    for rank in range(4):
        job.pods[rank // 2].wait_for(rf"\[rank {rank}\] at the gate {name}")


def test_a_job_goes_on_through_an_outage_of_a_minute_in_a_save_and_in_a_load(cluster, tmp_path):
    job = cluster.job(SAVING, "saves_then_loads", {"folder": str(tmp_path)})
    as_the_pod_starts = cluster.store.outage(f"{job.output_prefix}/*")
    job.start()
    as_the_pod_starts.lift_after(15)
    for gate in ("save", "load"):
        at_the_gate(job, gate)
        # In the save it begins with the uploads. In the load it takes the whole store.
        outage = cluster.store.outage("*/files/*" if gate == "save" else "*")
        (tmp_path / gate).touch()
        outage.wait()
        everything = cluster.store.outage()
        outage.lift_after(60)
        everything.lift()

    assert job.wait().outputs == {"o0": 1}
    assert all("Trying again for up to 300 s" in pod.output for pod in job.pods.values())


@pytest.mark.parametrize("gate", ["start", "save", "load"])
def test_an_outage_that_outlasts_the_limit_is_a_retryable_failure(gate, cluster, tmp_path):
    job = cluster.job(SAVING, "saves_then_loads", {"folder": str(tmp_path)}, env={"PATIENCE": 3})
    if gate == "start":
        outage = cluster.store.outage(f"{job.output_prefix}/*")
    job.start()
    if gate == "start":
        job.pods[0].wait_for("Could not look for a result")
        outage.lift()  # The store has to be back for the error to be stored.
    if gate == "load":
        (tmp_path / "save").touch()
    if gate != "start":
        at_the_gate(job, gate)
        cluster.store.outage("*/_flytecheckpoints/*")
        (tmp_path / gate).touch()

    verdict = job.wait()
    assert verdict.phase == "retryable"
    assert "Could not " in verdict.message and "Another attempt may succeed" in verdict.message


def test_an_output_that_cannot_be_uploaded_is_retryable(cluster):
    cluster.store.outage("*/model")
    verdict = cluster.run(SAVING, "returns_a_file")
    assert verdict.phase == "retryable" and "could not be transferred" in verdict.message


def stop(job):
    for rank in range(4):
        job.pods[rank // 2].wait_for(rf"\[rank {rank}\] training")
    job.drain(1)


def test_a_retry_that_starts_two_seconds_into_a_save_of_thirty_resumes_from_it(register, cluster, tmp_path):
    slow = cluster.store.hold("*/files/3")
    old = register("is_preempted", {"folder": str(tmp_path)}).start()
    stop(old)
    slow.wait()
    began = time.monotonic()
    time.sleep(2)
    (tmp_path / "load").touch()
    retry = old.retry().start()
    retry.pods[0].wait_for("An earlier attempt is still saving")
    slow.lift_after(max(0, began + 30 - time.monotonic()))

    assert retry.wait().outputs == {"o0": 23}
    assert old.wait().phase == "retryable"


@pytest.mark.parametrize("ending", ["stopped", "killed"])
def test_a_retry_after_an_attempt_that_has_ended_waits_for_nothing(ending, register, tmp_path):
    old = register("is_preempted", {"folder": str(tmp_path)}).start()
    retry = old.retry().start()
    if ending == "stopped":
        stop(old)
    else:
        old.pods[0].wait_for(r"\[rank 0\] training")
        old.unschedulable = {0, 1}
        old.delete(0)
        old.delete(1)
    for pod in old.pods.values():
        pod.wait()
    (tmp_path / "load").touch()

    assert retry.wait().outputs == {"o0": 23 if ending == "stopped" else 0}
    assert "still saving" not in retry.pods[0].output


@pytest.mark.timeout(200 * (HOST_KILLS + 1))
def test_a_host_that_is_killed_during_an_upload_costs_only_the_saves_in_flight(cluster):
    generator, stored = random.Random(int(os.environ.get("SOAK_SEED", 0))), 0
    job = cluster.job(SAVING, "saves_in_the_background", {"steps": 4 * HOST_KILLS + 3})
    for _ in range(HOST_KILLS):
        step, host = stored + generator.randint(2, 4), generator.randrange(2)
        upload = cluster.store.hold(f"*-step-{step}-*/files/{generator.randrange(4)}")
        job.start().pods[0].wait_for(rf"resumed at step {stored}\b")
        upload.wait()
        job.pods[0].wait_for(rf"saved step {step + 1}\b")
        job.delete(host)
        upload.lift()
        verdict = job.wait()
        assert verdict.phase == "retryable" and f"on {job.pod_names[host]} was lost" in verdict.message
        job, stored = job.retry(), step - 1

    job.start().pods[0].wait_for(rf"resumed at step {stored}\b")
    assert job.wait().outputs == {"o0": 4 * HOST_KILLS + 3}


def drain_host_1_of_an_elastic_job(cluster, **variables):
    job = cluster.job(SAVING, "fails_after_its_last_saves", registration_env=variables).start()
    for pod in job.pods.values():
        pod.wait_for("training on 2")
    job.unschedulable.add(1)
    job.drain(1)
    job.pods[0].wait_for("Restart 1 of 1")
    return job


def test_a_host_that_leaves_an_elastic_job_first_uploads_what_its_failed_ranks_have_written(cluster):
    uploads = cluster.store.hold("*-step-*/files/*")
    job = drain_host_1_of_an_elastic_job(cluster)
    time.sleep(2)  # A host that did not wait would have left by now.
    uploads.lift()
    assert job.wait().outputs == {"o0": 2}
    assert "was not stored" not in job.pods[0].output
    assert job.exit_codes() == {0: 0, 1: 143}


def test_a_host_that_leaves_an_elastic_job_waits_for_its_uploads_only_during_the_grace_period(cluster):
    uploads = cluster.store.hold("*-step-*/files/*")
    job = drain_host_1_of_an_elastic_job(cluster, GRACE="10")
    assert job.pods[1].wait() == 143  # The kubelet's SIGKILL would give 137.
    uploads.lift()
    job.pods[0].wait_for(r"(?s)The checkpoint of step 2 was not stored.*training on 1")


def run(job, orders):
    job.start(env={"ORDERS": orders}).exit_codes()
    return job.wait()


def test_a_recovery_resumes_although_the_last_attempt_saved_nothing_and_leaves_the_first_execution_alone(cluster):
    first = cluster.job(SAVING, "follows_orders")
    last = first.retry()
    assert run(first, "6 7 fail").phase == run(last, "fail").phase == "permanent"
    before = cluster.store.list(first.checkpoint_prefix)

    recovery = last.recover()
    assert run(recovery, "load 8 9 10").outputs == {"o0": 7}
    assert cluster.store.list(first.checkpoint_prefix) == before


@pytest.mark.parametrize("orders", ["1", "load"])
def test_hosts_with_no_common_store_are_told_so_even_if_only_rank_0_writes(orders, cluster, tmp_path):
    job = cluster.job(SAVING, "follows_orders", registration_env={"CHECKPOINT_DIR": "/run/tmp/ckpt"})
    job.start(0, env={"ORDERS": orders})
    Job(job.hosts[0].tmp / "ckpt", tmp_path).save(5)
    verdict = run(job, orders)
    assert verdict.phase == "permanent"
    assert "no common store" in verdict.message and "Set checkpoint_dir" in verdict.message
