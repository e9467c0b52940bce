"""Runs a job's ranks and gives its one verdict. Other packages import only the names below, and none of it knows Flyte.

``rank`` runs in the ranks. The fork server, the supervisor and the guard, in ``host``, are processes of their own.
All else runs in a task process, and ``coordinator`` only in host 0's. docs/architecture.md draws them.
"""

from ..diagnosis.stacks import RETURNED
from .background import on_daemon_thread
from .job import Deadline, JobSpec, Worker
from .job_service import Host, HostService, Service
from .launcher import JobResult, launch
from .plan import SHAPE_VARIABLE, Plan, make_plan, plan_in_process
from .rank.stop_signal import inside_rank
from .scripts import ScriptWork, run_script, to_arguments

__all__ = [
    "RETURNED",
    "SHAPE_VARIABLE",
    "Deadline",
    "Host",
    "HostService",
    "JobResult",
    "JobSpec",
    "Plan",
    "ScriptWork",
    "Service",
    "Worker",
    "inside_rank",
    "launch",
    "make_plan",
    "on_daemon_thread",
    "plan_in_process",
    "run_script",
    "to_arguments",
]
