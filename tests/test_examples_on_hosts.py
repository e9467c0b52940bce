"""The examples, registered and run on two hosts."""

import io
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.rigs.components import PATH, require_module, require_program
from tests.rigs.hosts import require_sshd
from tests.rigs.templates import package_modules, primary_container, pytorch_job

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples"


def test_all_examples_are_packaged_as_kubeflow_jobs():
    templates = package_modules(ROOT, "examples").templates
    jobs = {name: template for name, template in templates.items() if template.type == "pytorch"}
    trainers = {f"examples.{kind}digits.train" for kind in ("", "keras_", "jax_", "mpi_", "lightning_")}
    assert trainers <= jobs.keys()
    for template in jobs.values():
        job = pytorch_job(template)
        assert job.worker_replicas.common.replicas == job.elastic_config.max_replicas > 1
        assert "FLYTE_DISTRIBUTED_CONFIG" in primary_container(template)[1]


def test_digits_trains_on_two_hosts_to_the_weights_of_a_local_run(cluster, tmp_path):
    import torch

    digits = EXAMPLES / "digits.py"
    data = cluster.run(digits, "prepare", fast=True).literals["o0"]
    job = cluster.job(digits, "train", {"data": data, "epochs": 2}, fast=True).start()
    uri = job.wait().outputs["o0"]
    assert job.exit_codes() == {0: 0, 1: 0}
    assert (job.writes(), job.survivors()) == (1, [])
    assert "on 2 x 2 ranks" in job.pods[0].output
    assert all((job.hosts[index].home / "digits.py").exists() for index in (0, 1))

    # A local run leaves its files in the temporary folder.
    command = ["pyflyte", "run", digits, "digits", "--epochs", "2"]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "PATH": PATH, "TMPDIR": tmp_path}, check=True)
    [local] = tmp_path.rglob("weights.pt")
    torch.testing.assert_close(torch.load(io.BytesIO(cluster.store.read(uri))), torch.load(local), rtol=0, atol=0)


# The Keras example runs on two of the rig's hosts in tests/targets/sagemaker/test_training_jobs.py.
@pytest.mark.parametrize(("example", "module"), [("jax", "jax"), ("mpi", "mpi4py")])
def test_other_frameworks_train_together(cluster, example, module):
    require_module(module)
    if example == "mpi":
        require_program("mpirun")
        require_sshd()

    job = cluster.job(EXAMPLES / f"{example}_digits.py", "train", {"steps": 100}).start()

    assert job.wait().outputs["o0"] > 0.8
    assert job.exit_codes() == {0: 0, 1: 0}
    first, second = (re.findall(r"one of 2 replicas, weights (\S+)", pod.output) for pod in job.pods.values())
    assert len(first) == 1 and first == second
    assert job.survivors() == []
