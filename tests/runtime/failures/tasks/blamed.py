"""Tasks in which rank 1 meets an error of torch's."""

import builtins
import os
import sys
import time
from datetime import timedelta

import torch
from flytekit import task

from flytekitplugins.distributed import Distributed, get_context
from tests.runtime.failures.gpu_errors import ERRORS


def raise_on_a_gpu(error):
    classes = {**vars(builtins), **vars(torch), **vars(torch.distributed)}
    raise classes[error.how](error.text)


@task(task_config=Distributed(nproc_per_node=2))
def fails_on_a_gpu(name: str) -> None:
    if get_context().rank == 0:
        time.sleep(3600)  # NCCL's peers notice nothing when a rank fails.
    if ERRORS[name].how == "abort":
        sys.stderr.write(ERRORS[name].text)
        os.abort()
    raise_on_a_gpu(ERRORS[name])


@task(task_config=Distributed(nproc_per_node=2))
def uses_a_store(port: int) -> None:
    ctx = get_context()
    ctx.init_process_group()
    if ctx.rank == 1:
        store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, timeout=timedelta(seconds=1))
        store.get("a key that no one sets")
    torch.distributed.barrier()


@task(task_config=Distributed(nproc_per_node=2))
def loads_a_bad_batch() -> None:
    if get_context().rank == 1:
        next(iter(torch.utils.data.DataLoader([{}], num_workers=1, collate_fn=lambda rows: rows[0]["label"])))
