"""A workflow whose distributed task hands a sharded model to a plain one."""

from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from flytekit import FlyteDirectory, current_context, task, workflow
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from flytekitplugins.distributed import Distributed, get_context


def network(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2))


@task(task_config=Distributed(nnodes=2))
def train(seed: int) -> FlyteDirectory:
    ctx = get_context()
    ctx.init_process_group()
    model = fully_shard(network(seed), mesh=init_device_mesh("cpu", (ctx.world_size,)))
    folder = Path(current_context().working_directory, "model")
    dcp.save(model.state_dict(), checkpoint_id=folder)
    torch.distributed.barrier()
    assert [each.name for each in folder.glob("*.distcp")] == [f"__{ctx.rank}_0.distcp"], "the hosts share a disk"
    return FlyteDirectory(str(folder))


@task
def is_whole(model: FlyteDirectory, seed: int) -> bool:
    dcp.load(loaded := network(seed + 1).state_dict(), checkpoint_id=model.download())
    return all(torch.equal(loaded[name], each) for name, each in network(seed).state_dict().items())


@workflow
def hand_over(seed: int) -> bool:
    return is_whole(model=train(seed=seed), seed=seed)
