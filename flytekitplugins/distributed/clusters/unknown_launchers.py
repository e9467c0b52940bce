"""Signs that a launcher started several copies of the command, although detection found no job for them to join."""

import re

from .variables import Env, quoted, text

#: A variable that numbers the copies from 0, and the one that counts them, if the launcher has one.
_NUMBERINGS = {
    "RANK": "WORLD_SIZE",
    "LOCAL_RANK": "LOCAL_WORLD_SIZE",
    "NODE_RANK": None,
    "PET_NODE_RANK": "PET_NNODES",
    "HOROVOD_RANK": "HOROVOD_SIZE",
    "OMPI_COMM_WORLD_RANK": None,
    "MV2_COMM_WORLD_RANK": None,
    "PMI_RANK": None,
    "PMI_ID": None,  # MPICH's mpiexec with -pmi-port.
    "PMIX_RANK": None,
    "SLURM_PROCID": None,
    "FLUX_TASK_RANK": "FLUX_JOB_SIZE",
    "ALPS_APP_PE": None,  # Cray's aprun.
    "_CONDOR_PROCNO": "_CONDOR_NPROCS",  # HTCondor's parallel universe.
    "PALS_RANKID": "PALS_LOCAL_SIZE",
    "PBS_VNODENUM": None,
    "JSM_NAMESPACE_RANK": "JSM_NAMESPACE_SIZE",
    "SKYPILOT_NODE_RANK": "SKYPILOT_NUM_NODES",
    "JOB_COMPLETION_INDEX": None,  # A Kubernetes Indexed Job or JobSet.
    "LWS_WORKER_INDEX": "LWS_GROUP_SIZE",  # A Kubernetes LeaderWorkerSet.
    "AWS_BATCH_JOB_NODE_INDEX": None,
    "AZ_BATCHAI_TASK_INDEX": None,
}


def warnings(env: Env) -> tuple[str, ...]:
    """What to tell the user of a local run. For a job of one host it is no error, since array jobs look like this."""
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
    """A value that is no whole number, such as LOCAL_RANK=-1, is some other program's and not a sign."""
    value = text(env, name) or ""
    return bool(re.fullmatch(r"[0-9]{1,18}", value)) and int(value) > limit
