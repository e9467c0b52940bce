"""Removes an outer launcher's rank variables from the environment of the ranks that the plugin starts under it."""

import re

from .detection import OVERRIDE
from .variables import Env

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


def without_launcher(env: Env) -> dict[str, str]:
    """Returns a copy of ``env`` without the variables by which a launcher identifies a process and its job."""
    return {name: value for name, value in env.items() if not _LAUNCHER.fullmatch(name)}
