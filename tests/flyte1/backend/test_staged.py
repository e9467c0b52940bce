"""Orders of events that only the rig can stage: pods that come back, runs of mishaps, and the first release's jobs."""

import re
import signal
from pathlib import Path

from flyteidl.core.errors_pb2 import ErrorDocument
from flyteidl.core.literals_pb2 import LiteralMap
from flyteidl.core.tasks_pb2 import TaskTemplate
from google.protobuf.json_format import Parse

from tests.flyte1.backend.conftest import ENDINGS

#: `trains` as the first release registered it: with no restart policy and no backoff limit.
RELEASED = Path(__file__).with_name("released-template.json")


def error_in(job):
    return ErrorDocument.FromString(job.files()["error.pb"]).error.message


def store_result(job, number):
    outputs = LiteralMap(literals={"o0": {"scalar": {"primitive": {"integer": number}}}})
    job.store.write(f"{job.output_prefix}/outputs.pb", outputs.SerializeToString())


def training(job, step):
    for pod in job.start(pid1=True).pods.values():
        assert int(pod.wait_for(r"\] training from step (\d+)")[1]) == step
    return job


def assert_blames(job, pod, what):
    verdict = job.wait()
    assert verdict.phase == "retryable"
    assert verdict.message.startswith(f"rank {pod} on {job.pod_names[pod]} {what}")
    assert "Another attempt would resume from the checkpoint of step 2." in verdict.message


def a_pod_that_is_drained_before_it_has_joined_is_replaced_at_no_cost(job):
    job.start(1, pid1=True).pods[1].wait_for("Waiting for")
    job.drain(1)
    job.await_container(1, 2)
    training(job, step=0)
    assert job.writes("error.pb") == 0


def a_suspended_job_saves_and_resumes_in_the_same_attempt(job):
    job.suspend()
    job.resume()
    training(job, step=1)
    assert not job.ended and "error.pb" not in job.files()


def a_drained_host_0_is_named_after_a_save(job):
    job.drain(0)
    assert_blames(job, 0, "was stopped by SIGTERM")


def a_frozen_host_0_is_named(job):
    job.pods[0].signal(signal.SIGSTOP)
    assert_blames(job, 0, "was lost with its host")


def a_lost_pod_is_named_although_it_comes_back_while_the_verdict_is_being_stored(job, pod, lose):
    upload = job.store.hold(f"{job.output_prefix}/error.pb")
    lose()
    upload.wait()
    # It is refused, or it is told the verdict if it has joined just before that was decided.
    job.await_container(pod, 2).wait_for("Waiting for|was lost with its host")
    upload.lift()

    assert_blames(job, pod, "was lost with its host")
    job.exit_codes()
    assert job.writes("error.pb") == 1 and "[rank" not in job.pods[pod].output


def test_each_mishap_is_named_and_the_next_run_resumes_from_the_last_save(cluster, time_limits):
    time_limits(lease_expiry=1)
    first = cluster.job(ENDINGS, "never_ends")
    a_pod_that_is_drained_before_it_has_joined_is_replaced_at_no_cost(first)
    a_suspended_job_saves_and_resumes_in_the_same_attempt(first)
    a_drained_host_0_is_named_after_a_save(first)

    a_frozen_host_0_is_named(second := training(first.retry(), step=2))

    third = training(second.retry(), step=2)
    a_lost_pod_is_named_although_it_comes_back_while_the_verdict_is_being_stored(third, 1, lambda: third.delete(1))

    last = training(third.retry(), step=2)
    kill = last.hosts[0].signal_all
    a_lost_pod_is_named_although_it_comes_back_while_the_verdict_is_being_stored(last, 0, kill)

    # Flyte's Recover names only the last attempt, which has saved nothing.
    recovered = training(last.recover(), step=2)
    recovered.abort()
    assert [job.survivors() for job in (first, second, third, last, recovered)] == [[]] * 5


