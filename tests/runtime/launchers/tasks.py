"""The tasks that the launchers start. ``SHAPE`` is their nnodes x nproc_per_node."""

import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

from flytekit import FlyteFile, current_context, task, workflow

from flytekitplugins.distributed import Distributed

HOSTS, RANKS = os.environ["SHAPE"].split("x")
CONFIG = Distributed(nnodes=int(HOSTS), nproc_per_node=RANKS if RANKS == "auto" else int(RANKS), join_timeout=170)
EXPORTED = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT")


def record(kind, **facts):
    """A file for each record, since launchers cut and mix their processes' output."""
    name = f"{kind}.{os.urandom(8).hex()}"
    Path(os.environ["RECORDS"], name).write_text(json.dumps(facts))


def record_place():
    ctx = current_context().distributed_training_context
    child = subprocess.check_output([sys.executable, "-ISc", "import os, json; print(json.dumps(dict(os.environ)))"])
    fields = ("platform", "rank", "world_size", "local_rank", "node_rank", "hosts", "master_addr", "master_port")
    record(
        "place",
        **{name: getattr(ctx, name) for name in fields},
        machine=socket.gethostname(),
        exported={name: json.loads(child).get(name) for name in EXPORTED},
    )
    return ctx


@task(task_config=CONFIG)
def train() -> float:
    from fitting import fit

    return fit(record_place())


@task(task_config=CONFIG, cache=True, cache_version="1")
def draw() -> str:
    record_place()
    return os.urandom(8).hex()


@task(task_config=CONFIG)
def fail_on_rank_1() -> None:
    ctx = current_context().distributed_training_context
    if ctx.rank == 1:
        raise ValueError("the loss is not a number")
    if ctx.platform == "mpi":
        from mpi4py import MPI

        MPI.COMM_WORLD.Barrier()
    threading.Event().wait()


@task(task_config=CONFIG)
def return_early_on_rank_1() -> None:
    import torch

    ctx = current_context().distributed_training_context
    ctx.init_process_group()
    for _ in range(2 - ctx.rank):
        torch.distributed.barrier()


@task(task_config=CONFIG)
def save() -> FlyteFile:
    path = Path(current_context().working_directory, f"{record_place().rank}.txt")
    path.write_text(f"from {socket.gethostname()}")
    return FlyteFile(str(path))


@task
def keep_number(value: float) -> None:
    record("result", value=value)


@task
def keep_text(value: str) -> None:
    record("result", value=value)


@task
def keep_file(value: FlyteFile) -> None:
    record("result", value=Path(value).read_text())


@workflow
def training() -> None:
    keep_number(value=train())


@workflow
def drawing() -> None:
    keep_text(value=draw())


@workflow
def saving() -> None:
    keep_file(value=save())
