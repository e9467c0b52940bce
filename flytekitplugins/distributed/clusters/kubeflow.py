"""Detects a Kubeflow PyTorchJob, or any platform that sets ``RANK``, ``WORLD_SIZE`` and ``MASTER_ADDR`` per host.

Elastic form:        PET_NNODES=2:2 PET_RDZV_ENDPOINT=J-worker-0:23456, on the pods J-worker-0 and J-worker-1
Master/worker form:  RANK=1 WORLD_SIZE=2 MASTER_ADDR=J-master-0 MASTER_PORT=23456, on J-master-0 and J-worker-0
"""

import re
import socket
from dataclasses import replace

from ..errors import ClusterError
from ..placement import Placement
from . import shapes
from .nodelist import MAX_HOSTS
from .variables import Env, endpoint, excerpt, number, port, quoted, text

_POD_NAMES = ("_F_WN", "FLYTE_INTERNAL_WORKER_NAME")
_OPERATOR_PORT = 23456


def detect(env: Env) -> Placement | None:
    master = text(env, "MASTER_ADDR", "PET_MASTER_ADDR")
    if master and text(env, "PET_NODE_RANK", "RANK") and text(env, "PET_NNODES", "WORLD_SIZE"):
        return _master_and_workers(env, master)
    if text(env, "PET_NNODES") and text(env, "PET_RDZV_ENDPOINT"):
        return _elastic(env)
    return None


def fit(placement: Placement, nnodes: int, nproc_per_node: int) -> Placement:
    """Corrects the number of hosts if it was read from a ``WORLD_SIZE`` that counts ranks rather than hosts."""
    counts_ranks = placement.nnodes_may_count_ranks and placement.nnodes == nnodes * nproc_per_node
    if counts_ranks and (placement.node_rank or 0) < nnodes:
        return replace(placement, nnodes=nnodes, world_size=nnodes, hosts=placement.hosts[:nnodes])
    return placement


def pod_names(placement: Placement, count: int) -> tuple[str, ...]:
    """Returns the names of an elastic PyTorchJob's first ``count`` worker pods, or nothing on other platforms."""
    job, marker, domain = (placement.master_addr or "").rpartition("-worker-0")
    is_operators = placement.platform == "kubeflow" and marker and job == placement.job_id
    return tuple(f"{job}-worker-{index}{domain}" for index in range(count)) if is_operators else ()


def _elastic(env: Env) -> Placement:
    nnodes = _fixed_count(env)
    master, given_port = endpoint(env["PET_RDZV_ENDPOINT"], "PET_RDZV_ENDPOINT")
    job, marker, domain = master.rpartition("-worker-0")
    named = bool(marker) and domain[:1] in ("", ".")
    node_rank = _pod_index(env, job if named else None)
    if node_rank is None and nnodes == 1:
        node_rank = 0
    evidence = quoted(env, "PET_NNODES", "PET_RDZV_ENDPOINT", "PET_NODE_RANK", *_POD_NAMES)
    if nnodes is not None:
        if node_rank is None:
            raise ClusterError(
                f"This pod is one of {nnodes} that meet at {master}, but neither _F_WN nor its hostname "
                f"({socket.gethostname()}) says which. Turn hostNetwork off, use Flyte 1.14 or later, or set "
                "PET_NODE_RANK."
            )
        _check_member(node_rank, nnodes, evidence)
    hosts = [f"{job}-worker-{index}{domain}" for index in range(nnodes or 0)] if named else []
    found = shapes.host("kubeflow", node_rank=node_rank, nnodes=nnodes, hosts=hosts, evidence=evidence)
    if named and node_rank is not None:
        found = replace(found, current_host=f"{job}-worker-{node_rank}{domain}")
    # The operator sets no MASTER_* in an elastic job. Any such variable comes from the image, and is ignored.
    job_id = job if named else text(env, "PET_RDZV_ID")
    return shapes.with_master(found, {}, master, given_port or _OPERATOR_PORT, job_id=job_id)


def _master_and_workers(env: Env, master: str) -> Placement:
    evidence = quoted(env, "PET_NNODES", "PET_NODE_RANK", "RANK", "WORLD_SIZE", "PET_MASTER_ADDR")
    node_rank = number(env, "PET_NODE_RANK", "RANK") or 0
    # WORLD_SIZE counts pods under old operators and processes under new ones, which also set PET_NNODES.
    world_size = number(env, "WORLD_SIZE")
    counted = bool(text(env, "PET_NNODES"))
    nnodes = _fixed_count(env) if counted else world_size
    if nnodes is not None:
        _check_member(node_rank, nnodes, evidence)
        if world_size and world_size % nnodes:
            raise ClusterError(
                f"PET_NNODES={env['PET_NNODES']} does not fit WORLD_SIZE={world_size}. An elastic policy counts "
                "workers only: remove the master replica, or make the policy count every pod."
            )
    job, marker, domain = master.rpartition("-master-0")
    named = bool(marker) and domain[:1] in ("", ".")
    hosts = [master, *(f"{job}-worker-{index}{domain}" for index in range(nnodes - 1))] if named and nnodes else []
    found = shapes.host("kubeflow", node_rank=node_rank, nnodes=nnodes, hosts=hosts, evidence=evidence)
    found = replace(found, nnodes_may_count_ranks=not counted)
    return shapes.with_master(found, env, master, port(env, "PET_MASTER_PORT"), job_id=job if named else None)


def _fixed_count(env: Env) -> int | None:
    """Returns ``PET_NNODES`` as a number of pods, or ``None`` if it is a range."""
    value = env["PET_NNODES"].strip()
    match = re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", value)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise ClusterError(f"PET_NNODES must be a number of hosts or a range such as 2:4, but it is {excerpt(value)}.")
    return int(match[1]) if int(match[1]) == int(match[2] or match[1]) else None


def _pod_index(env: Env, job: str | None) -> int | None:
    if match := re.fullmatch(r".*-worker-([0-9]{1,9})", text(env, *_POD_NAMES) or ""):
        return int(match[1])
    # With hostNetwork, the pod has the machine's hostname, which may happen to end in "-worker-3". So an index is read
    # from the hostname only if that begins with the PyTorchJob's name.
    for name in (socket.gethostname(), text(env, "HOSTNAME") or ""):
        if job and (match := re.fullmatch(rf"{re.escape(job)}-worker-([0-9]{{1,9}})(\..*)?", name)):
            return int(match[1])
    return number(env, "PET_NODE_RANK")


def _check_member(node_rank: int, nnodes: int, evidence: tuple[str, ...]) -> None:
    if nnodes > MAX_HOSTS:
        raise ClusterError(f"A job cannot have more than {MAX_HOSTS:,} hosts ({', '.join(evidence)}).")
    if node_rank >= nnodes:
        raise ClusterError(
            f"This is host {node_rank}, so the job has at least {node_rank + 1} pods, but it counts {nnodes} "
            f"({', '.join(evidence)}). Make the job's replicas and its count of hosts agree."
        )
