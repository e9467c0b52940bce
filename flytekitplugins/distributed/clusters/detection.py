"""Detects the cluster by trying each platform in order.

The innermost launcher determines the ranks, and the platform around it determines the hosts. This module also warns of
launchers that it does not support, and removes a launcher's variables from the environment of the plugin's own ranks.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ..errors import ClusterError
from ..placement import Placement
from . import (
    amlk8s,
    aws_batch,
    azureml,
    jobset,
    kubeflow,
    lsf,
    mpi_launchers,
    pbs,
    philly,
    sagemaker,
    shapes,
    skypilot,
    slurm,
    tf_config,
    torchrun,
    vertex,
)
from .variables import Env, excerpt, quoted, text

OVERRIDE = "FLYTE_DISTRIBUTED_PLATFORM"

#: Maps each launcher's variable for a process's index (from 0) to its variable for the count, if it has one.
_NUMBERINGS = {
    "RANK": "WORLD_SIZE",
    "LOCAL_RANK": "LOCAL_WORLD_SIZE",
    "NODE_RANK": None,
    "PET_NODE_RANK": "PET_NNODES",
    "HOROVOD_RANK": "HOROVOD_SIZE",
    "OMPI_COMM_WORLD_RANK": None,
    "MV2_COMM_WORLD_RANK": None,
    "PMI_RANK": None,
    "PMI_ID": None,  # MPICH's mpiexec sets PMI_ID with -pmi-port.
    "PMIX_RANK": None,
    "SLURM_PROCID": None,
    "FLUX_TASK_RANK": "FLUX_JOB_SIZE",
    "ALPS_APP_PE": None,  # Cray's aprun sets ALPS_APP_PE.
    "_CONDOR_PROCNO": "_CONDOR_NPROCS",  # HTCondor's parallel universe sets these two variables.
    "PALS_RANKID": "PALS_LOCAL_SIZE",
    "PBS_VNODENUM": None,
    "JSM_NAMESPACE_RANK": "JSM_NAMESPACE_SIZE",
    "SKYPILOT_NODE_RANK": "SKYPILOT_NUM_NODES",
    "JOB_COMPLETION_INDEX": None,  # A Kubernetes Indexed Job or JobSet sets JOB_COMPLETION_INDEX.
    "LWS_WORKER_INDEX": "LWS_GROUP_SIZE",  # A Kubernetes LeaderWorkerSet sets the LWS variables.
    "AWS_BATCH_JOB_NODE_INDEX": None,
    "AZ_BATCHAI_TASK_INDEX": None,
}

# Matches only variables that identify a process. Settings such as OMPI_MCA_btl, PMIX_MCA_*, I_MPI_*, MV2_USE_CUDA and
# SLURM_JOB_ID are passed on to the ranks.
_LAUNCHER = re.compile(
    "|".join(
        (
            r"(LOCAL_|GROUP_|NODE_|ROLE_|CROSS_)?RANK|(LOCAL_|GROUP_|ROLE_)?WORLD_SIZE|(LOCAL|CROSS)_SIZE|ROLE_NAME",
            r"MASTER_(ADDR|PORT)|PET_.*|TORCHELASTIC_.*|TF_CONFIG",
            r"OMPI_(COMM_WORLD_.*|UNIVERSE_SIZE|WORLD_.*|APP_CTX_NUM_PROCS|NUM_APP_CTX|FIRST_RANKS|FILE_LOCATION)",
            r"OMPI_MCA_(ess.*|pmix|num_procs|initial_wdir|orte_(ess_.*|.*_uri|launch|num_nodes|app_num|.*_session_dir))",
            r"PMI_.*|PMIX_(?!MCA_|INSTALL_PREFIX).*|PRTE_LAUNCHED|MPI_LOCAL(RANKID|NRANKS)|MV2_COMM_WORLD_.*",
            r"SLURM_(PROCID|LOCALID|NODEID|GTIDS|NTASKS|NPROCS|NTASKS_PER_NODE|STEPID|STEP_(?!GPUS).*)",
            r"PALS_(RANKID|NODEID|LOCAL_RANKID|LOCAL_SIZE|APID|APINFO)|PBS_(NODENUM|VNODENUM|TASKNUM)",
            r"JSM_NAMESPACE_.*|LSF_PM_TASKID|SKYPILOT_NODE_RANK",
            OVERRIDE,
        )
    )
)


def detect(env: Env | None = None) -> Placement:
    """Returns this process's placement in its cluster, from environment variables and files alone."""
    env = os.environ if env is None else env
    if name := text(env, OVERRIDE):
        named = _only(name.lower(), env)
        return replace(named, evidence=quoted(env, OVERRIDE) + named.evidence)
    env = slurm.without_hook_in_shell(env)
    alone = None
    for platform in ORDER.values():
        found = platform(env)
        if found and found.role != "local":
            return found
        # This platform was detected, but it started no other processes. Keep looking, since a launcher that runs inside
        # it may have.
        if found and (found.warnings or not alone):
            alone = found
    if not alone and text(env, "SLURM_JOB_ID"):
        alone = shapes.local(*quoted(env, "SLURM_JOB_ID"), "this is a Slurm job, but srun has started no peers")
    alone = alone or shapes.local()
    return replace(alone, warnings=alone.warnings or warnings(env))


def choose_role(placement: Placement, fewest_hosts: int, most_hosts: int) -> Placement:
    """Decides whether a Slurm task that is alone on its node and has ``RANK`` and ``LOCAL_RANK`` is a host or a rank.

    The process is a host if the Slurm step has as many nodes as the Flyte task asks for. Otherwise it is a rank.
    """
    if placement.may_be_rank and not fewest_hosts <= (placement.nnodes or 1) <= most_hosts:
        return replace(placement, role="rank")
    return placement


