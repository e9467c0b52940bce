"""How a registered job ends, as Flyte shows it. These run on the rig, and with `make test-cluster` on a cluster.

On the rig, a case marked ``soak`` is left to `make soak`. test_staged.py asserts the same in fewer jobs, and what the
operator alone does with a setting is asserted on the template, in tests/targets/test_kubernetes.py.
"""

import json
import re

import pytest

from flytekitplugins.distributed import DistributedTrainingContext
from tests.rigs.real_flyte import wait_until

soak = pytest.mark.soak


def training(execution, hosts=2):
    for index in range(hosts):
        execution.wait_for(index, r"\] training")
    return execution


@pytest.mark.smoke
def test_success(backend):
    execution = backend.start("places")
    result = execution.finish()
    assert result.outputs == {"o0": [f"{rank} on {execution.pod(rank // 2)}" for rank in range(4)]}
    assert result.errors == []
    execution.await_no_running_pod()


@soak
def test_a_ranks_error_has_its_last_lines_and_host_0s_log_is_kept(backend):
    execution = backend.start("fails")
    [error] = execution.finish().errors
    assert error.startswith(f"rank 1 on {execution.pod(1)} raised ValueError: the loss is not a number")
    assert "batch 41 looks odd" in error.partition("The last lines of rank 1:")[2]
    execution.await_no_running_pod()
    assert error in execution.log(0)
    assert execution.has_pod(0)


@soak
def test_clean_pod_policy_can_keep_every_pod(backend):
    execution = backend.start("fails_and_keeps_its_pods")
    assert "raised ValueError" in execution.finish().errors[0]
    execution.await_no_running_pod()
    assert execution.has_pod(0) and execution.has_pod(1)
    assert "[rank 1] batch 41 looks odd" in execution.log(1)


def test_an_error_on_one_host_names_the_pod(backend):
    execution = backend.start("fails_on_one_host")
    [error] = execution.finish().errors
    assert error.startswith(f"rank 0 on {execution.pod(0)} raised ValueError")


@pytest.mark.parametrize("pod", [0, pytest.param(1, marks=soak)])
def test_an_import_error_on_one_pod_is_the_error(pod, backend):
    result = backend.start("has_no_outputs", env={"BROKEN_POD": str(pod)}).finish()
    assert result.outputs is None
    assert "ImportError: this pod lacks a package" in result.errors[-1]


@soak
@pytest.mark.parametrize("pod", [0, 1])
def test_a_drained_pod_is_named_and_the_retry_resumes_from_the_last_save(pod, backend):
    execution = training(backend.start("trains", {"save_seconds": 5}))
    execution.drain(pod)
    result = execution.finish()
    [error] = result.errors
    assert error.startswith(f"rank {pod} on {execution.pod(pod, attempt=0)} was stopped by SIGTERM")
    assert result.outputs["o0"] > 0 and "have 110 s to save" in execution.log(0, attempt=0)


@soak
@pytest.mark.parametrize("pod", [0, 1])
def test_a_pod_that_is_deleted_by_force_is_named(pod, backend):
    execution = training(backend.start("trains_once"))
    execution.delete(pod)
    result = execution.finish()
    [error] = result.errors
    assert re.match(f"rank {pod} on {execution.pod(pod, attempt=0)} was (stopped|lost)", error)
    assert result.outputs == {"o0": 3}


@soak
@pytest.mark.parametrize(("pod", "signal"), [(0, "SIGKILL"), (1, "SIGKILL"), (0, "SIGSTOP")])
def test_a_killed_or_frozen_pod_is_named_and_removed(pod, signal, backend):
    execution = backend.start("loses_a_host", {"host": pod, "signal_name": signal})
    result = execution.finish()
    [error] = result.errors
    assert error.startswith(f"rank {pod} on {execution.pod(pod, attempt=0)} was lost with its host")
    assert "Another attempt would resume from the checkpoint of step 3." in error
    assert result.outputs == {"o0": 3}
    execution.await_no_running_pod()


@soak
def test_a_container_that_crashes_at_every_start_ends_the_job(backend):
    result = backend.start("has_no_outputs", env={"CRASHING_POD": "1"}).finish()
    assert result.outputs is None and "backoff limit" in result.errors[-1]


@soak
@pytest.mark.parametrize("how", ["drain", "delete"])
def test_an_elastic_job_goes_on_without_a_pod_and_grows_back(how, backend):
    execution = backend.start("is_elastic", {"save_first": how == "delete"})
    for index in range(3):
        execution.wait_for(index, "training on 3")
    getattr(execution, how)(2)
    result = execution.finish()
    assert result.errors == []
    assert result.outputs["o0"][0] == 3  # Three hosts saved, and three resumed from that.


