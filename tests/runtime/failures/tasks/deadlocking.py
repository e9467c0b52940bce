"""Jobs whose ranks disagree about their collectives, and healthy ones that only look as if they did."""

import atexit
import ctypes
import gc
import os
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from flytekit import task

from flytekitplugins.distributed import Distributed, get_context


def join():
    atexit.register(os._exit, 0)  # Taking torch's modules apart would be most of a rank's time.
    ctx = get_context()
    ctx.init_process_group()
    return ctx


def go_astray(how, group):
    """Called in place of one all_reduce of 8 numbers. Returns whether the rank goes on training."""
    match how:
        case "returns":
            return False
        case "destroys its group and returns":
            dist.destroy_process_group()
            return False
        case "saves":
            with get_context().save_checkpoint(1):
                pass
        case "broadcasts":
            dist.broadcast(torch.ones(8), get_context().rank, group=group)
        case "enters a barrier":
            dist.barrier(group=group)
        case "reduces more":
            dist.all_reduce(torch.ones(800), group=group)
        case "reduces once more":
            for _ in range(2):
                dist.all_reduce(torch.ones(8), group=group)
        case "waits late for one more":
            dist.all_reduce(torch.ones(8), group=group)
            dist.all_reduce(torch.ones(8), group=group)
            reducing = dist.all_reduce(torch.ones(8), group=group, async_op=True)
            time.sleep(1)
            reducing.wait()
        case "raises before a barrier":
            try:
                raise ValueError("bad batch")
            finally:
                dist.barrier(group=group)
        case "sleeps":
            time.sleep(3600)
    return True


def train(how, rank, at, group=None):
    ctx = get_context()
    for step in range(at + 2):
        ctx.report(step)
        if (ctx.rank, step) != (rank, at):
            dist.all_reduce(torch.ones(8), group=group)
        elif not go_astray(how, group):
            return


@task(task_config=Distributed(nproc_per_node=2))
def two(how: str, rank: int) -> None:
    join()
    train(how, rank, 3)


@task(task_config=Distributed(nnodes=2, nproc_per_node=2))
def four(how: str, rank: int, subgroup: bool = False) -> None:
    ctx = join()
    group = dist.new_group([1, 2, 3]) if subgroup else None
    while subgroup and ctx.rank == 0:  # The rest of the job is alive and well.
        ctx.report()
        print("still here")
        time.sleep(0.1)
    train(how, rank, 3, group)


@task(task_config=Distributed(nproc_per_node=2))
def has_uneven_batches() -> None:
    ctx = join()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3 + ctx.rank):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()


@task(task_config=Distributed(nproc_per_node=2))
def destroys_its_group_under_a_model() -> None:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    for _ in range(3):
        model(torch.ones(2, 4)).sum().backward()
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()


@task(task_config=Distributed(nproc_per_node=2))
def makes_a_group_per_fold(store: str) -> None:
    ctx = get_context()
    for _ in range(3):
        time.sleep(0.3 + 0.3 * ctx.rank)
        dist.init_process_group("gloo", store, timedelta(seconds=20), ctx.world_size, ctx.rank)
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))(torch.ones(2, 4)).sum().backward()
        gc.collect()
        dist.barrier()
        dist.destroy_process_group()


@task(task_config=Distributed(nproc_per_node=2))
def trains_in_an_except_block() -> None:
    join()
    try:
        raise FileNotFoundError("no cache")
    except FileNotFoundError:
        train("returns", 0, 3)


@task(task_config=Distributed(nproc_per_node=2, hang_timeout=2))
def hangs_in_its_second_group(store: str) -> None:
    ctx = join()
    dist.all_reduce(torch.ones(8))
    dist.destroy_process_group()
    dist.init_process_group("gloo", store, rank=ctx.rank, world_size=2)
    ctx.report()
    dist.broadcast(torch.ones(8), 0) if ctx.rank else time.sleep(3600)


def pass_around_a_ring(ctx):
    sending = dist.isend(torch.ones(2), (ctx.rank + 1) % 4)
    dist.recv(torch.ones(2), (ctx.rank - 1) % 4)
    sending.wait()


