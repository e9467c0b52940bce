"""Warns when an unsupported launcher seems to have started several copies of the command, which would run alone."""

import re

from .variables import Env, quoted, text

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
