"""FSDP2: each rank saves its shard, a restart or a retry resumes, and the next task loads it all in one process.

pyflyte run examples/fsdp.py sharded
"""

import torch
from flytekit import FlyteDirectory, task, workflow
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from flytekitplugins.distributed import Distributed, get_context, load_state


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))


def batch(seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs[:, :4] - inputs[:, 4:]


@task(task_config=Distributed(nnodes=2, nproc_per_node=2, max_restarts=1), retries=3)
def train(steps: int) -> FlyteDirectory:
    ctx = get_context()
    ctx.init_process_group()
    model = fully_shard(network(), mesh=init_device_mesh(ctx.device.type, (ctx.world_size,)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)

    for step in ctx.steps(steps, {"model": model, "optimizer": optimizer}):
        inputs, targets = (tensor.to(ctx.device) for tensor in batch(step * ctx.world_size + ctx.rank))
        loss = nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ctx.report(step, loss=loss)
    return FlyteDirectory(ctx.load_checkpoint().export())


@task
def evaluate(checkpoint: FlyteDirectory) -> float:
    model = network()
    load_state({"model": model}, checkpoint)
    inputs, targets = batch(seed=10**6)
    error = nn.functional.mse_loss(model(inputs), targets).item()
    print(f"held-out error: {error:.3f}")
    return error


@workflow
def sharded(steps: int = 40) -> float:
    return evaluate(checkpoint=train(steps=steps))
