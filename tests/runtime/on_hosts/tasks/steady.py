"""A job that needs every control message to arrive once: it saves at each step, and checks what it loads."""

import atexit
import os
import time

from flytekit import current_context, task

from flytekitplugins.distributed import Distributed

if os.environ.get("IMPORT_GATE"):
    print("importing", flush=True)
    time.sleep(600)


@task(task_config=Distributed(nnodes=2, nproc_per_node=1, output_rank="all", hang_timeout=60))
def saves_until(gate: str) -> list[bool]:
    ctx, step = current_context().distributed_training_context, 0
    print("training")
    while not ctx.should_stop():
        step += 1
        ctx.report(step)
        with ctx.save_checkpoint(step) as folder:
            (folder / str(ctx.rank)).write_text(str(os.path.exists(gate)))
        checkpoint = ctx.load_checkpoint()
        assert checkpoint.step == step
        if (checkpoint.path / "0").read_text() == "True":
            break
    return [step > 1]


@task(task_config=Distributed(nproc_per_node=1))
def lingers() -> int:
    atexit.register(lambda: (print("lingering"), time.sleep(600)))
    return 1
