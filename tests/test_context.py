import asyncio
import json
import os
import pickle

import pytest
import torch
from flytekit import current_context, task

from flytekitplugins.distributed import (
    DISTRIBUTED_TRAINING_CONTEXT_KEY,
    ClusterError,
    Distributed,
    DistributedError,
    DistributedTrainingContext,
    with_distributed_context,
)
from flytekitplugins.distributed.testing import setup_envars_for_testing


@pytest.fixture
def two_hosts():
    before = dict(os.environ)
    setup_envars_for_testing()
    yield
    os.environ.clear()
    os.environ.update(before)


def test_three_fields_are_enough():
    ctx = DistributedTrainingContext("algo-2", ["algo-1", "algo-2"], "eth0")
    assert (ctx.rank, ctx.world_size, ctx.node_rank, ctx.nnodes, ctx.local_rank, ctx.is_main) == (1, 2, 1, 2, 0, False)
    assert ctx.init_method_url == "tcp://algo-1:55551"
    assert ctx.describe().startswith("rank 1 of 2 on algo-2")
    assert DistributedTrainingContext("::1", ["::1"]).init_method_url == "tcp://[::1]:55551"
    with pytest.raises(ClusterError, match="'algo-3' is not among"):
        DistributedTrainingContext("algo-3", ["algo-1"])


def test_the_constructors_read_variables_and_the_file(monkeypatch, tmp_path):
    expected = DistributedTrainingContext("algo-2", ["algo-1", "algo-2"], "eth1")
    with pytest.raises(KeyError, match="SM_"):
        DistributedTrainingContext.from_env(tries=2, delay=0)
    monkeypatch.setenv("SAGEMAKER_BASE_DIR", str(tmp_path))
    with pytest.raises(FileNotFoundError, match=r"resourceconfig\.json"):
        DistributedTrainingContext.from_sagemaker_context_file(tries=1)

    file = tmp_path / "input" / "config" / "resourceconfig.json"
    file.parent.mkdir(parents=True)
    file.write_text(json.dumps({"current_host": "algo-2", "hosts": expected.hosts, "network_interface_name": "eth1"}))
    assert DistributedTrainingContext.from_sagemaker_context_file() == expected
    monkeypatch.setenv("SM_CURRENT_HOST", "algo-2")
    monkeypatch.setenv("SM_HOSTS", json.dumps(expected.hosts))
    monkeypatch.setenv("SM_NETWORK_INTERFACE_NAME", "eth1")
    assert DistributedTrainingContext.from_env() == DistributedTrainingContext.detect() == expected


def test_outside_a_task_report_logs_and_the_rest_say_where_they_work(capsys):
    ctx = DistributedTrainingContext.detect()
    assert (ctx.hosts, ctx.world_size, ctx.platform) == (["localhost"], 1, "local")
    ctx.report(3, loss=torch.tensor(0.5, requires_grad=True))
    assert "step=3 loss=0.5" in capsys.readouterr().err
    for call in (ctx.should_stop, ctx.load_checkpoint, lambda: ctx.save_checkpoint(1)):
        with pytest.raises(DistributedError, match=r"task_config=Distributed"):
            call()


@pytest.mark.parametrize("value", ["0.5", None, torch.ones(2)])
def test_report_warns_once_of_what_is_not_a_number_and_keeps_the_rest(value, capsys):
    ctx = DistributedTrainingContext.local_execute()
    for step in range(3):
        ctx.report(step, grad_norm=value, loss=0.25)
    log = capsys.readouterr().err
    assert (log.count("leaves out grad_norm"), log.count("loss=0.25")) == (1, 3)


def test_a_group_cannot_start_from_what_the_environment_does_not_tell():
    with pytest.raises(ClusterError, match="does not tell init_method"):
        DistributedTrainingContext("a", [], platform="mpi", rank=0, world_size=2).init_process_group()


@task
@with_distributed_context
def hosts_seen() -> list[str]:
    return current_context().get(DISTRIBUTED_TRAINING_CONTEXT_KEY).hosts


@task
@with_distributed_context
async def hosts_seen_async() -> list[str]:
    return current_context().distributed_training_context.hosts


def test_the_decorator_injects_the_context_for_its_task_alone(two_hosts):
    assert hosts_seen() == asyncio.run(hosts_seen_async()) == DistributedTrainingContext.from_env().hosts
    assert not current_context().has_attr(DISTRIBUTED_TRAINING_CONTEXT_KEY)
    with pytest.raises(TypeError, match="Put it below"):
        with_distributed_context(hosts_seen)


def test_the_decorator_fills_empty_variables_for_its_task_alone(monkeypatch):
    for name, value in {"PMI_RANK": "0", "PMI_SIZE": "1", "RANK": "", "MASTER_ADDR": ""}.items():
        monkeypatch.setenv(name, value)

    def read():
        return os.environ["RANK"], os.environ["MASTER_ADDR"]

    assert with_distributed_context(read)() == ("0", "127.0.0.1")
    assert read() == ("", "")


@task(task_config=Distributed(nnodes=4, nproc_per_node=2))
@with_distributed_context
def under_test() -> tuple[int, int]:
    ctx = current_context().distributed_training_context
    assert not ctx.should_stop()
    assert pickle.loads(pickle.dumps(ctx)) == ctx
    return os.getpid(), len(ctx.hosts)


def test_a_task_under_the_testing_environment_runs_once_in_this_process(two_hosts):
    assert under_test() == (os.getpid(), 2)
