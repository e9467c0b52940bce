"""Runs a job's ranks and gives its one verdict. Other packages import only the names below, and none of it knows Flyte.

``rank`` runs in the ranks. The fork server, the supervisor and the guard, in ``host``, are processes of their own.
All else runs in a task process, and ``coordinator`` only in host 0's. docs/architecture.md draws them.
"""

from ..diagnosis.stacks import RETURNED
from .background import on_daemon_thread
from .enrolment import enrol
from .job import Deadline, JobSpec, Worker
from .job_service import Host, HostService, Service
from .launcher import JobResult, launch
from .plan import SHAPE_VARIABLE, Plan, make_plan, plan_in_process
from .rank.stop_signal import end_on_sigterm, inside_rank
from .scripts import become_script, run_program, run_script, to_arguments
from .secret import SECRET_VARIABLE

__all__ = [
    "RETURNED",
    "SECRET_VARIABLE",
    "SHAPE_VARIABLE",
    "Deadline",
    "Host",
    "HostService",
    "JobResult",
    "JobSpec",
    "Plan",
    "Service",
    "Worker",
    "become_script",
    "end_on_sigterm",
    "enrol",
    "inside_rank",
    "launch",
    "make_plan",
    "on_daemon_thread",
    "plan_in_process",
    "run_program",
    "run_script",
    "to_arguments",
]
