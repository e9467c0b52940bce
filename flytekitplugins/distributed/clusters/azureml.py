"""Detects an Azure ML job, or an Azure Batch pool such as Azure ML runs on."""

from dataclasses import replace

from ..errors import ClusterError
from ..placement import Placement
from . import mpi_launchers, shapes, torchrun
from .variables import Env, endpoint, number, quoted, text

_MASTERS = ("AZ_BATCH_MASTER_NODE", "AZ_BATCHAI_MPI_MASTER_NODE")
_MARKERS = ("AZUREML_RUN_ID", "AZUREML_EXPERIMENT_ID", *_MASTERS, "AZ_BATCH_HOST_LIST", "AZ_BATCH_NODE_LIST")


def detect(env: Env) -> Placement | None:
    if not text(env, *_MARKERS):
        return None
    evidence = quoted(env, *_MARKERS, "AZ_BATCHAI_TASK_INDEX")
    # The port in AZ_BATCH_MASTER_NODE is ignored, since it belongs to the Azure Batch service.
    master = next((endpoint(env[name], name)[0] for name in _MASTERS if text(env, name)), None)
    job_id = text(env, "AZUREML_RUN_ID")
    if ranks := mpi_launchers.detect(env) or torchrun.detect_plain(env):
        found = shapes.with_master(shapes.on_platform(ranks, "azureml", *evidence), env, master, job_id=job_id)
        return replace(found, needs_broadcast=found.master_addr is None)

    listed = (text(env, "AZ_BATCH_HOST_LIST", "AZ_BATCH_NODE_LIST") or "").replace(";", ",")
    hosts = [name.strip() for name in listed.split(",") if name.strip()]
    index = number(env, "AZ_BATCHAI_TASK_INDEX")
    if hosts and index is not None:
        if index >= len(hosts):
            raise ClusterError(
                f"AZ_BATCHAI_TASK_INDEX={index}, but the pool lists {len(hosts)} host(s): {listed}. "
                "Start one process per host, or start the ranks with mpirun."
            )
        current = hosts[index]
        hosts.sort(key=lambda name: name != master)
        found = shapes.host(
            "azureml", node_rank=hosts.index(current), nnodes=len(hosts), hosts=hosts, evidence=evidence
        )
        return shapes.with_master(found, env, master or hosts[0], job_id=job_id)
    if master and not text(env, "RANK"):
        # Azure Batch runs a task's command on the primary node alone, so no peer has been started.
        return replace(shapes.local(*evidence), platform="azureml", master_addr=master)
    return None
