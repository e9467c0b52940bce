"""Tasks whose module imports no framework, so that their ranks are cheap."""

import os

import psutil
from flytekit import task

from flytekitplugins.distributed import Distributed, get_context, run_script

PLACE_AT_IMPORT = f"{os.environ.get('RANK')}/{os.environ.get('WORLD_SIZE')}"


@task(task_config=Distributed(nproc_per_node=2, output_rank="all"))
def places_at_import() -> list[str]:
    return [PLACE_AT_IMPORT]


@task(task_config=Distributed(nproc_per_node=2, output_rank="all"))
def environments() -> list[dict[str, str]]:
    return [{**os.environ, "cwd": os.getcwd()}]


@task(task_config=Distributed(nproc_per_node=2))
def command_of_rank() -> str:
    return f"{' '.join(psutil.Process().cmdline())} {os.environ.get('EXTRACT_GRAPHS')}"


@task(task_config=Distributed(nnodes=16, nproc_per_node=8))
def shape() -> str:
    ctx = get_context()
    return f"{ctx.nnodes}x{ctx.local_world_size}"


@task(task_config=Distributed(nproc_per_node=2))
def reporting_logs() -> int:
    for step in range(3):
        get_context().report(step, loss=0.5, grad_norm=None, phase="warm-up")
    return 1


@task(task_config=Distributed(nproc_per_node=2))
def sets_threads_and_imports_torch() -> int:
    if get_context().rank != 0:
        return 0
    os.environ["OMP_NUM_THREADS"] = "2"
    import torch

    return torch.get_num_threads()


@task(task_config=Distributed(nnodes=2, nproc_per_node=8, max_restarts=3))
def refuses(words: str, folder: str) -> None:
    open(os.path.join(folder, f"round-{get_context().restart_count}"), "w").close()
    raise ValueError(words)


@task(task_config=Distributed(nproc_per_node=1))
def runs(script: str) -> None:
    run_script(script)
