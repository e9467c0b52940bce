"""FSDP2: each rank saves its shard, a restart or a retry resumes, and the next task loads it all in one process.

pyflyte run examples/fsdp.py sharded
"""

import torch
import torch.distributed.checkpoint as dcp
from flytekit import FlyteDirectory, task, workflow
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from flytekitplugins.distributed import Distributed, get_context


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
    state = {"model": model, "optimizer": optimizer}

    for step in range((ctx.load_state(state) or 0) + 1, steps + 1):
        inputs, targets = (tensor.to(ctx.device) for tensor in batch(step * ctx.world_size + ctx.rank))
        loss = nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ctx.report(step, loss=loss)
        stopping = ctx.should_stop()
        if stopping or step % 20 == 0 or step == steps:
            ctx.save_state(step, state, background=True)
        if stopping:
            break
    return FlyteDirectory(ctx.load_checkpoint().export())


@task
def evaluate(checkpoint: FlyteDirectory) -> float:
    model = network()
    dcp.load({"model": model.state_dict()}, checkpoint_id=checkpoint.download(), no_dist=True)
    inputs, targets = batch(seed=10**6)
    error = nn.functional.mse_loss(model(inputs), targets).item()
    print(f"held-out error: {error:.3f}")
    return error


@workflow
def sharded(steps: int = 40) -> float:
    return evaluate(checkpoint=train(steps=steps))
