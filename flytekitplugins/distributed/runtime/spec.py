"""The records that describe a job to run (``JobSpec``), its ranks' set-up (``RankSetup``) and its ``Outcome``."""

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
    """A time at which host 0 stops the job, as if it had received SIGTERM."""

    #: The time of the deadline, as a value of host 0's ``time.monotonic()``.
    at: float
    #: The name of the time limit, which completes the error message "The job reached ...".
    name: str


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    """Describes a job to run. The task process on each host builds its own."""

    plan: Plan
    work: Work
    #: The job's local folder. It has a subfolder for each host, which that host's ranks share.
    folder: Path

    # These fields make the key with which the job's hosts authenticate each other.
    #: The job's name, which must be equal on all hosts. With ``identity``, it distinguishes this job from others.
    name: str
    #: An id of this run. It defaults to the scheduler's job id, the master port and a count of this process's jobs.
    identity: str = ""
    #: Returns a secret that all hosts share. It is needed only when mpirun logs in to other hosts over ssh.
    secret: Callable[[], str] = secret_in_home

    # These fields say how the ranks run.
    #: The modules that the fork server imports before it forks the ranks. They must not include the user's code.
    preload: tuple[str, ...] = ()
    #: Whether a rank counts as finished only after its threads and exit handlers have run, as a script does.
    work_ends_at_exit: bool = False
    #: Whether the hosts were requested alike, so that one with fewer accelerators than the others is faulty.
    has_equal_hosts: bool = False
    #: Whether the ranks' results are sent to every host, and not only to host 0.
    share_results: bool = False

    # These fields configure checkpoints. All hosts use host 0's ``locations`` and ``origin``.
    storage: Storage = field(default_factory=Storage)
    #: Where checkpoints are saved and loaded, or ``None`` if the job has no checkpoint storage.
    locations: Locations | None = None
    origin: Origin = field(default_factory=lambda: Origin(run=secrets.token_hex(8)))
    #: Returns an unused folder for an exported checkpoint. By default the folder is beside the checkpoints.
    new_output: Callable[[], str] | None = None

    # These fields configure the logs.
    #: One log folder for all hosts that this process runs. By default each host has its own, under ``folder``.
    logs: Path | None = None
    #: Whether each rank's output is also written to a file in its host's log folder.
    keeps_output: bool = False
    #: The URI to which the hosts' log folders are uploaded, or ``None`` to keep them local.
    stored_logs: str | None = None
    #: The remote folder for each Flyte attempt's metric curves and timings, oldest first and ending with this one.
    attempts: Sequence[str] = ()

    # These fields control how the job starts and stops.
    #: Returns whether the first ranks may start, given whether every host has joined. Host 0 calls it on a thread, and
    #: after a ``False`` calls it again when another host joins.
    may_start: Callable[[bool], bool] | None = None
    #: Signals besides SIGTERM that stop the job. This host's ranks then receive that signal instead of SIGTERM.
    stop_signals: tuple[int, ...] = ()
    deadline: Deadline | None = None
    #: Called once on host 0 if a stop signal arrives after all ranks have returned. The job still finishes normally.
    on_late_stop: Callable[[], None] | None = None
    #: Another thread can resolve this future to kill the ranks at once, as Ctrl-C does on the main thread.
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
    """The settings and the environment that the agent sends to each rank of its host."""

    placement: Placement
    framework: str
    max_restarts: int
    is_elastic: bool
    loopback: bool
    #: The port on which rank 0's framework listens. 0 means any free port.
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
        # Default to one thread per rank, as torchrun does. Ranks that each use every core slow one another down.
        env["OMP_NUM_THREADS"] = "1"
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
    """How a job ended: the ranks' results, or after a failure the ``verdict`` with its root cause."""

    verdict: Verdict | None = None
    #: What each rank returned, by rank. Ranks that returned ``None`` are left out.
    results: Mapping[int, Any] = field(default_factory=dict)
    #: False if the verdict is this host's own and not the coordinator's, as when the connection to host 0 was lost.
    is_agreed: bool = True


_calls = itertools.count()


def make_key(job: JobSpec) -> bytes:
    """Returns the key with which the hosts authenticate each other. See "Trust" in docs/internals/architecture.md."""
    plan, place = job.plan, job.plan.placement
    if plan.alone:
        return secrets.token_bytes(32)
    # A count of this process's jobs distinguishes successive jobs on the same port. It is equal on all hosts, since
    # they call their distributed tasks in the same order.
    identity = job.identity or [place.job_id, place.master_port, next(_calls)]
    return shared_key(job.name, identity, job.secret if plan.has_logins else None)
