import json
import os
from unittest import mock

from click.testing import CliRunner

from flytekitplugins.distributed.cli import main

SAGEMAKER = {
    "SM_CURRENT_HOST": "algo-10",
    "SM_HOSTS": json.dumps(sorted(f"algo-{n}" for n in range(1, 13))),
    "SM_CURRENT_INSTANCE_TYPE": "ml.g5.48xlarge",
    "CUDA_VISIBLE_DEVICES": "0,1",
    "MASTER_PORT": "7777",
}


def info(*arguments, env):
    with mock.patch.dict(os.environ, {"PATH": "", "COLUMNS": "200", **env}, clear=True):
        return CliRunner().invoke(main, ["info", *arguments], catch_exceptions=False)


def test_it_says_what_was_found_and_why():
    lines = [" ".join(line.split()) for line in info(env=SAGEMAKER).stdout.splitlines()]
    assert {
        "Platform sagemaker",
        "Host algo-10 (9 of 12)",
        "Hosts algo-1, algo-2, algo-3, algo-4, algo-5, algo-6, algo-7, algo-8 and 4 more",
        "Master algo-1:7777",
        'Devices 2 GPU(s); nproc_per_node="auto" is 2',
        "Ranks get FI_PROVIDER=efa",
        "Because SM_CURRENT_HOST=algo-10",
    } <= set(lines)


def test_it_says_why_a_batch_script_is_local():
    output = info(env={"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8"}).stdout
    assert output.split()[:2] == ["Platform", "local"]
    assert "srun has started no peers" in output


def test_it_warns_of_a_launcher_that_it_does_not_understand():
    env = {"FLUX_TASK_RANK": "1", "FLUX_JOB_SIZE": "2"}
    [warning] = json.loads(info("--json", env=env).stdout)["warnings"]
    assert "FLUX_TASK_RANK=1, FLUX_JOB_SIZE=2" in warning
    assert f"Warning    {warning}" in info(env=env).stdout


def test_json_has_null_for_what_only_a_task_can_learn():
    facts = json.loads(info("--json", env={"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4"}).stdout)
    expected = {"platform": "mpi", "role": "rank", "rank": 3, "world_size": 4, "hosts": [], "master_addr": None}
    assert {name: facts[name] for name in expected} == expected
    assert facts["evidence"] == ["OMPI_COMM_WORLD_RANK=3", "OMPI_COMM_WORLD_SIZE=4"]


def test_a_broken_environment_is_an_error_without_a_traceback():
    done = info("--json", env={**SAGEMAKER, "SM_CURRENT_HOST": "algo-13"})
    assert (done.exit_code, done.stdout) == (1, "")
    assert "'algo-13', which is not among its hosts" in done.stderr
    assert "Traceback" not in done.stderr
