"""Tasks that save and load as a test tells them to, through files in a folder that they share with it."""

import os
import time
from pathlib import Path

from flytekit import FlyteFile, current_context, task

from flytekitplugins.distributed import Distributed
from flytekitplugins.distributed.limits import LIMITS

# Limits that a test does not want to wait out.
LIMITS.store_patience = float(os.environ.get("PATIENCE", LIMITS.store_patience))
LIMITS.visibility = 1

GRACE = float(os.environ.get("GRACE", 90))
CONFIG = Distributed(nnodes=2, nproc_per_node=2, grace_period=GRACE, checkpoint_dir=os.environ.get("CHECKPOINT_DIR"))


def context():
    return current_context().distributed_training_context


def pass_gate(folder, name):
    print(f"at the gate {name}")
    while not Path(folder, name).exists():
        time.sleep(0.05)


def save(step, ranks=range(4), background=False):
    with context().save_checkpoint(step, background=background) as folder:
        if context().rank in ranks:
            (folder / str(context().rank)).write_text(str(step))
    print(f"saved step {step}")


def load():
    checkpoint = context().load_checkpoint()
    if checkpoint:
        assert {file.read_text() for file in checkpoint.path.iterdir()} == {str(checkpoint.step)}
    return checkpoint.step if checkpoint else 0


@task(task_config=CONFIG)
def saves_then_loads(folder: str) -> int:
    pass_gate(folder, "save")
    save(1)
    pass_gate(folder, "load")
    return load()


@task(task_config=CONFIG)
def is_preempted(folder: str) -> int:
    if os.environ["FLYTE_ATTEMPT_NUMBER"] != "0":
        pass_gate(folder, "load")
        return load()
    load()
    print("training")
    while not context().should_stop():
        time.sleep(0.05)
    save(23)
    return -1


@task(task_config=CONFIG)
def saves_in_the_background(steps: int) -> int:
    print(f"resumed at step {(first := load())}")
    for step in range(first + 1, steps + 1):
        save(step, background=True)
    return load()


@task(task_config=Distributed(nnodes="1:2", nproc_per_node=1, max_restarts=1, grace_period=GRACE))
def fails_after_its_last_saves() -> int:
    if step := load():
        return step
    print(f"training on {context().world_size}")
    while not context().should_stop():
        time.sleep(0.05)
    save(1, background=True)
    save(2, background=True)
    raise RuntimeError("interrupted")


@task(task_config=CONFIG)
def follows_orders() -> int:
    """Does what the variable ORDERS lists: load, fail, or save the step that a number gives."""
    step = 0
    for order in os.environ["ORDERS"].split():
        if order == "fail":
            raise RuntimeError("as ordered")
        if order == "load":
            step = load()
        else:
            save(int(order), ranks=[0])
    return step


@task(task_config=Distributed())
def returns_a_file() -> FlyteFile:
    Path("/run/tmp/model").write_text("weights")
    return FlyteFile("/run/tmp/model")
