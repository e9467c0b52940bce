"""Rank 3 fails on purpose while the others wait in a collective. See what you are told.

pyflyte run examples/failing.py train --how exception     (or: killed, crash, exit, hang)
"""

import ctypes
import os
import signal
import sys
import time

import torch
from flytekit import task

from flytekitplugins.distributed import Distributed, get_context


def load_batch(how: str) -> None:
    match how:
        case "killed":
            os.kill(os.getpid(), signal.SIGKILL)  # As the kernel does when memory runs out.
        case "crash":
            ctypes.string_at(0)
        case "exit":
            sys.exit(0)
        case "hang":
            time.sleep(3600)
    raise ValueError("batch 7 has no labels")


@task(task_config=Distributed(nnodes=2, nproc_per_node=2, hang_timeout=5))
def train(how: str = "exception") -> None:
    ctx = get_context()
    ctx.init_process_group()
    for step in range(10):
        if ctx.rank == 3 and step == 7:
            load_batch(how)
        torch.distributed.all_reduce(torch.ones(1, device=ctx.device))
        ctx.report(step)
