"""Tasks that go wrong without a framework."""

import os
import sys
import time

from flytekit import task

from flytekitplugins.distributed import Distributed, get_context
from tests.rigs.processes import wait_until


@task(task_config=Distributed(nproc_per_node=2))
def aborts(last_words: str) -> None:
    if get_context().rank == 1:
        time.sleep(3600)
    print(last_words, file=sys.stderr)
    os.abort()


@task(task_config=Distributed(nproc_per_node=2, hang_timeout=1))
def is_slow_before_the_first_report_and_in_a_save() -> int:
    ctx = get_context()
    time.sleep(3)
    if ctx.rank == 1:
        ctx.report(1)
    with ctx.save_checkpoint(1):
        time.sleep(2)
    return 1


@task(task_config=Distributed(nproc_per_node=2, max_restarts=3))
def is_debugged(how: str) -> None:
    import pdb

    breakpoint() if how == "breakpoint" else pdb.set_trace()
    time.sleep(3600)


@task(task_config=Distributed(nnodes=2, nproc_per_node=1))
def fails_by_wrong_clocks(flag: str) -> None:
    rank, real = get_context().rank, time.time
    time.time = lambda: real() + (3600 if rank == 1 else -3600)
    if rank == 1:
        open(flag, "w").close()
        raise ValueError("the first")
    wait_until(lambda: os.path.exists(flag), "rank 1")
    time.sleep(1)
    raise ValueError("a later one")
