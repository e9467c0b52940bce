"""Registered tasks. Only the ranks that need a framework import it, which keeps their pods cheap."""

import atexit
import ctypes
import os
import socket
import time
from pathlib import Path

from flytekit import FlyteDirectory, current_context, dynamic, task
from flytekit.exceptions.user import FlyteRecoverableException

from flytekitplugins.distributed import Distributed

if os.environ.get("IMPORT_GATE"):
    print("importing", flush=True)
    time.sleep(600)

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


@task(task_config=Distributed(nnodes=2, join_timeout=2))
def impatient() -> None:
    pass


class NotYet(FlyteRecoverableException):
    pass


@task(task_config=Distributed(nnodes=2, nproc_per_node=2))
def last_rank_fails_after(gate: str) -> None:
    ctx = current_context().distributed_training_context
    if ctx.rank < ctx.world_size - 1:
        print(f"rank {ctx.rank} is done")
        return
    while not Path(gate).exists():
        time.sleep(0.05)
    raise NotYet("too late")


@task(task_config=Distributed(nnodes=2, max_restarts=1, host_timeout=6))
def fails_once_and_computes(seconds: int) -> int:
    ctx = current_context().distributed_training_context
    if ctx.restart_count:
        ctypes.PyDLL(None).sleep(seconds)  # Holds the interpreter, as a long native call does.
    elif ctx.rank == 1:
        raise ValueError("only the first time")
    return ctx.restart_count


@task(task_config=Distributed(nnodes=2))
def writes_shards(note: str) -> tuple[FlyteDirectory, FlyteDirectory]:
    """The second folder is rank 0's path on all hosts, as Lightning sends it to all ranks. Here ``note`` carries it."""
    rank, own = current_context().distributed_training_context.rank, Path(current_context().working_directory)
    if rank == 0:
        os.symlink(own / "sent", note)
    while not os.path.islink(note):
        time.sleep(0.05)
    folders = own / "model", Path(os.readlink(note))
    for folder in folders:
        folder.mkdir(parents=True)  # It would exist if the hosts shared a disk.
        (folder / f"__{rank}_0.distcp").write_text(f"shard {rank}")
        if rank == 0:
            (folder / ".metadata").write_text("__0_0.distcp __1_0.distcp")
    return FlyteDirectory(str(folders[0])), FlyteDirectory(str(folders[1])) if rank == 0 else None


@task(task_config=Distributed(nnodes=2))
def times_hosts(number: int) -> int:
    return number * current_context().distributed_training_context.nnodes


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
    if seconds := {3: 3, 5: 1}.get(world.rank):
        atexit.register(lambda: time.sleep(seconds) or print("the exit handler has ended"))
        atexit.register(MPI.Finalize)  # It runs first, so that the other ranks can exit.
    return [f"{world.rank}/{world.allreduce(1)} is {place()}, {socket.gethostname()}, with {os.environ['OWN']}"]


@task(task_config=Distributed(nnodes=2, nproc_per_node=1, output_rank="all", hang_timeout=60))
def saves_until(gate: str) -> list[bool]:
    """Needs every control message to arrive once: it saves at each step, and checks what it loads."""
    ctx, step = current_context().distributed_training_context, 0
    while not ctx.should_stop():
        step += 1
        ctx.report(step)
        with ctx.save_checkpoint(step) as folder:
            (folder / str(ctx.rank)).write_text(str(os.path.exists(gate)))
        checkpoint = ctx.load_checkpoint()
        assert checkpoint.step == step
        if (checkpoint.path / "0").read_text() == "True":
            break
        print(f"loaded step {step}")
        time.sleep(0.1)
    return [step > 1]


@task(task_config=Distributed(nproc_per_node=1))
def lingers() -> int:
    atexit.register(lambda: (print("lingering"), time.sleep(600)))
    return 1


@task(task_config=Distributed(nnodes=2, nproc_per_node=1))
def sum_of_ranks() -> int:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    return int(total)


@task(task_config=Distributed(nnodes=os.environ.get("ELASTIC_SIZES", "1:2"), nproc_per_node=1, max_restarts=1))
def take_steps(sizes: list[int]) -> list[str]:
    """Each step waits until the job has that many ranks, and is taken once."""
    import torch
    import torch.distributed as dist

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
