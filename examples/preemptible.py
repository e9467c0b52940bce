"""Training that loses no work to a pre-emption, a crash or a rerun.

pyflyte run examples/preemptible.py train --steps 2000

Send the process SIGTERM while it trains, then run it again: it goes on from the step at which it was stopped.
"""

import time

import torch
from flytekit import task
from torch import nn
from torch.utils.data import DataLoader

from flytekitplugins.distributed import Distributed, get_context

# checkpoint_dir is what carries checkpoints across reruns on a laptop. On a cluster, leave it out: Flyte's own
# checkpoint storage carries them across `retries`.
CONFIG = Distributed(
    nnodes=2,
    nproc_per_node=2,
    max_restarts=2,
    hang_timeout=60,
    checkpoint_dir="checkpoints",
    inputs_may_change=["steps"],
)


@task(task_config=CONFIG, retries=3, interruptible=True)
def train(steps: int = 2000) -> float:
    ctx = get_context()
    ctx.init_process_group()
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1).to(ctx.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    dataset = torch.randn(4096, 8)
    loader = DataLoader(dataset, batch_sampler=ctx.batch_sampler(len(dataset), 128))

    for step, batch in ctx.steps(steps, {"model": model, "optimizer": optimizer}, loader):
        inputs = batch.to(ctx.device)
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(0.005)  # Stands for a model that is worth saving.
        ctx.report(step, loss=loss)
        if ctx.is_main and step % 100 == 0:
            print(f"step {step}")
    return model.module.weight.mean().item()