def test_an_elastic_job_outlasts_a_drained_and_a_frozen_host_but_not_the_loss_of_host_0(cluster, time_limits):
    time_limits(last_call=3)
    job = cluster.job(ENDINGS, "is_elastic_for_ever").start(pid1=True)
    for pod in job.pods.values():
        pod.wait_for("has trained on .*2$")

    job.drain(1)
    job.await_container(1, 2).wait_for("has trained on .*2 0.* 2$")

    job.hosts[1].signal_all(signal.SIGSTOP)
    job.pods[0].wait_for("was lost with its host")
    job.pods[0].wait_for("has trained on .*2 1$")
    job.hosts[1].signal_all(signal.SIGCONT)
    job.await_container(1, 3).wait_for("has trained on .*2 1.* 2$")
    assert (job.containers[1][1].wait(), job.writes("error.pb")) == (1, 0)

    job.delete(0)
    assert re.match(f"(rank 0 on )?{job.pod_names[0]} was lost", job.wait().message)


def test_an_elastic_job_does_not_start_beside_an_error_although_it_has_enough_hosts(cluster):
    job = cluster.job(ENDINGS, "is_elastic", {"save_first": False}, env={"BROKEN_POD": 2}).start(2)
    assert "ImportError: this pod lacks a package" in job.wait().message
    job.start(0, 1).pods[1].wait_for(rf"Waiting for {job.pod_names[2]} to join \(2 of 3")
    assert "training" not in job.pods[0].output

    for index in (0, 1):
        job.pods[index].signal(signal.SIGTERM)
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


def test_with_error_aggregation_a_ranks_error_is_the_only_one_and_its_log_is_stored(cluster):
    job = cluster.job(ENDINGS, "fails_with_a_deck", env={"_F_DES": "Earliest"}).start()
    job.exit_codes()
    error = job.wait().message
    assert job.wait().phase == "permanent"
    assert error.startswith(f"rank 1 on {job.pod_names[1]} raised ValueError: the loss is not a number")
    assert "batch 41" in error.partition("The last lines of rank 1:")[2]
    assert [name for name in job.files() if name.startswith("error")] == ["error.pb"]
    # Host 0 has exited first, so the operator has kept its pod.
    assert error in job.pods[0].output and job.pods[0] not in job.deleted
    assert job.survivors() == []

    folder = job.pods[0].wait_for(r"logs are stored in (\S+)")[1] + f"/{job.pod_names[1]}"
    assert job.store.read(f"{folder}/rank-1.log").decode().endswith("".join(f"batch {n}\n" for n in range(42)))
    assert job.store.read(f"{folder}/traces/step-41.json") == b"a trace"
    assert "batch 0" not in job.pods[1].output


def test_every_host_of_a_retry_ends_with_the_earlier_result_without_waiting_for_the_others(cluster):
    store_result(first := cluster.job(ENDINGS, "has_a_short_ttl"), 0)
    retry = first.retry().retry().start(1)
    assert retry.wait().outputs == {"o0": 0}
    assert retry.start(0).exit_codes() == {0: 0, 1: 0}
    assert retry.writes() == 1


def test_the_retry_of_an_element_of_a_map_task_does_not_take_its_neighbours_result(cluster):
    mapped = cluster.job(ENDINGS, "map_times_hosts", {"number": [10, 20]})
    store_result(mapped.element(0), 20)
    retry = mapped.element(1).retry().start()
    assert retry.wait().outputs == {"o0": 40}
    assert (retry.exit_codes(), retry.writes()) == ({0: 0, 1: 0}, 1)


def test_the_plugin_enforces_the_deadline(cluster):
    verdict = cluster.run(ENDINGS, "is_overdue")
    assert verdict.phase == "retryable"
    assert verdict.message.splitlines()[0] == "The job reached its active_deadline of 0.1 s, and was stopped."


def test_a_template_of_the_first_release_still_runs_and_its_retry_resumes(cluster):
    job = cluster.job(ENDINGS, "trains", {"save_seconds": 0}, template=Parse(RELEASED.read_text(), TaskTemplate()))
    job.start().pods[1].wait_for("training")
    job.drain(1)
    assert job.wait().message == "1 Worker replica(s) failed."
    assert job.retry().start().wait().outputs["o0"] > 0
    job.exit_codes()
    assert error_in(job).startswith(f"rank 1 on {job.pod_names[1]} was stopped by SIGTERM")
