"""Tasks that ask for GPUs. The rig's hosts have a script for nvidia-smi, and a stand-in for torch."""

import os
import sys

from flytekit import Resources, task

from flytekitplugins.distributed import Distributed, get_context


def train() -> int:
    ctx = get_context()
    ctx.init_process_group()
    del sys.modules["torch"]  # flytekit would look for tensors among the outputs.
    if error := os.environ.get("CUDA_SAYS"):
        raise RuntimeError(f"CUDA error: {error}")
    return ctx.world_size


@task(task_config=Distributed(nnodes=2), limits=Resources(gpu="2"))
def asks_for_two() -> int:
    return train()


@task(task_config=Distributed(nnodes=2), pod_template_name="with-gpus")
def leaves_it_to_the_cluster() -> int:
    return train()
