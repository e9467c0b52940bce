"""Identifies the Slurm, PBS or LSF batch job that this process runs in, in a way that survives a requeue."""

import os
import socket
from dataclasses import dataclass

from .variables import Env, text

#: For each scheduler, the variables with the job's id and with the folder from which it was submitted.
_VARIABLES = {
    "slurm": ("SLURM_JOB_ID", "SLURM_SUBMIT_DIR"),
    "pbs": ("PBS_JOBID", "PBS_O_WORKDIR"),
    "lsf": ("LSB_JOBID", "LS_SUBCWD"),
}
#: Variables that distinguish independent copies of a command, such as array elements, that share one job id.
_COPY_NUMBERS = ("SLURM_PROCID", "PALS_RANKID", "PBS_VNODENUM", "LSB_JOBINDEX", "LSF_PM_TASKID")


@dataclass(frozen=True)
class BatchJob:
    """A scheduler's batch job. Only ``start`` changes when the job is requeued."""

    name: str
    copy: str
    #: A folder that outlasts the batch job, and that the job's other nodes most likely share.
    folder: str
    #: An id of this start of the batch job, which changes with each requeue.
    start: str


def batch_job(env: Env) -> BatchJob | None:
    for scheduler, (id_name, folder_name) in _VARIABLES.items():
        if job_id := text(env, id_name):
            folder = text(env, folder_name) or os.getcwd()
            # Only Slurm counts requeues. Under PBS and LSF, each start is identified by its hostname and Unix session
            # id.
            start = (
                env.get("SLURM_RESTART_COUNT", "0")
                if scheduler == "slurm"
                else f"{socket.gethostname()} {os.getsid(0)}"
            )
            return BatchJob(
                name=f"{scheduler}-{job_id}",
                copy=repr([text(env, name) for name in _COPY_NUMBERS]),
                folder=folder if os.access(folder, os.W_OK) else os.path.expanduser("~"),
                start=start,
            )
    return None
