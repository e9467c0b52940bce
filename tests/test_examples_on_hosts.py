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
from tests.rigs.models import tiny_gpt2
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


def crash_and_retry(cluster, example, task, inputs, *, after_step):
    """Kills both hosts as they store the checkpoint after that of a step. Returns the retry, on new hosts."""
    first = cluster.job(EXAMPLES / f"{example}.py", task, inputs)
    upload = cluster.store.hold("*/distributed/000001000002-step-*/files/*")
    first.start()
    upload.wait()
    first.abort()
    for host in first.hosts.values():
        host.signal_all()
    upload.lift()
    # Without the lease, the retry does not wait to see whether the first attempt is still saving.
    for name in cluster.store.list(first.checkpoint_prefix):
        if "-writer-" in name:
            cluster.store.remove(f"{first.checkpoint_prefix}/{name}")
    retry = first.retry().start()
    assert retry.exit_codes() == {0: 0, 1: 0}
    assert f"Found the checkpoint of step {after_step} " in retry.pods[0].output
    return retry.wait()


@pytest.mark.parametrize(
    ("example", "module", "inputs", "step"),
    [("jax_orbax", "orbax", {"steps": 30}, 10), ("keras_checkpoints", "tf_keras", {"epochs": 3}, 1)],
)
def test_a_recipe_resumes_after_a_crash_on_hosts_with_their_own_disks(example, module, inputs, step, cluster):
    require_module(module)
    mean = crash_and_retry(cluster, example, "train", inputs, after_step=step).outputs["o0"]
    assert mean == cluster.run(EXAMPLES / f"{example}.py", "train", inputs).outputs["o0"]
    assert 0.8 < mean < 1.2


def test_lora_resumes_and_returns_the_adapter(cluster, tmp_path):
    require_module("trl")
    from safetensors.torch import load

    from examples import lora

    inputs = {"model_name": tiny_gpt2(tmp_path / "tiny", lora.TEXTS), "steps": 5}
    adapter = crash_and_retry(cluster, "lora", "finetune", inputs, after_step=1).outputs["o0"]
    assert "adapter_config.json" in (files := cluster.store.list(adapter)) and "model.safetensors" not in files
    weights = cluster.store.read(f"{adapter}/adapter_model.safetensors")
    assert all(each.any() for each in load(weights).values())  # Half of an adapter starts out as zeros.
    assert weights == Path(lora.finetune(**inputs), "adapter_model.safetensors").read_bytes()
