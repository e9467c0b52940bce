"""What is to be run, and how it ended."""

import hashlib
import itertools
import json
import os
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..config import Distributed
from ..diagnosis.verdict import Verdict
from ..placement import Placement
from .job_service import Service
from .plan import Plan
from .rank.client import RankClient


@dataclass(frozen=True)
class Worker:
    """What a rank's work is given."""

    place: Placement
    client: RankClient
    #: Shared by the ranks of this host. It outlives the job.
    folder: Path


#: Runs on every rank and returns JSON or None. It is pickled for ranks that we start, and never leaves its host.
Work = Callable[[Worker], Any]


@dataclass(frozen=True)
class Deadline:
    """A time at which the job is stopped as by SIGTERM."""

    #: By host 0's ``time.monotonic()``.
    at: float
    #: Completes "The job reached ...".
    name: str


@dataclass(frozen=True, kw_only=True)
class Job:
    config: Distributed
    plan: Plan
    work: Work
    #: Known to the job's hosts and to no other job.
    key: bytes
    folder: Path
    #: Modules for the fork server to import. None of them may be the user's.
    preload: tuple[str, ...] = ()
    #: Whether every task process needs the results, or only host 0's.
    share_results: bool = False
    #: Answers the ranks' requests. Only host 0's is used.
    service: Service | None = None
    #: Asked on host 0, on a thread, before the first ranks start. Its argument says whether every host has joined.
    #: After a no it is asked again when another host joins.
    may_start: Callable[[bool], bool] | None = None
    #: Called once on host 0's event loop if a stop signal comes after all ranks have returned, so that the job goes
    #: on to its result.
    on_late_stop: Callable[[], None] | None = None
    deadline: Deadline | None = None


_calls = itertools.count()


def job_key(plan: Plan, name: str, identity: str) -> bytes:
    """What the processes of one job can all work out without talking. docs/architecture.md says what it protects."""
    if plan.alone:
        return secrets.token_bytes(32)
    # Copies of one program call their distributed tasks in one order, and may reuse the port.
    identity = identity or f"{plan.placement.job_id}:{next(_calls)}"
    return hashlib.sha256(json.dumps([name, identity, os.environ.get("FLYTE_DISTRIBUTED_SECRET")]).encode()).digest()


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict | None = None
    #: By rank, for the ranks whose work returned something.
    results: Mapping[int, Any] = field(default_factory=dict)
    #: False if the coordinator could not be heard, so that the verdict is only this host's view.
    agreed: bool = True
