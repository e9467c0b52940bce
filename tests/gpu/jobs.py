"""Runs the functions of the GPU suite as tasks."""

import pytest
import torch
from flytekit import task

from flytekitplugins.distributed import Distributed, get_context

only_on_a_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
#: On the CPU, a case that needs two GPUs has two ranks and always runs.
on_two_gpus = pytest.mark.gpus(2)
RANKS = [1, pytest.param(2, marks=on_two_gpus)]
needs_the_recorder = pytest.mark.skipif(torch.__version__ < (2, 8), reason="The record of collectives needs torch 2.8.")


def run(function, ranks=1, config=None, **inputs):
    """Runs the function on one host. If it returns a list, the result has every rank's."""
    settings = {"nproc_per_node": ranks, "output_rank": "all", "inputs_may_change": True, **(config or {})}
    return task(function, task_config=Distributed(**settings))(**inputs)


def join(device):
    """Starts the process group, and checks that the rank has the device that its case is for."""
    ctx = get_context()
    ctx.init_process_group()
    assert ctx.device == torch.device("cpu" if device == "cpu" else f"cuda:{ctx.local_rank}")
    return ctx
