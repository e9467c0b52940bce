import functools
from typing import NamedTuple

import cloudpickle
import pytest
from flytekit import dynamic, map_task, task, workflow
from flytekit.core import legacy_map_task

from flytekitplugins.distributed import Distributed, SageMaker
from flytekitplugins.distributed.config.transport import CONFIG_VARIABLE, dump_config, load_config
from tests.rigs.templates import primary_container, pytorch_job, serialise

SMALL, LARGE = Distributed(nnodes=2), Distributed(nnodes=4)
REFUSAL = r"with_overrides\(task_config=...\) cannot change .*with_config\(nnodes=...\)"


class Pair(NamedTuple):
    left: int
    right: int


@task(task_config=SMALL)
def train(seed: int) -> int:
    return seed


@task(task_config=SMALL)
def train_pair(seed: int) -> Pair:
    return Pair(seed, seed)


@task(task_config=SMALL)
def train_quietly(seed: int) -> None:
    pass


@task(task_config=LARGE)
def train_resized(seed: int) -> int:
    return train.task_function(seed)


def scale(seed: int, factor: int) -> int:
    return seed * factor


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setenv("FLYTE_DISTRIBUTED_LOCAL", "1x1")


def test_the_registered_config_counts_only_for_its_own_task(monkeypatch):
    registered = Distributed(nnodes=7, max_restarts=2)
    monkeypatch.setenv(CONFIG_VARIABLE, dump_config(f"{__name__}.train", registered))
    assert train.task_config == registered
    assert train_resized.task_config == LARGE
    assert pytorch_job(serialise(train_resized)).worker_replicas.replicas == 4


def test_a_pickled_task_serialises_like_the_original():
    copy = cloudpickle.loads(cloudpickle.dumps(train))
    assert copy.task_config == SMALL
    assert serialise(copy).custom == serialise(train).custom


def test_a_dynamic_workflow_cannot_be_distributed():
    with pytest.raises(ValueError, match=r"@dynamic cannot take task_config.*Put the config on a @task"):
        dynamic(scale, task_config=SMALL)


def test_an_override_is_refused_when_the_workflow_is_compiled():
    @workflow
    def sizes() -> int:
        return train(seed=1).with_overrides(task_config=LARGE)

    with pytest.raises(ValueError, match=REFUSAL):
        sizes.compile()
    assert train.task_config == SMALL


def test_an_override_of_a_map_task_is_refused():
    @workflow
    def sizes() -> list[int]:
        return map_task(train)(seed=[1]).with_overrides(task_config=LARGE)

    with pytest.raises(ValueError, match=REFUSAL):
        sizes.compile()


@pytest.mark.parametrize("called", [train, train_pair, train_quietly])
def test_an_override_is_refused_in_a_local_dynamic_workflow(called):
    @dynamic
    def sizes() -> None:
        called(seed=1).with_overrides(task_config=LARGE)

    with pytest.raises(ValueError, match=REFUSAL):
        sizes()


def test_an_override_of_a_map_task_is_refused_in_a_local_dynamic_workflow():
    @dynamic
    def sizes() -> None:
        map_task(train)(seed=[1]).with_overrides(task_config=LARGE)

    with pytest.raises(ValueError, match=REFUSAL):
        sizes()


def test_other_overrides_work():
    @workflow
    def patient() -> int:
        first = train_pair(seed=5).with_overrides(retries=3, task_config=SMALL)
        return train(seed=first.right).with_overrides(timeout=60)

    assert patient() == 5
    assert patient.nodes[0].metadata.retries.retries == 3


def test_a_map_task_keeps_the_job_and_the_config():
    template = serialise(map_task(train))
    arguments, variables = primary_container(template)
    assert (template.type, template.task_type_version, arguments[0]) == ("pytorch", 1, "pyflyte-map-execute")
    assert pytorch_job(template).worker_replicas.replicas == 2
    assert template.extended_resources.shared_memory.mount_path == "/dev/shm"
    assert load_config(f"{arguments[-3]}.{arguments[-1]}", variables[CONFIG_VARIABLE]) == SMALL


@pytest.mark.parametrize("mapper", [map_task, legacy_map_task.map_task])
@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (Distributed(checkpoint_dir="s3://bucket/run"), "would resume from each other's checkpoints"),
        (Distributed(target=SageMaker(instance_type="ml.m5.large")), "@dynamic"),
    ],
)
def test_a_map_task_that_would_go_wrong_is_refused(mapper, config, reason):
    scaler = task(scale, task_config=config)
    for mapped in (scaler, functools.partial(scaler, factor=2)):
        with pytest.raises(ValueError, match=f"map_task cannot run .*scale.*{reason}"):
            mapper(mapped)
