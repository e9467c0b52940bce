"""The batch job in which this process runs. A scheduler may requeue it, and then runs its script from the top."""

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
#: These tell apart copies of a command that share a job's id and are jobs of their own.
_COPY_NUMBERS = ("SLURM_PROCID", "PALS_RANKID", "PBS_VNODENUM", "LSB_JOBINDEX", "LSF_PM_TASKID")


@dataclass(frozen=True)
class BatchJob:
    """What stays the same when a job is requeued, and what does not."""

    name: str
    copy: str
    #: A folder that outlasts the job, and that its other nodes most likely share.
    folder: str
    #: Different after each requeue.
    start: str


def batch_job(env: Env) -> BatchJob | None:
    for scheduler, (id_name, folder_name) in _VARIABLES.items():
        if job_id := text(env, id_name):
            folder = text(env, folder_name) or os.getcwd()
            # Only Slurm counts requeues. Elsewhere a job's script gets a new session each time.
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
