"""Orders of events that only the rig can stage: pods that come back into a job, and templates of the first release."""

import signal
from pathlib import Path

import pytest
from flyteidl.core.errors_pb2 import ErrorDocument
from flyteidl.core.tasks_pb2 import TaskTemplate
from google.protobuf.json_format import Parse

from tests.flyte1.backend.conftest import ENDINGS

#: `trains` as the first release registered it: with no restart policy and no backoff limit.
RELEASED = Path(__file__).with_name("released-template.json")


def error_in(job):
    return ErrorDocument.FromString(job.files()["error.pb"]).error.message


def test_host_0_that_starts_after_another_pods_import_error_leaves_it_alone(cluster):
    job = cluster.job(ENDINGS, "has_no_outputs", env={"BROKEN_POD": 1}).start(1)
    job.wait()
    job.start(0).pods[0].wait_for("Waiting for")
    job.pods[0].signal(signal.SIGTERM)
    job.exit_codes()
    assert "this pod lacks a package" in error_in(job) and job.writes("error.pb") == 1


def test_with_error_aggregation_a_job_does_not_start_beside_the_file_that_flytekit_names(cluster):
    job = cluster.job(ENDINGS, "has_no_outputs", env={"_F_DES": "Earliest", "BROKEN_POD": 1}).start(1)
    assert "this pod lacks a package" in job.wait().message
    [stored] = job.files()
    assert stored.startswith("error-")

    job.start(0).pods[0].wait_for("Waiting for")
    job.pods[0].signal(signal.SIGTERM)
    job.exit_codes()
    assert [name for name in job.files() if name.startswith("error")] == [stored]


def test_with_error_aggregation_the_verdict_is_the_only_error(cluster):
    verdict = cluster.run(ENDINGS, "fails", env={"_F_DES": "Earliest"})
    assert verdict.message.startswith("rank 1 on") and "the loss is not a number" in verdict.message
    assert [name for name in verdict.files if name.startswith("error")] == ["error.pb"]


def test_an_elastic_job_does_not_start_beside_an_error_although_it_has_enough_hosts(cluster):
    job = cluster.job(ENDINGS, "is_elastic", {"save_first": False}, env={"BROKEN_POD": 2}).start(2)
    job.wait()
    job.start(0, 1).pods[1].wait_for(rf"Waiting for {job.pod_names[2]} to join \(2 of 3")
    assert "this pod lacks a package" in error_in(job)
    assert "training" not in job.pods[0].output


@pytest.mark.parametrize("pod", [0, 1])
def test_a_container_that_is_started_again_while_the_verdict_is_being_stored_changes_nothing(pod, cluster):
    upload = cluster.store.hold("*/error.pb")
    job = cluster.job(ENDINGS, "loses_a_host", {"host": pod, "signal_name": "SIGKILL"}).start()
    upload.wait()
    job.containers[pod][0].wait()
    # It is refused, or it is told the verdict if it has joined just before that was decided.
    job.await_container(pod, 2).wait_for("Waiting for|was lost with its host")
    upload.lift()

    assert job.wait().message.startswith(f"rank {pod} on {job.pod_names[pod]} was lost with its host")
    job.exit_codes()
    assert job.writes("error.pb") == 1 and "[rank" not in job.pods[pod].output


def test_a_pod_that_is_drained_before_it_has_joined_is_replaced_at_no_cost(cluster):
    job = cluster.job(ENDINGS, "places").start(1, pid1=True)
    job.pods[1].wait_for("Waiting for")
    job.drain(1)
    job.await_container(1, 2)
    assert len(job.start(0).wait().outputs["o0"]) == 4
    assert job.writes("error.pb") == 0


def test_an_elastic_job_goes_on_when_a_host_that_it_has_dropped_wakes_up(cluster):
    job = cluster.job(ENDINGS, "is_elastic", {"save_first": True}).start()
    job.pods[2].wait_for("training on 3")
    job.hosts[2].signal_all(signal.SIGSTOP)
    job.pods[0].wait_for("was lost with its host")
    job.hosts[2].signal_all(signal.SIGCONT)

    assert job.wait().outputs == {"o0": [3]}
    assert (job.containers[2][0].wait(), job.writes("error.pb")) == (1, 0)


def test_every_host_of_a_retry_ends_with_the_earlier_result_without_waiting_for_the_others(cluster):
    first = cluster.job(ENDINGS, "has_a_short_ttl").start()
    assert first.wait().outputs == {"o0": 0}
    retry = first.retry().retry().start(1)
    assert retry.wait().outputs == {"o0": 0}
    assert retry.start(0).exit_codes() == {0: 0, 1: 0}
    assert retry.writes() == 1


def test_a_template_of_the_first_release_still_runs_and_its_retry_resumes(cluster):
    job = cluster.job(ENDINGS, "trains", {"save_seconds": 0}, template=Parse(RELEASED.read_text(), TaskTemplate()))
    job.start().pods[1].wait_for("training")
    job.drain(1)
    assert job.wait().message == "1 Worker replica(s) failed."
    assert job.retry().start().wait().outputs["o0"] > 0
