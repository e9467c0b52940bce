"""Registered tasks that import no framework, which keeps their pods cheap."""

import atexit
import os
import socket
import time
from pathlib import Path

from flytekit import current_context, dynamic, map_task, task, workflow

from flytekitplugins.distributed import Distributed
from flytekitplugins.distributed.limits import LIMITS

# Rank 5's exit handler outlasts this, and mpirun must not be killed under it.
LIMITS.mpirun_exit = 0

TWO_BY_TWO = Distributed(nnodes=2, nproc_per_node=2, output_rank="all")
#: Many training scripts read these when they are imported.
RANK, WORLD_SIZE = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")


def place() -> str:
    return f"{RANK}/{WORLD_SIZE} on {current_context().distributed_training_context.current_host}"


@task(task_config=TWO_BY_TWO)
def places() -> list[str]:
    return [place()]


@task(task_config=Distributed(nproc_per_node=int(os.environ.get("RANKS_AT_REGISTRATION", 1)), output_rank="all"))
def places_on_one_host() -> list[str]:
    return [place()]


@task(task_config=TWO_BY_TWO)
def places_after(gate: str) -> list[str]:
    print("at the gate")
    while not Path(gate).exists():
        time.sleep(0.05)
    return [place()]


@task(task_config=Distributed(nnodes=2, join_timeout=3))
def impatient() -> None:
    pass


@task(task_config=Distributed(nnodes=2, nproc_per_node=2))
def last_rank_fails_after(gate: str) -> None:
    ctx = current_context().distributed_training_context
    if ctx.rank < ctx.world_size - 1:
        print(f"rank {ctx.rank} is done")
        return
    while not Path(gate).exists():
        time.sleep(0.05)
    raise ValueError("too late")


@task(task_config=Distributed(nnodes=2, max_restarts=1))
def fails_once() -> int:
    ctx = current_context().distributed_training_context
    if ctx.rank == 1 and ctx.restart_count == 0:
        raise ValueError("only the first time")
    return ctx.restart_count


@task(task_config=Distributed(nnodes=2))
def times_hosts(number: int) -> int:
    return number * current_context().distributed_training_context.nnodes


@workflow
def mapped(numbers: list[int]) -> list[int]:
    return map_task(times_hosts)(number=numbers)


@dynamic
def chosen(number: int) -> int:
    return times_hosts(number=number)


@task(task_config=Distributed(nnodes=3, nproc_per_node=2, framework="mpi", max_restarts=1, output_rank="all"))
def mpi_places() -> list[str]:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if world.rank == 5 and current_context().distributed_training_context.restart_count == 0:
        raise ValueError("only the first time")
    # Host 0's ranks go first. Host 1's go last, since the end of its sshd would end mpirun.
    if seconds := {3: 5, 5: 2}.get(world.rank):
        atexit.register(lambda: time.sleep(seconds) or print("the exit handler has ended"))
        atexit.register(MPI.Finalize)  # It runs first, so that the other ranks can exit.
    return [f"{world.rank}/{world.allreduce(1)} is {place()}, {socket.gethostname()}, with {os.environ['OWN']}"]
