"""Tasks that save and load as the variable ORDERS tells them to."""

import os
import time
from pathlib import Path

from flytekit import FlyteFile, task

from flytekitplugins.distributed import Distributed, DistributedError, get_context

COMMON = {"nproc_per_node": 1, "checkpoint_dir": os.environ.get("CHECKPOINT_DIR")}


def follow_orders():
    """Semicolons separate the orders, and a restart only loads. Returns the step that was loaded last."""
    step = 0
    for order in ["load"] if get_context().restart_count else os.environ["ORDERS"].split(";"):
        if (loaded := follow(*order.split())) is not None:
            step = loaded
    return step


def follow(*words):
    ctx = get_context()
    match words:
        case ["load"]:
            step = checkpoint.step if (checkpoint := ctx.load_checkpoint()) else 0
            assert not step or {file.read_text() for file in checkpoint.path.iterdir()} == {str(step)}
            print(f"resumed at step {step} on {ctx.world_size}")
            return step
        case ["save", step, *how]:
            with ctx.save_checkpoint(int(step), background="background" in how) as folder:
                if ctx.is_main or "alone" not in how:
                    (folder / str(ctx.rank)).write_text(step)
            print(f"saved step {step}")
        case ["train"]:
            print("training")
            while not ctx.should_stop():
                time.sleep(0.05)
        case ["await", gate]:
            print(f"at the gate {gate}")
            while not Path(os.environ["GATES"], gate).exists():
                time.sleep(0.05)
        case ["try", *order]:
            try:
                follow(*order)
            except DistributedError as error:
                print(f"caught, {'retryable' if error.retryable else 'permanent'}: {error}")
        case _:
            raise RuntimeError(" ".join(words))
    return None


@task(task_config=Distributed(**COMMON))
def one_host() -> int:
    return follow_orders()


@task(task_config=Distributed(nnodes=2, grace_period=90, **COMMON))
def two_hosts() -> int:
    return follow_orders()


@task(task_config=Distributed(nnodes=2, nproc_per_node=1, checkpoint_dir="/run/tmp/ckpt"))
def two_hosts_with_a_disk_each() -> int:
    return follow_orders()


@task(task_config=Distributed(nnodes="1:2", max_restarts=1, grace_period=10, **COMMON))
def elastic() -> int:
    return follow_orders()


@task(task_config=Distributed())
def returns_a_file() -> FlyteFile:
    Path("/run/tmp/model").write_text("weights")
    return FlyteFile("/run/tmp/model")
