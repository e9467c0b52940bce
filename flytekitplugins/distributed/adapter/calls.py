"""One call of a distributed task, in its task process: from its place in the cluster to its packed outputs."""

import os
import secrets
import socket
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

import psutil

from .. import clusters, signals
from ..checkpoints.failures import explained
from ..checkpoints.layout import Origin
from ..checkpoints.locations import Locations, as_root
from ..checkpoints.service import CheckpointService
from ..checkpoints.uploader import Uploader, remove_local_files
from ..clusters.batch_jobs import batch_job
from ..config import Distributed, Kubernetes, changeable_inputs, grace_seconds, node_range, seconds
from ..config.input_fields import fill
from ..diagnosis.faults import name_some
from ..errors import ClusterError, DistributedError
from ..frameworks import FRAMEWORKS
from ..log import logger
from ..monitor.history import History
from ..placement import Placement
from ..record.keeping import RecordKeeper
from ..runtime import (
    SECRET_VARIABLE,
    Deadline,
    JobResult,
    JobSpec,
    Plan,
    Worker,
    inside_rank,
    launch,
    make_plan,
    plan_in_process,
)
from .ending import ForBackend, ForCaller
from .facts import CallFacts
from .function import RankSettings
from .input_hashes import hash_by_content, short_hash
from .pages import HistoryWithTabs
from .prefix import Prefix
from .reference import imports
from .requeues import BatchPlace
from .sources import edited_files


def refuse_in_a_rank(name: str, plain_call: str) -> None:
    if inside_rank():
        raise DistributedError(
            f"{name} was called in a rank, which cannot start ranks of its own. If that happened as its file was "
            f'imported, put the call under `if __name__ == "__main__":`. To share code between tasks, call '
            f"{plain_call}."
        )


