"""What Flyte hears of a registered job whose second host has trouble with its GPUs."""

import re
from pathlib import Path

import pytest

from tests.rigs.stand_in_torch import on_a_host

TASKS = Path(__file__).with_name("tasks") / "on_gpus.py"


@pytest.fixture
def run_beside(cluster, tmp_path):
    def run_beside(task, listed, usable, **variables):
        job = cluster.job(TASKS, task).start(0, env=on_a_host(tmp_path / "sound", 2, 2))
        job.start(1, env={**on_a_host(tmp_path / "other", listed, usable), **variables}).exit_codes()
        return job

    return run_beside


def test_a_failing_nvidia_smi_costs_no_rank(run_beside):
    job = run_beside("asks_for_two", None, 2)
    assert job.wait().outputs == {"o0": 4}
    assert {backend for pod in job.pods.values() for backend in re.findall(r"backend (\S+)", pod.output)} == {
        "cpu:gloo,cuda:nccl"
    }


@pytest.mark.parametrize(
    ("task", "listed", "usable", "variables", "told"),
    [
        ("asks_for_two", 2, 0, {}, r"asks for 2 GPU\(s\) on each host.*system not yet initialized"),
        ("leaves_it_to_the_cluster", 1, 1, {}, r"has 1 GPU\(s\) and 1 rank\(s\), but \S+worker-0 has 2"),
        ("asks_for_two", 2, 2, {"CUDA_SAYS": "CUDA-capable device(s) is/are busy or unavailable"}, "out of service"),
    ],
    ids=["CUDA does not start", "unequal hosts", "an error of the node's"],
)
def test_a_bad_node_is_named_and_retried(run_beside, task, listed, usable, variables, told):
    job = run_beside(task, listed, usable, **variables)
    verdict = job.wait()
    assert verdict.phase == "retryable" and verdict.was_read
    assert re.match(rf"(rank \d on )?{job.pod_names[1]} .*{told}", verdict.message, re.DOTALL), verdict.message


def test_hosts_that_all_lack_their_gpus_end_with_one_retryable_error(cluster):
    """Each asks the real torch, and whichever hears its answer first ends the job."""
    verdict = cluster.run(TASKS, "asks_for_two", env={"CUDA_VISIBLE_DEVICES": ""})
    assert verdict.phase == "retryable" and "asks for 2 GPU(s) on each host" in verdict.message
