"""Tasks whose module imports torch, which their fork server then preloads."""

import atexit
import multiprocessing
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import psutil
import torch
from flytekit import task

from flytekitplugins.distributed import Distributed, get_context, run_script


@task(task_config=Distributed(nproc_per_node=2))
def threads() -> list[str]:
    return [os.environ["OMP_NUM_THREADS"], str(torch.get_num_threads())]


@task(task_config=Distributed(nnodes=2, nproc_per_node=1))
def all_reduce(value: int) -> int:
    torch.distributed.init_process_group("gloo")
    total = (torch.ones(300, 300) @ torch.ones(300, 300))[0, 0] * value
    torch.distributed.all_reduce(total)
    assert {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}
    return int(total) // 300


@task(task_config=Distributed(nproc_per_node=2))
def uses_workers(folder: str) -> int:
    rank = get_context().rank
    atexit.register(Path(folder, str(rank)).touch)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply_async(time.sleep, [600])  # Leaving the block ends it with SIGTERM.
        time.sleep(0.2)
    for _ in range(10):
        process = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        process.start()
        process.terminate()
        process.join()
    if (child := os.fork()) == 0:
        sys.exit(3)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    return sum(torch.utils.data.DataLoader(range(10), batch_size=2, num_workers=2, collate_fn=lambda rows: sum(rows)))


@task(task_config=Distributed(nproc_per_node=2, output_rank="all"))
def own_store() -> list[str]:
    ctx, port = get_context(), int(os.environ["MASTER_PORT"])
    store = torch.distributed.TCPStore(ctx.master_addr, port, 2, ctx.is_main, timedelta(seconds=60))
    store.set(f"from {ctx.rank}", "hello")
    ctx.init_process_group(store=store)
    return [store.get(f"from {1 - ctx.rank}").decode()]


@task(task_config=Distributed(nproc_per_node=2))
def runs(script: str) -> None:
    run_script(script)
