"""``with_config()``. tests/flyte1/backend runs its tasks as registered ones."""

import pytest
from flytekit import dynamic, map_task, task, workflow

from flytekitplugins.distributed import Distributed, get_context
from flytekitplugins.distributed.config.transport import CONFIG_VARIABLE, load_config
from tests.rigs.commands import run, write
from tests.rigs.templates import package, primary_container, pytorch_job, serialise


@task(task_config=Distributed(nproc_per_node=1, max_restarts=2), retries=3)
def size(factor: int) -> int:
    return factor * get_context().world_size


@dynamic
def sized(hosts: int) -> int:
    return size.with_config(nnodes=hosts)(factor=10)


@workflow
def every_way(hosts: int) -> tuple[int, int, int, list[int]]:
    two = size.with_config(nproc_per_node=2)
    return size(factor=1), two(factor=1), sized(hosts=hosts), map_task(two)(factor=[1, 100])


def test_it_works_in_a_workflow_a_dynamic_and_a_map_task():
    assert tuple(every_way(hosts=3)) == (1, 2, 30, [2, 200])


def test_each_config_has_a_name_of_its_own_and_the_rest_is_the_tasks():
    changes = [{"nnodes": 2}, {"nnodes": 3}, {"nnodes": 2, "hang_timeout": 5}, {"nnodes": "2:3"}, {}]
    tasks = [size, *(size.with_config(**fields) for fields in changes)]
    templates = [serialise(each) for each in tasks]
    assert len({each.id.name for each in templates}) == len({map_task(each).name for each in tasks}) == len(tasks)
    assert {each.metadata.retries.retries for each in templates} == {3}
    assert [pytorch_job(each).worker_replicas.replicas for each in templates[1:3]] == [2, 3]
    assert size.task_config == Distributed(nproc_per_node=1, max_restarts=2)


def test_the_same_config_is_the_same_task_however_it_is_reached():
    assert size.with_config(nnodes=5).with_config(nnodes=2) is size.with_config(nnodes=2)


@pytest.mark.parametrize("wrap", [lambda each: each, map_task])
def test_its_container_loads_the_original_and_takes_the_changed_config(wrap):
    arguments, variables = primary_container(serialise(wrap(size.with_config(nnodes=4))))
    assert arguments[-1] == "size"
    assert load_config(f"{arguments[-3]}.size", variables[CONFIG_VARIABLE]).nnodes == 4


def test_bad_fields_are_explained():
    with pytest.raises(TypeError, match=r"'nodes', which Distributed lacks. It has nnodes"):
        size.with_config(nodes=2)
    with pytest.raises(ValueError, match="nproc_per_node must be"):
        size.with_config(nproc_per_node=0)
    with pytest.raises(ValueError, match="names 'absent'"):
        size.with_config(checkpoint_dir="runs/{inputs.absent}")

    @workflow
    def too_early(hosts: int) -> int:
        return size.with_config(nnodes=hosts)(factor=1)

    with pytest.raises(Exception, match="Make the call in a @dynamic workflow"):
        too_early.compile()


@pytest.mark.slow
def test_one_at_the_top_of_a_file_can_be_run_and_registered(tmp_path):
    source = """
        from flytekit import task
        from flytekitplugins.distributed import Distributed, get_context

        @task(task_config=Distributed(nproc_per_node=1))
        def small() -> int:
            return get_context().world_size

        large = small.with_config(nnodes=3)
    """
    file = write(tmp_path / "sizes.py", source)
    assert run("pyflyte", "run", file, "large").endswith("\n3\n")
    assert sorted(each.type for each in package(file).templates.values()) == ["python-task", "pytorch"]
