"""Detects processes that HPE Cray's ``mpiexec`` (PALS) or ``pbsdsh`` started under PBS Pro, OpenPBS or Torque.

PALS:            PALS_RANKID=0 PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=4 PALS_NODEID=0, and no total
pbsdsh:          PBS_JOBID=1672.mgt1 PBS_NODENUM=1 PBS_TASKNUM=147 PBS_VNODENUM=12; only Torque sets the last
A batch script:  PBS_JOBID=1399.login01 PBS_NODENUM=0 PBS_TASKNUM=1 PBS_VNODENUM=0
"""

from dataclasses import replace

from ..errors import ClusterError
from ..placement import Placement
from . import shapes
from .allocation import LaunchedCopy, place, read_node_file
from .variables import Env, number, quoted, text

_PALS = ("PALS_RANKID", "PALS_NODEID", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE")
_PBSDSH = ("PBS_NODENUM", "PBS_VNODENUM", "PBS_TASKNUM")


def detect(env: Env) -> Placement | None:
    job = quoted(env, "PBS_JOBID", "PBS_NODEFILE")
    if not job:
        return None
    under_pals = bool(text(env, "PALS_RANKID"))
    if not (under_pals or _under_pbsdsh(env)):
        return shapes.local(*job, "this is a PBS job, but neither mpiexec nor pbsdsh has started peers")
    evidence = job + quoted(env, *(_PALS if under_pals else _PBSDSH))
    if not text(env, "PBS_NODEFILE"):
        warning = (
            f"A launcher of PBS started this process ({', '.join(evidence)}), but PBS_NODEFILE is not set, so each "
            "copy is on its own. To make them one job, copy the node file to a folder that all nodes share "
            "and start the command with `env PBS_NODEFILE=COPY`. If they are meant to be separate, set "
            "FLYTE_DISTRIBUTED_PLATFORM=local."
        )
        return replace(shapes.local(*evidence), warnings=(warning,))
    slots = read_node_file(env, "PBS_NODEFILE")
    return place("pbs", env, _pals(env, evidence) if under_pals else _pbsdsh(env, slots, evidence), slots)


def _under_pbsdsh(env: Env) -> bool:
    """Returns whether pbsdsh started this process, as opposed to the batch script, which is task 1 on node 0.

    PBS_TASKNUM is compared as text, since it may be hexadecimal.
    """
    node, task = text(env, "PBS_NODENUM"), text(env, "PBS_TASKNUM") or "1"
    return node is not None and (node != "0" or task.lstrip("0") != "1")


def _pals(env: Env, evidence: tuple[str, ...]) -> LaunchedCopy:
    return LaunchedCopy(
        index=number(env, "PALS_RANKID") or 0,
        # Only some installations of Cray's PALS give the number of processes, and they do so in PMI_SIZE.
        count=number(env, "PMI_SIZE") if text(env, "PMI_RANK") == text(env, "PALS_RANKID") else None,
        node_index=number(env, "PALS_NODEID"),
        local_index=number(env, "PALS_LOCAL_RANKID"),
        local_count=number(env, "PALS_LOCAL_SIZE"),
        job_id=text(env, "PALS_APID", "PBS_JOBID"),
        evidence=evidence,
    )


def _pbsdsh(env: Env, slots: list[str], evidence: tuple[str, ...]) -> LaunchedCopy:
    node, nnodes = number(env, "PBS_NODENUM") or 0, len(set(slots))
    per_host = (number(env, "WORLD_SIZE") or len(slots)) == nnodes
    index = node if per_host else number(env, "PBS_VNODENUM")
    if index is None:
        raise ClusterError(
            f"PBS_NODEFILE={env['PBS_NODEFILE']} has {len(slots)} lines for {nnodes} host(s), and this pbsdsh does not "
            f"number the copies on one host ({', '.join(evidence)}). Ask PBS for mpiprocs=1 and whole nodes, or start "
            f"one copy per host and set WORLD_SIZE={nnodes}."
        )
    return LaunchedCopy(index=index, node_index=node, job_id=text(env, "PBS_JOBID"), evidence=evidence)