@soak
@pytest.mark.parametrize("how", ["drain", "delete"])
def test_an_elastic_loop_loses_and_regains_a_host_and_repeats_and_skips_no_sample(how, backend):
    # The third pod and its replacement start late, so that the job trains on two in between.
    execution = backend.start("has_the_readmes_loop", {"steps": 600}, env={"LATE_POD": "2"})
    wait_until(lambda: len(re.findall(r"after sizes 2?3$", execution.log(0), re.MULTILINE)) > 20, "20 steps on three")
    getattr(execution, how)(2)
    result = execution.finish()
    sizes, samples, weight = json.loads(result.outputs["o0"])
    assert result.errors == [] and sizes.endswith("323")

    (undisturbed := DistributedTrainingContext.local_execute().batch_sampler(120, 12)).start_at(1, 600)
    assert samples == list(map(sorted, undisturbed))
    expected = 0
    for rows in samples:
        expected -= 0.001 * 2 * (expected - sum(rows) / 12)
    assert weight == pytest.approx(expected, abs=1e-3)


@soak
def test_an_elastic_job_that_loses_host_0_says_so(backend):
    execution = backend.start("is_elastic", {"save_first": True})
    for index in range(3):
        execution.wait_for(index, "training on 3")
    execution.delete(0)
    [error] = execution.finish().errors
    assert re.match(f"(rank [0-2] on )?{execution.pod(0)} was (stopped|lost)", error)


@soak
def test_the_deadline_stops_the_job_with_a_save(backend):
    result = backend.start("has_a_deadline").finish()
    [error] = result.errors
    assert error.splitlines() == [
        "The job reached its active_deadline of 45 s, and was stopped.",
        f"Another attempt would resume from the checkpoint of step {result.outputs['o0']}.",
    ]
    assert result.outputs["o0"] > 0


@soak
def test_a_suspended_job_resumes_in_the_same_attempt(backend):
    execution = training(backend.start("trains", {"save_seconds": 0}))
    execution.suspend()
    execution.resume()
    result = execution.finish()
    assert result.errors == [] and result.outputs["o0"] > 0


@soak
def test_an_abort_leaves_no_pod_running(backend):
    execution = training(backend.start("trains", {"save_seconds": 0}))
    execution.abort()
    assert execution.finish().outputs is None
    execution.await_no_running_pod()


@soak
def test_a_short_ttl_leaves_flyte_time_to_read_the_job(backend):
    result = backend.start("has_a_short_ttl").finish()
    assert (result.outputs, result.errors) == ({"o0": 0}, [])


def test_a_retry_adopts_the_result_of_a_pod_that_was_deleted_as_it_finished(backend):
    execution = backend.start("finishes_slowly")
    execution.wait_for(0, "storing the result")
    execution.drain(0)
    assert execution.finish().outputs["o0"] == 0  # The number of the attempt that computed it.


@soak
def test_recover_resumes_although_the_last_attempt_saved_nothing(backend):
    failed = backend.start("needs_recovery")
    assert len(failed.finish().errors) == 2
    assert failed.recover().finish().outputs == {"o0": 7}


@soak
def test_every_pod_gets_a_secret(backend):
    backend.add_secret("flytedistributedsuite", "token", "hush")
    assert backend.start("reads_a_secret").finish().outputs == {"o0": ["hush", "hush"]}


@soak
def test_each_element_of_a_map_task_is_a_job_with_its_own_retries(backend):
    assert backend.run_mapped("mapped", "times_hosts", "number", [10, 20]) == [20, 40]


@pytest.mark.parametrize("sizes", [[1], pytest.param([1, 2, 3], marks=soak)], ids=str)
def test_a_dynamic_workflow_runs_one_function_on_other_numbers_of_hosts(sizes, backend):
    assert backend.run_dynamic("on_each_size", {"sizes": sizes}) == [100 * hosts for hosts in sizes]


@soak
def test_the_log_of_a_failed_rank_can_be_read_after_its_pod_has_gone(backend):
    execution = backend.start("fails_with_a_deck")
    assert "raised ValueError" in execution.finish().errors[0]
    execution.await_no_running_pod()
    folder = re.search(r"logs are stored in (\S+)", execution.log(0))[1] + f"/{execution.pod(1)}"
    result = backend.start("reads", {"uris": [f"{folder}/rank-1.log", f"{folder}/traces/step-41.json"]}).finish()
    log, trace = result.outputs["o0"]
    assert log.endswith("".join(f"batch {number}\n" for number in range(42))) and trace == "a trace"
    assert "batch 0" not in execution.log(1)
