"""How a Flyte 2 task ends in its pods. These run on the rig, and with `make test-cluster-flyte2` on a cluster.

On the rig, a case marked ``soak`` is left to `make soak`, and the two tests at the top assert the same in fewer jobs.
"""

import re
from functools import partial
from pathlib import Path

import pytest

from tests.rigs import jobsets
from tests.rigs.commands import write

TASKS = Path(__file__).with_name("tasks") / "pod_jobs.py"


@pytest.fixture
def flyte2(request, monkeypatch):
    """Starts a run of a task."""
    option = request.config.getoption
    if not option("--flyte2-config"):
        return partial(jobsets.RigRun, *map(request.getfixturevalue, ["network", "blobstore"]), TASKS)
    monkeypatch.setenv("SUITE_IMAGE", option("--flyte-image"))
    where = option("--flyte2-config"), option("--namespace") or "flyte", option("--pod-logs")
    return partial(jobsets.RealRun, *where, TASKS)


@pytest.mark.slow
def test_a_plain_task_with_an_overridden_size_waits_for_host_0_and_has_every_pods_outputs(network, blobstore):
    outputs = (run := jobsets.RigRun(network, blobstore, TASKS, "late_and_resized")).finish().outputs
    assert outputs.pop("o0") == [f"{rank} of 2 on {run.pod(rank)}" for rank in range(2)]
    assert "Waiting for" in run.log(1)
    assert len(outputs) == 2
    for uri in outputs.values():
        assert blobstore.list(uri) == ["0", "1", "config", "config.rank-1"]
        assert blobstore.read(f"{uri}/config") == b"0"


@pytest.mark.slow
def test_a_lost_host_a_drain_and_an_error_are_retried_from_the_last_save_until_an_error_is_final(network, blobstore):
    (run := jobsets.RigRun(network, blobstore, TASKS, "endures")).wait_for(1, "saved 1 steps")
    run.delete(1)
    run.await_attempt(1)
    assert f"rank 1 on {run.pod(1, attempt=0)} was lost" in run.log(0, attempt=0)

    run.wait_for(1, "saved 2 steps")
    run.drain(1)
    result = run.finish()
    assert "saved 3 steps" in run.log(0, attempt=1) and "was stopped by SIGTERM" in run.log(0, attempt=1)

    assert "raised ValueError" in run.log(0, attempt=2)
    assert (result.outputs, result.attempts) == (None, 4)  # Five are allowed.
    assert result.error.startswith(f"rank 1 on {run.pod(1)} raised NonRecoverableError: the loss of step 3")
    assert "pod_jobs.py" in result.error and "batch 41 looks odd" in result.error.partition("The last lines of")[2]


@pytest.mark.soak
def test_success(flyte2):
    result = (run := flyte2("places")).finish()
    assert result == jobsets.Result({"o0": [f"{rank} of 2 on {run.pod(rank)}" for rank in range(2)]})


@pytest.mark.soak
def test_the_output_ranks_directory_has_the_files_of_every_pod(network, blobstore):
    for uri in jobsets.RigRun(network, blobstore, TASKS, "shards_of_rank_0").finish().outputs.values():
        assert blobstore.list(uri) == ["0", "1", "config"]
        assert blobstore.read(f"{uri}/config") == b"0"


@pytest.mark.soak
def test_a_late_host_0_is_waited_for(flyte2):
    assert len((run := flyte2("late")).finish().outputs["o0"]) == 2
    assert "Waiting for" in run.log(1)


@pytest.mark.soak
def test_a_ranks_error_is_the_cause_and_is_retried_unless_it_says_otherwise(flyte2):
    result = flyte2("fails").finish()
    assert (result.outputs, result.attempts) == (None, 2)  # The first attempt raises ValueError, and three are allowed.
    assert re.match(r"rank 1 on \S+-workers-0-1 raised NonRecoverableError: the loss is not a number", result.error)
    assert "pod_jobs.py" in result.error and "batch 41 looks odd" in result.error.partition("The last lines of")[2]


@pytest.mark.soak
def test_after_a_lost_host_the_retry_resumes_from_the_last_save(flyte2):
    (run := flyte2("trains")).wait_for(1, "saved 1 steps")
    run.pod(0)
    run.delete(1)
    assert run.finish() == jobsets.Result({"o0": 1}, attempts=2)
    # A kubelet may send SIGTERM a moment before SIGKILL.
    assert re.search(rf"rank 1 on {run.pod(1, attempt=0)} was (lost|stopped)", run.log(0, attempt=0))


@pytest.mark.soak
def test_after_a_drain_the_ranks_save_and_the_retry_resumes_there(flyte2):
    (run := flyte2("trains")).wait_for(1, "saved 1 steps")
    run.pod(0)
    run.drain(1)
    result = run.finish()
    assert result.attempts == 2 and result.outputs["o0"] > 1
    assert f"saved {result.outputs['o0']} steps" in run.log(0, attempt=0)
    assert "was stopped by SIGTERM" in run.log(0, attempt=0) and "have 110 s to save" in run.log(0, attempt=0)


@pytest.mark.soak
def test_an_overridden_size_reaches_the_pods_even_of_a_plain_task(flyte2):
    assert flyte2("resized").finish().outputs == {"o0": 3}


def test_the_template_is_a_jobset_with_time_to_save():
    template = jobsets.templates(TASKS)["places"]
    assert (template["type"], template["taskTypeVersion"]) == ("clustered-task", 1)
    assert template["custom"] == {"replicas": 2, "nprocPerNode": 1}
    assert template["k8sPod"]["podSpec"]["terminationGracePeriodSeconds"] == 120
    assert template["extendedResources"]["sharedMemory"]["mountPath"] == "/dev/shm"
    # Registered tasks hold these arguments, so every later release has to take them.
    assert jobsets.container_of(jobsets.templates(TASKS)["resized"])[0][-9:] == [
        *("flytekitplugins.distributed.flyte2.resolver.ConfigResolver", "mod", "pod_jobs", "instance", "counts"),
        *("gpus", "0", "config"),
        "%7B%22version%22%3A1%2C%22task%22%3A%22%22%2C%22config%22%3A%7B%22Distributed%22%3A%7B%22nnodes%22%3A3%2C%22"
        "nproc_per_node%22%3A1%7D%7D%7D",
    ]


DEFAULT_GRACE = """
    import flyte
    from flytekitplugins.distributed.flyte2 import Distributed

    env = flyte.TaskEnvironment("env", image="example/image:1", plugin_config=Distributed(nnodes=2))

    @env.task
    def default() -> None: ...

    @env.task(pod_template=flyte.PodTemplate().with_termination_grace_period(45))
    def shorter() -> None: ...

    overridden = default.override(plugin_config=Distributed(grace_period=5), resources=flyte.Resources(cpu=2))
"""


def test_the_default_grace_period_follows_from_the_template_and_an_override_starts_afresh(tmp_path):
    templates = jobsets.templates(write(tmp_path / "graces.py", DEFAULT_GRACE))
    assert {
        name: (
            each["k8sPod"]["podSpec"]["terminationGracePeriodSeconds"],
            jobsets.container_of(each)[1].get("FLYTE_DISTRIBUTED_POD_GRACE"),
            "sharedMemory" in each.get("extendedResources", {}),
        )
        for name, each in templates.items()
    } == {"default": (120, "110", True), "shorter": (45, "35", False), "overridden": (15, None, True)}
