"""Training that loses no work to a pre-emption, a crash or a rerun.

pyflyte run examples/preemptible.py train --steps 2000

Send the process SIGTERM while it trains, then run it again: it goes on from the step at which it was stopped.
"""

import time

import torch
from flytekit import task
from torch import nn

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

    state = {"model": model, "optimizer": optimizer}
    step = ctx.load_state(state) or 0
    if ctx.is_main:
        print(f"starting at step {step}")

    while step < steps:
        # The batch follows from the step, so a resumed run sees the data that an undisturbed one would.
        generator = torch.Generator().manual_seed(step * ctx.world_size + ctx.rank)
        inputs = torch.randn(32, 8, generator=generator).to(ctx.device)
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(0.005)  # Stands for a model that is worth saving.
        step += 1
        ctx.report(step, loss=loss)

        stopping = ctx.should_stop()
        if stopping or step % 100 == 0:
            ctx.save_state(step, state, background=True)
            if ctx.is_main:
                print(f"saving step {step}")
        if stopping:
            break  # The attempt ends as retryable, whatever is returned.
    return model.module.weight.mean().item()
