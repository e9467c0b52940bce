"""Whole jobs: the connector over gRPC, the entry point, pyflyte-execute and real ranks."""

import io
import re
from pathlib import Path

import msgpack
import pytest
from flyteidl.core.literals_pb2 import Literal

from tests.rigs.components import require_module, require_program
from tests.rigs.sagemaker_flyte import Attempt
from tests.rigs.templates import package

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_digits_trains_on_two_instances_while_the_connector_restarts(aws, connector, time_limits):
    time_limits(idle_server=600)  # No rank restarts, so no fork server need import more.
    require_module("torch")
    import torch
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    torch.save((images[:1440], labels[:1440]), rows := io.BytesIO())
    file = {"path": aws.store.write(f"{aws.store.prefix}/digits/train", rows.getvalue())}
    data = Literal(scalar={"binary": {"tag": "msgpack", "value": msgpack.packb({"train": file, "test": file})}})

    example = package(EXAMPLES / "sagemaker_digits.py", fast=True)
    template = example.templates["sagemaker_digits.train"]
    made = Attempt(connector, template, {"data": data, "epochs": 3}, archive=example.archive)
    [config] = (each for each in made.template.container.env if each.key == "FLYTE_DISTRIBUTED_CONFIG")
    config.value = config.value.replace('"nproc_per_node":2', '"nproc_per_node":1')
    made.create()
    # The job cannot end before the connector is back.
    outputs = aws.store.hold(f"{made.output_prefix}/outputs.pb")
    job = made.job.run(env={"OMP_NUM_THREADS": 1})  # The instances share this machine's cores.
    connector.restart()
    assert made.status()[0] == "RUNNING"
    outputs.lift()

    weights = torch.load(io.BytesIO(aws.store.read(made.outputs()["o0"])))
    job.containers[0].wait_for("epoch 3: loss .* on 2 x 1 ranks")
    assert all((host.home / "sagemaker_digits.py").exists() for host in job.hosts)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    model.load_state_dict(weights)
    assert (model(images[1440:]).argmax(dim=1) == labels[1440:]).float().mean() > 0.7


def test_a_failing_rank_fails_the_job_with_its_cause_first(attempt, tasks):
    made = attempt("fail").create()
    job = made.job.run(tasks.source)
    assert 0 not in job.wait()
    phase, message = made.status()
    assert phase == "FAILED"
    cause = re.compile("rank 3 on algo-2.*ValueError: the loss is NaN", re.DOTALL)
    assert cause.match(message)
    assert cause.match(job.failure_reason.removeprefix("AlgorithmError: "))
    assert "outputs.pb" not in made.files()


def test_a_module_that_cannot_be_imported_is_the_cause(attempt):
    made = attempt("single").create()
    job = made.job.run()
    assert job.wait() == [1]
    assert job.failure_files()[0].startswith("ModuleNotFoundError: No module named 'sagemaker_tasks'")
    phase, message = made.status()
    assert (phase, message[:19]) == ("FAILED", "ModuleNotFoundError")


def test_a_spot_interruption_resumes_from_its_checkpoint(attempt, tasks):
    made = attempt("resume").create()
    job = made.job.run(tasks.source)
    for container in job.containers:
        container.wait_for("training$")
    job.stop("Interrupted")
    assert 0 not in job.wait()
    step = int(job.containers[0].wait_for("saved step ([0-9]+)")[1])
    assert "error.pb" in made.files()
    assert made.status()[0] == "WAITING_FOR_RESOURCES"

    # The new instances' names resolve late.
    job.run(tasks.source, prepare=lambda host: host.unpublish())
    job.containers[1].wait_for("Waiting for algo-1")
    for host in job.hosts:
        host.publish()
    assert made.outputs() == {"o0": [step] * 3}
    assert "error.pb" not in made.files()


# tests/runtime has mpirun on one host and on several.
@pytest.mark.soak
def test_mpi_runs_four_ranks_on_one_instance(attempt, tasks):
    require_module("mpi4py")
    require_program("mpirun")
    made = attempt("mpi_ranks").create()
    made.job.run(tasks.source)
    assert made.outputs() == {"o0": [0, 1, 2, 3]}


def test_keras_trains_on_two_instances(attempt, tasks):
    require_module("tf_keras")
    made = attempt("keras", {"epochs": 10}).create()
    job = made.job.run(tasks.source, env={"PYTHONPATH": EXAMPLES})
    assert made.outputs()["o0"] > 0.8
    assert len({container.wait_for("one of 2 replicas, weights (.*)")[1] for container in job.containers}) == 1
