"""Detects torchrun, and launchers that set only torch's ``env://`` variables."""

from dataclasses import replace

from ..errors import ClusterError
from ..placement import Placement
from . import shapes
from .variables import Env, number, position, quoted, text


def detect(env: Env) -> Placement | None:
    run_id = text(env, "TORCHELASTIC_RUN_ID")
    found = _read(env, "torchrun") if run_id else None
    if not found:
        return None
    if not found.master_addr:
        raise ClusterError(
            f"TORCHELASTIC_RUN_ID={run_id} says that torchrun started this process, but MASTER_ADDR is not set. "
            "Pass torchrun's environment on unchanged, or set FLYTE_DISTRIBUTED_PLATFORM=local."
        )
    return replace(
        found,
        # The run id "none" is torchrun's default, so it does not identify a job.
        job_id=None if run_id == "none" else run_id,
        restart_count=number(env, "TORCHELASTIC_RESTART_COUNT") or 0,
        evidence=quoted(env, "TORCHELASTIC_RUN_ID") + found.evidence,
    )


def detect_plain(env: Env) -> Placement | None:
    """Detects a rank from torch's ``env://`` variables, as DeepSpeed's launcher, Azure ML or a shell loop set them.

    ``LOCAL_RANK`` is required, since without it ``RANK`` is taken to number hosts.
    """
    return _read(env, "env") if text(env, "LOCAL_RANK") and text(env, "MASTER_ADDR") else None


def _read(env: Env, platform: str) -> Placement | None:
    world = position(env, "RANK", "WORLD_SIZE")
    if not world:
        return None
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "NODE_RANK")
    on_host = position(env, "LOCAL_RANK", "LOCAL_WORLD_SIZE") or position(env, "LOCAL_RANK", "LOCAL_SIZE")
    found = shapes.rank(platform, world, on_host, evidence=quoted(env, *names))
    if found.nnodes is None:
        node = position(env, "GROUP_RANK", "GROUP_WORLD_SIZE")
        node_rank, nnodes = node or (number(env, "GROUP_RANK", "NODE_RANK"), None)
        found = replace(found, node_rank=node_rank, nnodes=nnodes, local_rank=number(env, "LOCAL_RANK"))
    return shapes.with_master(found, env, None)
