"""What a task process asks to have run, what each of its ranks is told, and how the job ended."""

import itertools
import os
import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import clusters
from ..checkpoints.format import Origin
from ..checkpoints.locations import Locations
from ..config import Distributed
from ..diagnosis.verdict import Verdict
from ..placement import Placement
from ..storage.files import Storage
from .plan import Member, Plan
from .protocol.key import secret_in_home, shared_key
from .rank.worker import Work


@dataclass(frozen=True)
class Deadline:
    """A time at which host 0's task process stops the job as SIGTERM would."""

    #: By host 0's ``time.monotonic()``.
    at: float
    #: The limit's name for the error, which reads "The job reached NAME".
    name: str


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    """What to run. Each of the job's task processes builds its own."""

    plan: Plan
    work: Work
    #: Each member's ranks share a folder in this one.
    folder: Path

    # How the hosts recognise each other.
    #: Tells this job from others, together with ``identity``. All of its hosts must give the same.
    name: str
    #: By default the scheduler's job id, the master port and the number of jobs that this process has run.
    identity: str = ""
    #: Returns the random value that the hosts share if the job's key guards ssh logins.
    secret: Callable[[], str] = secret_in_home

    # The ranks.
    #: Modules for the fork server to import. None of them may be the user's.
    preload: tuple[str, ...] = ()
    #: Whether the work includes the threads and exit handlers that it leaves behind, as a script's does.
    work_ends_at_exit: bool = False
    #: Whether the job has asked its platform for GPUs, so that it would be wrong to train without them.
    wants_gpus: bool = False
    #: Whether every task process needs the results, or only host 0's.
    share_results: bool = False

    # Checkpoints. Host 0's locations and origin are the job's.
    storage: Storage = field(default_factory=Storage)
    #: ``None`` if the job has no place for checkpoints.
    locations: Locations | None = None
    origin: Origin = field(default_factory=lambda: Origin(run=secrets.token_hex(8)))
    #: Returns an unused folder for an exported checkpoint. By default that is beside the checkpoints.
    new_output: Callable[[], str] | None = None

    # Logs.
    #: The log folder of all of this process's hosts. By default each has its own, under ``folder``.
    logs: Path | None = None
    #: Whether each rank's output is also written to a file in its host's log folder.
    keeps_output: bool = False
    #: Where the log folders are uploaded, if anywhere.
    stored_logs: str | None = None
    #: The folder in the store for each attempt's curves and times, oldest first and ending with this attempt's.
    attempts: Sequence[str] = ()

    # Starting and stopping.
    #: Asked on host 0, on a thread, before the first ranks start. Its argument says whether every host has joined.
    #: After a no it is asked again when another host joins.
    may_start: Callable[[bool], bool] | None = None
    #: Further signals that stop the job as SIGTERM does. This host's ranks then get that signal in its place.
    stop_signals: tuple[int, ...] = ()
    deadline: Deadline | None = None
    #: Called once on host 0 if a stop signal comes after all ranks have returned. The job then goes on to its result.
    on_late_stop: Callable[[], None] | None = None
    #: Lets another thread end the ranks at once, as Ctrl-C does for the main one.
    cancellation: "Future[None] | None" = None

    @property
    def config(self) -> Distributed:
        return self.plan.config

    def log_dir(self, host: str) -> Path:
        return log_dir_of(self.folder / host, self.logs)


def log_dir_of(host_folder: Path, chosen: Path | None) -> Path:
    return chosen or host_folder.parent / "logs" / host_folder.name


@dataclass(frozen=True, kw_only=True)
class RankSetup:
    """What is the same for all ranks of a member. The agent makes it in the task process, and each rank gets a copy."""

    placement: Placement
    framework: str
    max_restarts: int
    is_elastic: bool
    loopback: bool
    #: The port for rank 0's framework; 0 is any.
    port: int
    preload: tuple[str, ...]
    work_ends_at_exit: bool
    shrinking: str
    #: The log folder that the job has chosen for all hosts, if any.
    logs: Path | None
    env: dict[str, str]
    cwd: str
    path: list[str]
    argv: list[str]


def make_setup(job: JobSpec, member: Member) -> RankSetup:
    plan = job.plan
    env = {**clusters.without_launcher(os.environ), **member.env}
    if sum(each.ranks for each in plan.members) > 1 and not env.get("OMP_NUM_THREADS"):
        env["OMP_NUM_THREADS"] = "1"  # As torchrun: every rank taking every core stalls them all.
    return RankSetup(
        placement=plan.placement,
        framework=job.config.framework,
        max_restarts=job.config.max_restarts,
        is_elastic=plan.membership.is_elastic,
        loopback=plan.loopback,
        port=plan.framework_port,
        preload=job.preload,
        work_ends_at_exit=job.work_ends_at_exit,
        shrinking=plan.shrinking,
        logs=job.logs,
        env=env,
        cwd=os.getcwd(),
        path=list(sys.path),
        argv=list(sys.argv),
    )


@dataclass(frozen=True)
class Outcome:
    """How a job ended, as a task process has heard or concluded. ``verdict`` is ``None`` after a success."""

    verdict: Verdict | None = None
    #: By rank, for the ranks whose work returned something.
    results: Mapping[int, Any] = field(default_factory=dict)
    #: False if the coordinator could not be heard, so that the verdict is only this host's view.
    is_agreed: bool = True


_calls = itertools.count()


def make_key(job: JobSpec) -> bytes:
    """The key by which the job's hosts know each other. docs/architecture.md says what it protects."""
    plan, place = job.plan, job.plan.placement
    if plan.alone:
        return secrets.token_bytes(32)
    # All copies of one program call their distributed tasks in the same order, and may use one port for all of them.
    identity = job.identity or [place.job_id, place.master_port, next(_calls)]
    return shared_key(job.name, identity, job.secret if plan.has_logins else None)