@task(task_config=Distributed(nnodes=2, nproc_per_node=2))
def is_healthy(pattern: str, pauses: list[list[float]]) -> int:
    """Each of ``pauses`` is a rank, a step below 4 and the seconds for which that rank sleeps before that step."""
    ctx = join()

    def pause(step):
        time.sleep(sum(seconds for rank, at, seconds in pauses if (rank, at) == (ctx.rank, step)))
        ctx.report(step)

    if pattern == "join":
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        with model.join():
            for step in range(4 + ctx.rank if ctx.rank else 1):
                pause(step)
                model(torch.ones(2, 4)).sum().backward()
        return 1
    if pattern == "a thread outlasts the function":
        reducing = threading.Thread(target=lambda: [(pause(step), dist.barrier()) for step in range(4)])
        reducing.start()
        if ctx.rank not in {rank for rank, _, _ in pauses}:
            reducing.join()
        return 1
    if pattern == "a flag is polled":  # Rank 0 sets it after a save, and the others listen for it all along.
        listening = ctx.rank and dist.broadcast(torch.ones(1), 0, async_op=True)
        for step in range(4):
            pause(step)
            with ctx.save_checkpoint(step):
                pass
        listening.wait() if listening else dist.broadcast(torch.ones(1), 0)
        return 1
    if pattern == "a world per host":
        dist.barrier()  # A rank that destroys its gloo group at once can break a peer's init_process_group().
        dist.destroy_process_group()
        store = dist.FileStore(f"{os.environ['STORES']}/{ctx.node_rank}", 2)
        dist.init_process_group("gloo", store=store, rank=ctx.local_rank, world_size=2)
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])] if pattern == "subgroups" else []
    for step in range(4):
        pause(step)
        match pattern:
            case "subgroups":  # The two pairs do different things, and one may have returned long before the other.
                pair = pairs[ctx.rank // 2]
                dist.all_reduce(torch.ones(8), group=pair) if ctx.rank < 2 else dist.barrier(group=pair)
            case "a world per host":
                dist.all_reduce(torch.ones(8)) if ctx.rank < 2 else dist.barrier()
            case "point to point":
                pass_around_a_ring(ctx)
                dist.all_reduce(torch.ones(8))
            case "rooted":  # A rank can finish these before the others have entered them.
                dist.gather(torch.ones(2), [torch.ones(2) for _ in range(4)] if ctx.rank == 0 else None)
                dist.broadcast(torch.ones(8), step)
            case "uneven":
                dist.all_to_all_single(torch.ones(10), torch.ones(4 * ctx.rank + 4), [1, 2, 3, 4], [ctx.rank + 1] * 4)
            case "saving":
                reducing = dist.all_reduce(torch.ones(8), async_op=True)
                with ctx.save_checkpoint(step):
                    pass
                reducing.wait()
    return 1


HEALTHY = [
    *("join", "subgroups", "point to point", "rooted", "uneven", "saving"),
    *("a thread outlasts the function", "a world per host", "a flag is polled"),
]


@task(task_config=Distributed(nproc_per_node=2))
def enters_from_a_thread(main: str, kind: str) -> int:
    """Rank 0's main thread has gone to a barrier of the plugin's, while another of its threads is still to enter."""
    ctx, total = join(), torch.ones(1)
    if ctx.rank == 1:
        dist.all_reduce(total)
    elif kind == "timer":
        threading.Timer(1.5, dist.all_reduce, [total]).start()
    else:
        threading.Thread(
            target=lambda: (time.sleep(1.5), kind == "idle" or dist.all_reduce(total)), daemon=True
        ).start()
    if main == "saves":
        ctx.save_state(1, {"weights": torch.ones(1)})
    return 1


@task(task_config=Distributed(nproc_per_node=2))
def is_held_in_native_code() -> int:
    ctx = join()
    print("a last sign of life")
    if ctx.rank == 1:
        ctypes.PyDLL(None).system(b"sleep 6")
    return 1


@task(task_config=Distributed(nproc_per_node=2, hang_timeout=2))
def has_no_recorder(how: str) -> None:
    del torch._C._distributed_c10d._dump_fr_trace  # As before torch 2.8.
    join()
    train(how, 0, 3)