class TaskCall(ABC):
    """An adapter supplies the facts and the abstract methods."""

    #: The module that the fork server imports last.
    rank_imports: ClassVar[str]
    caller: ClassVar[type[ForCaller]] = ForCaller

    def __init__(self, facts: CallFacts) -> None:
        self._facts, self._config = facts, facts.config
        self._was_stopped_late = threading.Event()

    @abstractmethod
    def _work(self, settings: RankSettings, *, in_place: bool) -> Callable[[Worker], dict[str, str | None] | None]:
        """What each rank runs. On one of them it returns ``{"outputs": PACKED}``."""

    @abstractmethod
    def _default_locations(self) -> Locations:
        """Where the checkpoints go if the config does not say."""

    @abstractmethod
    def _new_output_folder(self) -> str: ...

    @abstractmethod
    def _input_text(self, name: str) -> str: ...

    @abstractmethod
    def _show_tab(self, name: str, html: str) -> None: ...

    @abstractmethod
    def _live_page(self, history: History) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _why_one_pod(self) -> str:
        """What the backend lacks, if it has started a task of several hosts as one plain pod."""

    def _after_success(self, host_folder: Path) -> None:  # noqa: B027
        """Called for each of this process's hosts, once its ranks have exited."""

    def run(self) -> str | None:
        """Returns the packed outputs. In a pod that has nothing more to store, it exits instead."""
        if (prefix := self._facts.prefix) is None:
            return self._launch(clusters.detect(), self.caller())
        (fewest, most), ending = node_range(self._config), ForBackend(prefix)
        try:
            placement = clusters.detect()
            if placement.platform == "local":  # A pod's hostname is its name, which is what an error should give.
                placement = replace(placement, current_host=socket.gethostname(), hosts=(socket.gethostname(),))
            index = (placement.rank if placement.role == "rank" else placement.node_rank) or 0
            ending = ForBackend(prefix, index, elastic=fewest != most, has_operator=placement.platform == "kubeflow")
            ending.arrive()
            if index <= 1:  # Host 1 too, because host 0 may never start.
                self._prepare_for_recovery()
            if placement.role == "local" and most > 1:
                raise ClusterError(
                    f"{self._facts.name} has nnodes={self._config.nnodes!r}, but Flyte started it as one plain pod. "
                    f"{self._why_one_pod()}."
                )
            return self._launch(placement, ending)
        except DistributedError as error:
            ending.refuse(error)

    def _launch(self, placement: Placement, ending: ForCaller | ForBackend) -> str | None:
        facts, config, prefix = self._facts, self._config, self._facts.prefix
        plan = self._plan(placement)
        origin, locations = self._origin(plan), self._locations()
        if place := self._batch_place(plan, origin):
            origin, locations = (
                replace(origin, run=place.run, attempt=place.attempt),
                Locations(place.root, outlives_a_requeue=True),
            )
        settings = RankSettings(
            locations=locations,
            keep=config.keep_checkpoints,
            run_id=origin.run,
            output_rank=config.output_rank,
            resized=plan.resized,
            has_copies=not (prefix or plan.alone),
            pretended=placement if placement.platform == "testing" else None,
        )
        work = self._work(settings, in_place=plan.in_place)
        history = HistoryWithTabs(self._show_tab, is_shown=facts.has_page, head_start=_age() if prefix else 0)
        checkpoints = CheckpointService(config, locations, facts.storage, origin, history, self._new_output_folder)
        uploader = Uploader(facts.storage)
        job = JobSpec(
            config=config,
            plan=plan,
            work=work,
            name=facts.name,
            identity=prefix.uri if prefix else "",
            folder=facts.folder,
            keeps_output=facts.has_page,
            wants_gpus=bool(prefix) and _asks_for_gpus(facts, placement),
            preload=() if plan.in_place else self._preload(),
            share_results=settings.has_copies,
            service=checkpoints,
            host_service=uploader,
            may_start=ending.may_start if isinstance(ending, ForBackend) else None,
            on_late_stop=partial(self._on_late_stop, prefix) if prefix else None,
            deadline=_deadline(config) if prefix else None,
            cancellation=facts.cancellation,
        )
        if prefix and job.has_logins and not os.environ.get(SECRET_VARIABLE):
            # The wait for host 0 comes before the launch, while a stop signal still ends this process at once.
            secret = prefix.secret(is_host_0=plan.leads, join_timeout=seconds(config.join_timeout))
            job = replace(job, secret=lambda: secret)
        with ExitStack() as running:
            if facts.has_page and plan.leads:
                running.enter_context(self._live_page(history))
            if place:
                running.callback(lambda: place.leave(has_succeeded=history.snapshot().state == "succeeded"))
            running.callback(checkpoints.close)
            running.callback(uploader.close)
            return self._see_through(job, history, self._keep_record(job, history, origin.run), running, ending)

    def _see_through(
        self, job: JobSpec, history: History, record: RecordKeeper, running: ExitStack, ending: ForCaller | ForBackend
    ) -> str | None:
        def clean_up(result: JobResult) -> None:
            record.job_ended(has_failed=result.verdict is not None)
            running.close()
            for member in job.plan.members:
                remove_local_files(job.folder / member.host, has_failed=result.verdict is not None)
                if not result.verdict:
                    self._after_success(job.folder / member.host)

        def on_stuck(result: JobResult) -> int:
            clean_up(result)  # The process ends without leaving the block below.
            with record.finishing():
                return ending.conclude(result)

        with record.finishing(unless=self._was_stopped_late.is_set):
            if not job.plan.in_place:
                _warn_of_edits(history)
            if self._facts.prefix:
                signals.defer_sigterm()  # The process now has to live until it has stored the result or the error.
            result = launch(job, history, on_stuck)
            if job.on_late_stop and job.plan.leads and not result.verdict:
                signals.forward_sigterm(job.on_late_stop)  # The page and the outputs are still to be uploaded.
            if history.snapshot().restart:  # Restarted ranks import the files again.
                _warn_of_edits(history)
            clean_up(result)
            return ending.finish(result, job.plan.placement.rank)

    def _on_late_stop(self, prefix: Prefix) -> None:
        if not self._was_stopped_late.is_set():
            self._was_stopped_late.set()
            prefix.announce_result(grace_seconds(self._config))

    def _plan(self, placement: Placement) -> Plan:
        if placement.platform == "testing":
            return plan_in_process(self._config, clusters.local(), os.environ)
        placement = clusters.choose_role(placement, *node_range(self._config))
        if placement.role == "rank" and placement.rank is not None:
            placement = clusters.complete(placement)
        return make_plan(self._config, placement, os.environ, simulate=self._facts.prefix is None)

    def _origin(self, plan: Plan) -> Origin:
        facts, prefix, config = self._facts, self._facts.prefix, self._config
        identity = (prefix.node or prefix.uri) if prefix else facts.local_identity or secrets.token_hex(16)
        may_change = changeable_inputs(config, facts.inputs)
        # Reading the inputs' files takes time, and only a place that outlasts the call needs it.
        may_be_compared = plan.leads and (config.checkpoint_dir is not None or batch_job(os.environ))
        # A batch job finds its checkpoints by these hashes, and may copy its data anew after a requeue.
        contents = {
            name: hash_by_content(each, raw_prefix=facts.raw_prefix, dated=config.checkpoint_dir is not None)
            for name, each in facts.inputs.items()
            if may_be_compared and name not in may_change
        }
        return Origin(
            run=short_hash(identity.encode()),
            attempt=prefix.attempt if prefix else 0,
            inputs=facts.input_hashes,
            contents={name: each for name, each in contents.items() if each},
            may_change=sorted(may_change),
        )

    def _batch_place(self, plan: Plan, origin: Origin) -> BatchPlace | None:
        facts, job = self._facts, batch_job(os.environ)
        if not (job and plan.leads) or facts.prefix or self._config.checkpoint_dir is not None:
            return None
        call = facts.name, sorted({**origin.inputs, **origin.contents}.items())
        try:
            return BatchPlace.take(job, call, facts.local_identity, facts.raw_prefix, facts.storage)
        except DistributedError as error:
            logger.warning("%s If the job is requeued, it starts afresh.", error)  # It may not use checkpoints at all.
            return None

    def _locations(self) -> Locations:
        def text_of(name: str | None) -> str:
            hashes = self._facts.input_hashes
            fixed = sorted(hashes.keys() - changeable_inputs(self._config, hashes))
            return (
                short_hash(repr([(each, hashes[each]) for each in fixed]).encode())
                if name is None
                else self._input_text(name)
            )

        chosen = self._config.checkpoint_dir
        return self._default_locations() if chosen is None else Locations(as_root(fill(os.fspath(chosen), text_of)))

    def _prepare_for_recovery(self) -> None:
        """Flyte's Recover has to find the earlier checkpoints, however this attempt ends."""
        locations = self._locations()
        try:
            with explained(f"record the earlier attempts in {locations.root}"):
                locations.write_history(self._facts.storage)
        except DistributedError as error:
            if error.retryable:
                raise
            logger.warning("%s", error)  # The task may not use checkpoints at all.

    def _keep_record(self, job: JobSpec, history: History, run_id: str) -> RecordKeeper:
        prefix, raw = self._facts.prefix, self._facts.raw_prefix.rstrip("/")
        attempts = [each.uri for each in (*reversed(prefix.earlier()), prefix)] if prefix else []
        is_remote = "://" in raw and not raw.startswith("file://")
        logs = f"{raw}/logs-{run_id}" if prefix or is_remote else None
        return RecordKeeper(job, history, self._facts.storage, logs, attempts)

    def _preload(self) -> tuple[str, ...]:
        # The framework comes first: torch touches every module as it loads, which would wake an SDK's lazy ones.
        modules = FRAMEWORKS[self._config.framework].preload()
        # Other code may set a variable that the framework reads as it loads, and only then import it.
        is_needed = modules and imports(self._facts.module, modules[0])
        return (*(modules if is_needed else ()), self.rank_imports)


def _age() -> float:
    """For how many seconds this process has been running."""
    # psutil dates a process from the boot, whose date Linux rounds down to a whole second. The uptime is exact.
    boot = psutil.boot_time()
    uptime = time.clock_gettime(time.CLOCK_BOOTTIME) if sys.platform == "linux" else time.time() - boot
    return float(uptime - (psutil.Process().create_time() - boot))


def _asks_for_gpus(facts: CallFacts, placement: Placement) -> bool:
    if placement.platform == "sagemaker":
        return os.environ.get("SM_NUM_GPUS", "0") not in ("", "0")
    return facts.asks_for_gpus


def _deadline(config: Distributed) -> Deadline | None:
    """The operator checks ``active_deadline`` only when something else changes, and leaves no time to save."""
    if not isinstance(config.target, Kubernetes) or config.target.active_deadline is None:
        return None
    limit = seconds(config.target.active_deadline)
    return Deadline(time.monotonic() + limit - _age(), f"its active_deadline of {limit:g} s")


def _warn_of_edits(history: History) -> None:
    if edited := edited_files():
        history.warned(
            f"{name_some(edited)} changed after this process imported it. The ranks import what is on disk, so they "
            "run the new code while this process still has the old. Restart it, or reload the module."
        )
