"""Runs a job's ranks and gives its one verdict. Other packages import only the names below, and none of it knows Flyte.

Each folder holds the code of one role: ``coordinator`` and the agent in ``host`` run in a task process, the rest of
``host`` runs in helper processes, and ``rank`` runs in the ranks. docs/architecture.md draws them.
"""

from .job import RETURNED, Deadline, JobSpec, Worker
from .job_service import Service
from .launcher import JobResult, launch
from .plan import SHAPE_VARIABLE, Plan, make_plan, plan_in_process
from .rank.scripts import ScriptWork, run_script, to_arguments
from .rank.stop_signal import inside_rank

__all__ = [
    "RETURNED",
    "SHAPE_VARIABLE",
    "Deadline",
    "JobResult",
    "JobSpec",
    "Plan",
    "ScriptWork",
    "Service",
    "Worker",
    "inside_rank",
    "launch",
    "make_plan",
    "plan_in_process",
    "run_script",
    "to_arguments",
]