def _only(name: str, env: Env) -> Placement:
    if name == "local":
        return shapes.local()
    if name not in ORDER:
        raise ClusterError(f"{OVERRIDE} is {excerpt(name)}. Unset it, or use one of: local, {', '.join(ORDER)}.")
    if not (found := ORDER[name](env)):
        raise ClusterError(
            f"{OVERRIDE}={name}, but this process has none of the variables or files that {name} gives its "
            "processes. Start it there, or unset the variable."
        )
    return found


def _site(env: Env) -> Placement | None:
    """Returns the placement from the platform around a launcher (SageMaker, Slurm or Vertex AI), if there is one.

    The launcher already gives the ranks, so a missing or unreadable platform config is ignored and not waited for.
    """
    with suppress(ClusterError):
        return sagemaker.detect(env, wait=False) or slurm.detect(env) or vertex.detect(env)
    return None


def _with_hosts(ranks: Placement, site: Placement | None) -> Placement:
    if not site:
        return ranks
    # A launcher may number the hosts differently from the platform. The platform's host list is therefore used only if
    # both give the same number of hosts and the same index for this host.
    agree = (site.nnodes, site.node_rank) == (ranks.nnodes, ranks.node_rank)
    return replace(
        ranks,
        current_host=site.current_host,
        hosts=(site.current_host,) if ranks.nnodes == 1 else site.hosts if agree else (),
        network_interface_name=site.network_interface_name,
        instance_type=site.instance_type,
        job_id=ranks.job_id or site.job_id,
        evidence=tuple(dict.fromkeys(ranks.evidence + site.evidence)),
    )


def _same_process(ranks: Placement, site: Placement | None) -> bool:
    """Returns whether a launcher's rank variables only repeat srun's, as those of Slurm's PMI or enroot's hook do."""
    if not site or site.platform != "slurm":
        return False
    return (site.rank, site.world_size) == (ranks.rank, ranks.world_size)


def _torchrun(env: Env) -> Placement | None:
    ranks = torchrun.detect(env)
    return ranks and _with_hosts(ranks, _site(env))


def _mpi(env: Env) -> Placement | None:
    if not (ranks := mpi_launchers.detect(env)):
        return None
    site = _site(env)
    if site and site.platform == "sagemaker":
        return sagemaker.under_mpi(ranks, site, env)
    from_srun = not text(env, "OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID") and _same_process(ranks, site)
    return site if from_srun else ranks


def _plain(env: Env) -> Placement | None:
    if not (ranks := torchrun.detect_plain(env)):
        return None
    site = _site(env)
    # With FLYTE_DISTRIBUTED_PLATFORM=env, each Slurm task is a rank, even where there is only one task per node.
    if site and _same_process(ranks, site) and (site.role == "rank" or not text(env, OVERRIDE)):
        return replace(site, may_be_rank=site.role == "host")
    return _with_hosts(ranks, site)


ORDER: dict[str, Callable[[Env], Placement | None]] = {
    "torchrun": _torchrun,
    "testing": sagemaker.detect_testing,
    # Philly, AMLK8S and Azure ML start ranks with MPI, so they precede "mpi". The first two may also have Azure ML's
    # variables.
    "philly": philly.detect,
    "amlk8s": amlk8s.detect,
    "azureml": azureml.detect,
    "mpi": _mpi,
    "env": _plain,
    "slurm": slurm.detect,
    "sagemaker": sagemaker.detect,
    # Vertex AI precedes Kubeflow and TF_CONFIG, since it sets their variables too.
    "vertex": vertex.detect,
    "kubeflow": kubeflow.detect,
    "jobset": jobset.detect,
    "tf_config": tf_config.detect,
    "aws_batch": aws_batch.detect,
    # PBS, LSF and SkyPilot come last: their job scripts often set torch's variables, which then take precedence.
    "pbs": pbs.detect,
    "lsf": lsf.detect,
    "skypilot": skypilot.detect,
}


def warnings(env: Env) -> tuple[str, ...]:
    """Returns a warning if the variables suggest that this local run is one of several launched copies.

    It is not an error, since the independent elements of an array job have the same variables.
    """
    names = ["LSF_PM_TASKID"] if _exceeds(env, "LSF_PM_TASKID", 1) else []
    for index, count in _NUMBERINGS.items():
        if _exceeds(env, index, 0) or (count and text(env, index) and _exceeds(env, count, 1)):
            names += [index, count] if count else [index]
    if not names:
        return ()
    return (
        f"A launcher seems to have started several copies of this command ({', '.join(quoted(env, *names))}), but its "
        "variables do not describe a whole job, so each copy is on its own. To make them one job, give "
        "every copy RANK, WORLD_SIZE and MASTER_ADDR, and also LOCAL_RANK if each copy is a rank and not a host. If "
        "they are meant to be separate, set FLYTE_DISTRIBUTED_PLATFORM=local.",
    )


def _exceeds(env: Env, name: str, limit: int) -> bool:
    """Returns whether a variable is a whole number above ``limit``. Values such as LOCAL_RANK=-1 do not count."""
    value = text(env, name) or ""
    return bool(re.fullmatch(r"[0-9]{1,18}", value)) and int(value) > limit


def without_launcher(env: Env) -> dict[str, str]:
    """Returns a copy of ``env`` without the variables by which a launcher identifies a process and its job."""
    return {name: value for name, value in env.items() if not _LAUNCHER.fullmatch(name)}
