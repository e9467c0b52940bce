"""Checkpoints of a registered task on the rig's hosts, through outages of the store and across Flyte's attempts.

Each host takes seconds to start, so the orders of events between attempts are varied in test_overlap.py instead.
"""

import os
import random
import re
from pathlib import Path

import pytest

from tests.checkpoints.jobs import Job
from tests.rigs.processes import wait_until

SAVING = Path(__file__).with_name("tasks") / "saving.py"
#: `make soak` sets more.
HOST_KILLS = int(os.environ.get("SOAK_HOST_KILLS", 1))
SOAK = pytest.mark.soak
#: botocore would try a refused request for ten seconds or so before the plugin heard of it.
ONE_TRY = {"AWS_MAX_ATTEMPTS": 1}


def register(cluster, task, storage="default storage", **env):
    where = {"CHECKPOINT_DIR": f"{cluster.store.prefix}/run"} if storage == "checkpoint_dir" else {}
    return cluster.job(SAVING, task, registration_env=where, env=env)


def start(job, orders):
    return job.start(env={"ORDERS": orders})


def run(job, orders):
    start(job, orders).exit_codes()
    return job.wait()


def await_all(job, pattern):
    for pod in job.pods.values():
        pod.wait_for(pattern)


@pytest.mark.parametrize(
    ("seconds", "client"), [pytest.param(1, ONE_TRY, id="short"), pytest.param(60, {}, id="a minute", marks=SOAK)]
)
@pytest.mark.timeout(600)
def test_a_job_goes_on_through_outages_as_it_starts_in_a_save_and_in_a_load(seconds, client, cluster, tmp_path):
    job = register(cluster, "two_hosts", GATES=tmp_path, **client)
    outage = cluster.store.outage(f"{job.output_prefix}/*")
    start(job, "await save; save 1; await load; load")
    await_all(job, "Trying again for up to 300 s")
    outage.lift()

    await_all(job, "at the gate save")
    outage = cluster.store.outage("*/files/*")
    (tmp_path / "save").touch()
    await_all(job, r"The store failed at \S*/files/.*Trying again for up to 300 s")
    everything = cluster.store.outage()
    outage.lift_after(seconds)
    everything.lift()

    await_all(job, "at the gate load")
    outage = cluster.store.outage()
    (tmp_path / "load").touch()
    job.pods[0].wait_for(r"at the gate load(?s:.*)The store failed at \S*/_flytecheckpoints/.*up to 300 s")
    outage.lift_after(seconds)

    assert job.wait().outputs == {"o0": 1}


def assert_is_a_retryable_outage(verdict):
    assert verdict.phase == "retryable"
    assert "Could not " in verdict.message and "Another attempt may succeed" in verdict.message


def test_an_outage_that_outlasts_the_limit_as_a_pod_starts_is_a_retryable_failure(cluster, time_limits):
    time_limits(store_timeout=0.5)
    job = register(cluster, "one_host", **ONE_TRY)
    outage = cluster.store.outage(f"{job.output_prefix}/*")
    start(job, "load").pods[0].wait_for("Could not look for a result")
    outage.lift()  # The store has to be back for the error to be stored.
    assert_is_a_retryable_outage(job.wait())


def test_so_is_one_in_a_save_or_in_a_load(cluster, time_limits, tmp_path):
    time_limits(store_timeout=0.5, removal_timeout=0.1)
    job = start(register(cluster, "one_host", GATES=tmp_path, **ONE_TRY), "save 1; await outage; try save 2; load")
    await_all(job, "at the gate")
    cluster.store.outage("*/_flytecheckpoints/*")
    (tmp_path / "outage").touch()
    assert_is_a_retryable_outage(job.wait())
    assert re.search("caught, retryable: .*Could not .*Another attempt may succeed", job.pods[0].output)


def test_an_output_that_cannot_be_uploaded_is_retryable(cluster):
    cluster.store.outage("*/model")
    verdict = cluster.run(SAVING, "returns_a_file", env=ONE_TRY)
    assert verdict.phase == "retryable" and "could not be transferred" in verdict.message


@pytest.mark.parametrize(
    ("storage", "seconds"),
    [
        ("default storage", 0),
        pytest.param("default storage", 30, marks=SOAK),
        pytest.param("checkpoint_dir", 30, marks=SOAK),
    ],
)
def test_a_retry_that_starts_during_a_slow_save_resumes_from_it(storage, seconds, cluster):
    slow = cluster.store.hold("*/files/1")
    old = start(register(cluster, "two_hosts", storage), "load; train; save 23")
    await_all(old, r"\] training")
    old.drain(1)
    slow.wait()
    retry = start(old.retry(), "load")
    retry.pods[0].wait_for("An earlier attempt is still saving")

    uploads = cluster.store.uploads
    notice = next(uri for uri in uploads if "-writer-" in uri)
    written = uploads.count(notice)
    wait_until(lambda: uploads.count(notice) > written, "the old attempt to show that it is alive")
    slow.lift_after(seconds)

    assert retry.wait().outputs == {"o0": 23}
    assert old.wait().phase == "retryable"


