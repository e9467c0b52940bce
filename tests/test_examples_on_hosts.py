"""The examples, registered and run on two hosts."""

import io
import re
from importlib import import_module
from pathlib import Path

import msgpack
import pytest
from flyteidl.core.literals_pb2 import Literal

from tests.rigs.commands import EXAMPLES, ROOT
from tests.rigs.components import require_module
from tests.rigs.templates import package_modules, primary_container, pytorch_job, serialise

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("short_exits")]


def assert_is_a_kubeflow_job(template):
    job = pytorch_job(template)
    assert template.type == "pytorch"
    assert job.worker_replicas.common.replicas == job.elastic_config.max_replicas > 1
    assert "FLYTE_DISTRIBUTED_CONFIG" in primary_container(template)[1]


@pytest.mark.parametrize("example", ["digits", "failing", "fsdp", "lightning_digits", "mpi_digits", "preemptible"])
def test_an_example_is_serialised_as_a_kubeflow_job(example):
    assert_is_a_kubeflow_job(serialise(import_module(f"examples.{example}").train))


@pytest.mark.soak
def test_all_examples_are_packaged_by_one_command():
    templates = package_modules(ROOT, "examples").templates
    jobs = {name: template for name, template in templates.items() if template.type == "pytorch"}
    assert {f"examples.{kind}digits.train" for kind in ("", "keras_", "jax_", "mpi_", "lightning_")} <= jobs.keys()
    for template in jobs.values():
        assert_is_a_kubeflow_job(template)


def test_digits_reaches_the_weights_of_a_local_run_and_of_one_process_on_the_whole_batch(cluster):
    import torch._dynamo  # The local run's fork server then imports it too, in place of each rank.

    from examples import digits

    data = digits.prepare()
    file = {"path": cluster.store.write(f"{cluster.store.prefix}/rows", Path(data.train.download()).read_bytes())}
    stored = Literal(scalar={"binary": {"tag": "msgpack", "value": msgpack.packb({"train": file, "test": file})}})
    job = cluster.job(EXAMPLES / "digits.py", "train", {"data": stored, "epochs": 2}, fast=True).start()
    weights = torch.load(io.BytesIO(cluster.store.read(job.wait().outputs["o0"])))
    assert job.exit_codes() == {0: 0, 1: 0}
    assert (job.writes(), job.survivors()) == (1, [])
    assert "on 2 x 2 ranks" in job.pods[0].output
    assert all((job.hosts[index].home / "digits.py").exists() for index in (0, 1))

    images, labels = torch.load(data.train.download())
    model = digits.network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batch in 2 * torch.arange(len(labels)).split(digits.BATCH):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=1e-5)
    assert not torch.allclose(weights["0.weight"], digits.network()[0].weight, atol=1e-2)

    torch.testing.assert_close(weights, torch.load(digits.train(data=data, epochs=2).download()), rtol=0, atol=0)


def test_jax_trains_together(cluster):
    require_module("jax")
    job = cluster.job(EXAMPLES / "jax_digits.py", "train", {"steps": 100}).start()

    assert 0.8 < job.wait().outputs["o0"] <= 1
    assert job.exit_codes() == {0: 0, 1: 0}
    first, second = (re.findall(r"one of 2 replicas, weights (\S+)", pod.output) for pod in job.pods.values())
    assert len(first) == 1 and first == second
    assert job.survivors() == []
