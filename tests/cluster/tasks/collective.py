import time
from pathlib import Path

import torch
import torch.distributed as dist
from flytekit import current_context, task

from flytekitplugins.distributed import Distributed


@task(task_config=Distributed(nnodes=2, nproc_per_node=1))
def sum_of_ranks() -> int:
    dist.init_process_group("gloo")
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    return int(total)


@task(task_config=Distributed(nnodes="2:3", nproc_per_node=1, max_restarts=1))
def count_steps() -> list[str]:
    """Steps 1 and 2 wait for three ranks, and steps 3 and 4 for two."""
    ctx = current_context().distributed_training_context
    ctx.init_process_group()
    saved = ctx.load_checkpoint()
    steps = Path(saved.path, "steps").read_text().splitlines() if saved else []
    while len(steps) < 4:
        ranks = torch.tensor(1)
        dist.all_reduce(ranks)
        if (len(steps) < 2) != (ranks == 3):
            print(f"waiting after step {len(steps)} with {ranks} ranks")
            time.sleep(0.5)
            continue
        steps.append(f"step {len(steps) + 1} on {ranks}")
        with ctx.save_checkpoint(len(steps)) as folder:
            if ctx.is_main:
                Path(folder, "steps").write_text("\n".join(steps))
    return steps
