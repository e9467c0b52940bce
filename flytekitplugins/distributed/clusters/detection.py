"""Detects the cluster by trying each platform in order.

The innermost launcher determines the ranks, and the platform around it determines the hosts.
"""

import os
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
    sagemaker_job,
    shapes,
    skypilot,
    slurm,
    tf_config,
    torchrun,
    unknown_launchers,
    vertex,
)
from .variables import Env, excerpt, quoted, text

OVERRIDE = "FLYTE_DISTRIBUTED_PLATFORM"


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
        # The search goes on, since a platform that started no peers may contain a launcher that did.
        if found and (found.warnings or not alone):
            alone = found
    if not alone and text(env, "SLURM_JOB_ID"):
        alone = shapes.local(*quoted(env, "SLURM_JOB_ID"), "this is a Slurm job, but srun has started no peers")
    alone = alone or shapes.local()
    return replace(alone, warnings=alone.warnings or unknown_launchers.warnings(env))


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
        return sagemaker_job.detect(env, wait=False) or slurm.detect(env) or vertex.detect(env)
    return None


def _with_hosts(ranks: Placement, site: Placement | None) -> Placement:
    if not site:
        return ranks
    # The launcher numbers the hosts in its own way, so the platform's host list is used only if the two agree.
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
        return sagemaker_job.under_mpi(ranks, site, env)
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
    "testing": sagemaker_job.detect_testing,
    # Philly, AMLK8S and Azure ML start ranks with MPI, so they precede "mpi". The first two may also have Azure ML's
    # variables.
    "philly": philly.detect,
    "amlk8s": amlk8s.detect,
    "azureml": azureml.detect,
    "mpi": _mpi,
    "env": _plain,
    "slurm": slurm.detect,
    "sagemaker": sagemaker_job.detect,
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
