"""Tasks that fail in a chosen way on a chosen rank, while their peers sit in a real collective.

With WITHOUT_TORCH set the peers only wait, which halves the cost of a command or a pod.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

from flytekit import current_context, task
from flytekit.exceptions.user import FlyteRecoverableException

from flytekitplugins.distributed import Distributed

torch = None
if not os.environ.get("WITHOUT_TORCH"):
    import torch


class Flaky(FlyteRecoverableException):
    pass


class Unpicklable(Exception):
    def __init__(self, what, *, lock):
        super().__init__(f"cannot hold {what}")
        self.lock = lock


def sleep_for_ever():
    time.sleep(3600)


def misbehave(how):
    match how:
        case "exception":
            raise ValueError("the loss is not a number")
        case "recoverable":
            raise FlyteRecoverableException("the data is not there yet")
        case "recoverable subclass":
            raise Flaky("the data is not there yet")
        case "unpicklable":
            raise Unpicklable("a lock", lock=threading.Lock())
        case "cleanup first" | "slow cleanup first":
            try:
                raise ValueError("the loss is not a number")
            finally:
                torch.distributed.destroy_process_group()
                time.sleep(0.5 if how == "cleanup first" else 3600)
        case "late":
            time.sleep(0.5)
            raise ValueError("the loss is not a number")
        case "sigkill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "segfault":
            ctypes.string_at(0)
        case "sys.exit":
            sys.exit(0)
        case "os._exit":
            os._exit(0)
        case "hang":
            sleep_for_ever()
        case "hang in native code":
            lock = ctypes.create_string_buffer(64)
            for _ in range(2):
                ctypes.PyDLL(None).pthread_mutex_lock(lock)
        case "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)


def take_part(folder):
    """Join the group, and leave a daemon and the ids of both in ``folder``."""
    ctx = current_context().distributed_training_context
    daemon = subprocess.check_output(["setsid", "sh", "-c", "sleep 3600 >/dev/null 2>&1 & echo $!"], text=True)
    if torch:
        ctx.init_process_group()
        torch.distributed.barrier()
    Path(folder, f"pids-{ctx.rank}").write_text(f"{os.getpid()} {daemon}")
    while sum(bool(file.read_text()) for file in Path(folder).glob("pids-*")) < ctx.world_size:
        time.sleep(0.02)
    return ctx


def fail(how, rank, folder):
    ctx = take_part(folder)
    ctx.report()
    if ctx.rank == rank:
        misbehave(how)
    if how != "late" and (how, ctx.rank) != ("early return", rank):
        torch.distributed.all_reduce(torch.ones(1)) if torch else sleep_for_ever()
    return 1


@task(task_config=Distributed(nnodes=2, nproc_per_node=1))
def fails(how: str, rank: int, folder: str) -> int:
    return fail(how, rank, folder)


@task(task_config=Distributed(nnodes=2, nproc_per_node=1, hang_timeout=2))
def hangs(how: str, rank: int, folder: str) -> int:
    return fail(how, rank, folder)


@task(task_config=Distributed(nnodes=2, nproc_per_node=2, max_restarts=1, grace_period=60))
def stops(folder: str, finish_at: int) -> int:
    """Counts steps until it is stopped, saves, and returns the half-done count. With a checkpoint it goes on."""
    signal.signal(signal.SIGTERM, lambda *_: Path(folder, f"handled-{os.environ['RANK']}").touch())
    ctx = take_part(folder)
    checkpoint = ctx.load_checkpoint()
    if checkpoint:
        assert {file.name: file.read_text() for file in checkpoint.path.iterdir()} == {
            str(rank): str(checkpoint.step) for rank in range(4)
        }
        return checkpoint.step + finish_at
    print("training")
    step = 0
    while not ctx.should_stop():
        step += 1
        time.sleep(0.002 * (1 + ctx.rank))  # No collective: the ranks drift apart.
    with ctx.save_checkpoint(step) as saving:
        (saving / str(ctx.rank)).write_text(str(step))
    Path(folder, f"stopped-{ctx.rank}").write_text(str(step))
    return step


@task(task_config=Distributed(nnodes=2, nproc_per_node=2, grace_period=1, host_timeout=6))
def trains_for_ever(folder: str) -> None:
    ctx = take_part(folder)
    print("training")
    while True:
        if torch:
            torch.distributed.all_reduce(torch.ones(1))
        Path(folder, f"stepped-{ctx.rank}").touch()
        time.sleep(0.1)


@task(task_config=Distributed(nnodes=2, nproc_per_node=1))
def succeeds() -> int:
    return 1


@task(task_config=Distributed(nnodes=2, nproc_per_node=1))
def loses_a_supervisor(folder: str) -> None:
    if take_part(folder).rank == 1:
        os.kill(os.getppid(), signal.SIGKILL)
    sleep_for_ever()


@task(task_config=Distributed(nproc_per_node=2))
def times_out_in_a_collective(after_raising: bool) -> None:
    ctx = current_context().distributed_training_context
    ctx.init_process_group()
    torch.distributed.barrier()
    group = torch.distributed.new_group(timeout=timedelta(seconds=3))
    if ctx.rank == 1:
        sleep_for_ever()
    try:
        if after_raising:
            raise ValueError("bad batch")
    finally:
        torch.distributed.all_reduce(torch.ones(1), group=group)


@task(task_config=Distributed(nnodes=2, nproc_per_node=1, max_restarts=2, output_rank="all"))
def recovers(failures: int) -> list[int]:
    ctx = current_context().distributed_training_context
    ctx.init_process_group()
    if ctx.restart_count < failures and ctx.rank != ctx.restart_count % 2:
        raise KeyError(ctx.restart_count)
    torch.distributed.barrier()
    return [ctx.restart_count, int(os.environ["TORCHELASTIC_RESTART_COUNT"])]