@pytest.mark.parametrize(
    ("task", "storage"),
    [
        ("one_host", "checkpoint_dir"),
        pytest.param("two_hosts", "checkpoint_dir", marks=SOAK),
        pytest.param("two_hosts", "default storage", marks=SOAK),
    ],
)
def test_a_retry_waits_neither_for_an_attempt_that_was_killed_nor_for_one_that_has_stopped(task, storage, cluster):
    killed = start(register(cluster, task, storage), "load; train")
    await_all(killed, r"\] training")
    killed.unschedulable = set(killed.pods)
    for index in killed.pods:
        killed.delete(index)

    stopped = start(killed.retry(), "load; train; save 23")
    await_all(stopped, r"(?s)resumed at step 0.*\] training")
    stopped.drain(max(stopped.pods))
    stopped.exit_codes()

    assert run(last := stopped.retry(), "load").outputs == {"o0": 23}
    assert "still saving" not in stopped.pods[0].output + last.pods[0].output


@pytest.mark.timeout(200 * (HOST_KILLS + 1))
def test_a_host_that_is_killed_during_an_upload_costs_only_the_saves_in_flight(cluster, time_limits):
    def resume():
        saves = (f"save {step} background" for step in range(stored + 1, last + 1))
        start(job, ";".join(["load", *saves, "load"])).pods[0].wait_for(rf"resumed at step {stored}\b")

    time_limits(lease_expiry=1)
    generator, stored, last = random.Random(int(os.environ.get("SOAK_SEED", 0))), 0, 4 * HOST_KILLS + 1
    job = register(cluster, "two_hosts")
    for _ in range(HOST_KILLS):
        step, host = stored + generator.randint(2, 4), generator.randrange(2)
        upload = cluster.store.hold(f"*-step-{step}-*/files/{generator.randrange(2)}")
        resume()
        upload.wait()
        job.pods[0].wait_for(rf"saved step {step + 1}\b")
        job.delete(host)
        upload.lift()
        verdict = job.wait()
        assert verdict.phase == "retryable" and f"on {job.pod_names[host]} was lost" in verdict.message
        job, stored = job.retry(), step - 1

    resume()
    assert job.wait().outputs == {"o0": last}


def test_a_host_that_leaves_an_elastic_job_uploads_what_its_failed_ranks_wrote_until_the_grace_period_ends(cluster):
    first, second = (cluster.store.hold(f"*-step-{step}-*/files/1") for step in (1, 2))
    job = start(register(cluster, "elastic"), "load; save 1 background; train; save 2 background; fail")
    await_all(job, r"(?s)resumed at step 0 on 2.*\] training")
    first.wait()
    job.unschedulable.add(1)
    job.drain(1)
    job.pods[0].wait_for("Restart 1 of 1")
    first.lift_after(1)  # A host that did not wait would have left by then.
    second.wait()
    assert job.pods[1].wait() == 143  # The kubelet's SIGKILL would give 137.
    second.lift()

    assert job.wait().outputs == {"o0": 1}
    assert job.exit_codes() == {0: 0, 1: 143}
    assert re.search(r"(?s)The checkpoint of step 2 was not stored.*resumed at step 1 on 1", job.pods[0].output)
    assert "step 1 was not stored" not in job.pods[0].output


def test_a_recovery_resumes_although_the_last_attempt_saved_nothing_and_leaves_the_first_execution_alone(cluster):
    first = register(cluster, "one_host")
    last = first.retry()
    assert run(first, "save 6; save 7; fail").phase == run(last, "fail").phase == "permanent"
    before = cluster.store.list(first.checkpoint_prefix)

    assert run(last.recover(), "load; save 8; save 9; save 10").outputs == {"o0": 7}
    assert cluster.store.list(first.checkpoint_prefix) == before


def test_hosts_with_no_common_store_are_told_so_even_if_only_rank_0_writes(cluster, time_limits, tmp_path):
    time_limits(visibility=0.5)
    job = register(cluster, "two_hosts_with_a_disk_each", ORDERS="try load; save 6 alone").start(0)
    Job(job.hosts[0].tmp / "ckpt", tmp_path).save(5)
    job.start().exit_codes()
    assert re.search("caught, permanent: .*no common store.*Set checkpoint_dir", job.pods[1].output)
    verdict = job.wait()
    assert verdict.phase == "permanent"
    assert "no common store" in verdict.message and "Set checkpoint_dir" in verdict.message
