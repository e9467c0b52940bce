"""Detects ranks started by Open MPI, MPICH, Intel MPI or MVAPICH."""

from dataclasses import replace

from ..placement import Placement
from . import shapes
from .variables import Env, position, quoted, text

# Each MPI's variables for rank, size, local rank and local size. OMPI_COMM_WORLD_NODE_RANK is not used, since it is not
# the node's index.
_FAMILIES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


def detect(env: Env) -> Placement | None:
    for names in _FAMILIES:
        if world := position(env, *names[:2]):
            found = shapes.rank(
                "mpi",
                world,
                position(env, *names[2:]),
                current_host=text(env, "PMIX_HOSTNAME"),
                evidence=quoted(env, *names),
            )
            job_id = text(env, "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_KVSNAME", "PMI_JOBID")
            found = shapes.with_master(found, env, None, job_id=job_id)
            return replace(found, needs_broadcast=found.master_addr is None)
    return None
