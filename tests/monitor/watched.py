"""A job that trains until the test lets it fail."""

import time
from pathlib import Path

from flytekit import current_context, task

from flytekitplugins.distributed import Distributed


@task(task_config=Distributed(nnodes=2, nproc_per_node=2, max_restarts=1, log_ranks=[0]), enable_deck=True)
def train(gate: str) -> None:
    ctx = current_context().distributed_training_context
    if ctx.restart_count == 0:
        with ctx.save_checkpoint(7) as folder:
            (folder / f"rank-{ctx.rank}").touch()
    print(f"<b>hello</b> from rank {ctx.rank} in attempt {ctx.restart_count}")
    while ctx.rank != 3 or not (ctx.restart_count == 0 or Path(gate).exists()):
        ctx.report(loss=0.25, work_seconds=0.3 if ctx.rank == 2 else 0.1)
        time.sleep(0.05)
    print(f"last words of attempt {ctx.restart_count}")
    raise ValueError(f"<i>broken</i> in attempt {ctx.restart_count}")
