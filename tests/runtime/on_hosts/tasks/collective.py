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


@task(task_config=Distributed(nnodes="1:2", nproc_per_node=1, max_restarts=1))
def take_steps(sizes: list[int]) -> list[str]:
    """Each step waits until the job has that many ranks, and is taken once."""
    ctx = current_context().distributed_training_context
    ctx.init_process_group()
    saved = ctx.load_checkpoint()
    steps = Path(saved.path, "steps").read_text().splitlines() if saved else []
    while len(steps) < len(sizes):
        ranks = torch.tensor(1)
        dist.all_reduce(ranks)
        if ranks != sizes[len(steps)]:
            print(f"waiting after step {len(steps)}")
            time.sleep(0.5)
            continue
        steps.append(f"step {len(steps) + 1} on {ranks}")
        with ctx.save_checkpoint(len(steps)) as folder:
            if ctx.is_main:
                Path(folder, "steps").write_text("\n".join(steps))
    return steps
