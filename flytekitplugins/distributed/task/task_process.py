"""Runs one call of a distributed task on this host, for flytekit and Flyte 2 alike."""

import os
import secrets
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import psutil

from .. import clusters, job, signals
from ..checkpoints.format import Origin
from ..checkpoints.locations import Locations
from ..clusters.batch_jobs import batch_job
from ..config import Distributed, Kubernetes, changeable_inputs, grace_seconds, node_range, seconds
from ..config.input_fields import fill
from ..diagnosis.faults import name_some
from ..errors import ClusterError, DistributedError
from ..frameworks import FRAMEWORKS
from ..job import JobResult
from ..log import logger
from ..monitor.history import History
from ..monitor.timeline import tell_time_split
from ..placement import Placement
from ..runtime.plan import Plan, make_plan, plan_in_process
from ..runtime.protocol.key import SECRET_VARIABLE
from ..runtime.rank.stop_signal import inside_rank
from ..runtime.spec import Deadline, JobSpec
from ..storage.files import as_root, is_remote
from ..storage.retries import storage_errors
from .input_hashes import hash_by_content, short_hash
from .output_prefix import OutputPrefix, PodEnding, packed_outputs
from .requeues import BatchPlace
from .sdk import RankSettings, TaskCall
from .task_loader import edited_files, imports


def refuse_in_a_rank(name: str, plain_call: str) -> None:
    if inside_rank():
        raise DistributedError(
            f"{name} was called in a rank, which cannot start ranks of its own. If that happened as its file was "
            f'imported, put the call under `if __name__ == "__main__":`. To share code between tasks, call '
            f"{plain_call}."
        )


def run_call(call: TaskCall) -> str | None:
    """Runs a distributed task, and returns its serialised outputs, or ``None`` if it raised ``IgnoreOutputs``.

    After a failure, a local run raises the cause, while a pod stores the error for Flyte and exits. After a success,
    every pod but host 0's exits here too.
    """
    if call.prefix is None:
        return _run(call, clusters.detect(), None)
    (fewest, most), pod = node_range(call.config), PodEnding(call.prefix)
    try:
        placement = clusters.detect()
        # No cluster was detected, so the pod's hostname is used as the host's name. Errors then name the pod.
        if placement.platform == "local":
            placement = replace(placement, current_host=socket.gethostname(), hosts=(socket.gethostname(),))
        index = (placement.rank if placement.role == "rank" else placement.node_rank) or 0
        pod = PodEnding(call.prefix, index, elastic=fewest != most, has_operator=placement.platform == "kubeflow")
        pod.arrive()
        # Host 0 records the earlier attempts' checkpoints for Flyte's Recover. So does host 1, in case host 0 never
        # starts.
        if index <= 1:
            _prepare_for_recovery(call)
        if placement.role == "local" and most > 1:
            raise ClusterError(
                f"{call.name} has nnodes={call.config.nnodes!r}, but Flyte started it as one plain pod. "
                f"{call.backend_advice()}."
            )
        return _run(call, placement, pod)
    except DistributedError as error:
        pod.refuse(error)


def _run(call: TaskCall, placement: Placement, pod: PodEnding | None) -> str | None:
    plan = _plan(call, placement)
    spec = _job_spec(call, plan, placement)
    if call.prefix and pod:
        spec = _in_a_pod(spec, call, call.prefix, pod)
        # From here on SIGTERM is deferred, so that the process lives until it has stored the result or the error.
        signals.defer_sigterm()
    if batch := _batch_place(call, spec):
        origin = replace(spec.origin, run=batch.run, attempt=batch.attempt)
        spec = replace(spec, origin=origin, locations=Locations(batch.root, outlives_a_requeue=True))
    if pod or is_remote(call.raw_prefix):
        spec = replace(spec, stored_logs=f"{call.raw_prefix.rstrip('/')}/logs-{spec.origin.run}")
    history = History(show_tab=call.show_tab if call.has_deck else None, head_start=_age() if pod else 0)

    @contextmanager
    def alongside() -> Iterator[None]:
        with call.live_deck(history) if call.has_deck and plan.leads else nullcontext():
            if not plan.in_place:
                _warn_of_edits(history)
            try:
                yield
            finally:
                if batch:
                    batch.leave(has_succeeded=history.snapshot().state == "succeeded")
            # If the ranks were restarted, they imported the source files again. Warn if those had been edited.
            if history.snapshot().restart:
                _warn_of_edits(history)
            if plan.leads:
                tell_time_split(history.attempts())

    def end(result: job.JobResult) -> str | None:
        for member in () if result.verdict else plan.members:
            call.after_success(call.folder / member.host)
        return pod.finish(result) if pod else _return_or_raise(call, result, plan.placement.rank)

    return job.run(spec, end, history, alongside())


def _plan(call: TaskCall, placement: Placement) -> Plan:
    if placement.platform == "testing":
        return plan_in_process(call.config, clusters.local(), os.environ)
    placement = clusters.choose_role(placement, *node_range(call.config))
    if placement.role == "rank" and placement.rank is not None:
        placement = clusters.complete(placement)
    return make_plan(call.config, placement, os.environ, simulate=call.prefix is None)


def _job_spec(call: TaskCall, plan: Plan, placement: Placement) -> JobSpec:
    settings = RankSettings(
        output_rank=call.config.output_rank,
        in_place=plan.in_place,
        resized=plan.resized,
        has_copies=not (call.prefix or plan.alone),
        pretended=placement if placement.platform == "testing" else None,
    )
    return JobSpec(
        plan=plan,
        work=call.work(settings),
        folder=call.folder,
        name=call.name,
        preload=() if plan.in_place else _preload(call),
        share_results=settings.has_copies,
        storage=call.storage,
        locations=_locations(call),
        origin=_origin(call, plan),
        new_output=call.new_output_folder,
        keeps_output=call.has_deck,
        cancellation=call.cancellation,
    )


def _in_a_pod(spec: JobSpec, call: TaskCall, prefix: OutputPrefix, pod: PodEnding) -> JobSpec:
    """Extends the job's spec with what only a registered task has, such as earlier attempts and a deadline."""
    config = call.config
    if spec.plan.has_logins and not os.environ.get(SECRET_VARIABLE):
        # The other hosts wait for host 0 to store the job's shared secret. They do so here, before SIGTERM is deferred,
        # so that the signal can interrupt the wait.
        secret = prefix.secret(is_host_0=spec.plan.leads, join_timeout=seconds(config.join_timeout))
        spec = replace(spec, secret=lambda: secret)
    return replace(
        spec,
        identity=prefix.uri,
        has_equal_hosts=True,
        attempts=[each.uri for each in (*reversed(prefix.earlier()), prefix)],
        may_start=pod.may_start,
        deadline=_deadline(config),
        on_late_stop=partial(prefix.announce_result, grace_seconds(config)),
    )


def _preload(call: TaskCall) -> tuple[str, ...]:
    # The framework is preloaded before Flyte's SDK: importing torch inspects every loaded module, which would make the
    # SDK's lazy modules load.
    modules = FRAMEWORKS[call.config.framework].preload()
    # The framework is preloaded only if the task's module imports it. Code that imports it later may first set
    # environment variables that it reads at import.
    is_needed = modules and imports(call.module, modules[0])
    return (*(modules if is_needed else ()), call.preload)


def _locations(call: TaskCall) -> Locations:
    if call.config.checkpoint_dir is None:
        return call.default_locations()
    fixed = sorted(call.input_hashes.keys() - changeable_inputs(call.config, call.input_hashes))
    of_all_inputs = short_hash(repr([(name, call.input_hashes[name]) for name in fixed]).encode())
    root = fill(os.fspath(call.config.checkpoint_dir), lambda name: call.input_text(name) if name else of_all_inputs)
    return Locations(as_root(root))


def _origin(call: TaskCall, plan: Plan) -> Origin:
    prefix, has_own_place = call.prefix, call.config.checkpoint_dir is not None
    identity = (prefix.node or prefix.uri) if prefix else call.local_identity or secrets.token_hex(16)
    may_change = changeable_inputs(call.config, call.inputs)
    # Hashing the input files is slow, so it is done only if the checkpoint folder outlives this call.
    may_be_compared = plan.leads and (has_own_place or batch_job(os.environ))
    # A requeued batch job finds its checkpoints by the hashes of its inputs. It may copy its input files again, so
    # there the hashes leave out modification times.
    contents = {
        name: hash_by_content(each, raw_prefix=call.raw_prefix, dated=has_own_place)
        for name, each in call.inputs.items()
        if may_be_compared and name not in may_change
    }
    return Origin(
        run=short_hash(identity.encode()),
        attempt=prefix.attempt if prefix else 0,
        inputs=call.input_hashes,
        contents={name: each for name, each in contents.items() if each},
        may_change=sorted(may_change),
    )


def _batch_place(call: TaskCall, spec: JobSpec) -> BatchPlace | None:
    batch = batch_job(os.environ)
    if not (batch and spec.plan.leads) or call.prefix or call.config.checkpoint_dir is not None:
        return None
    described = call.name, sorted({**spec.origin.inputs, **spec.origin.contents}.items())
    try:
        return BatchPlace.take(batch, described, call.local_identity, call.raw_prefix, call.storage)
    except DistributedError as error:
        # Failing to claim a checkpoint folder is only a warning, since the task may not use checkpoints at all.
        logger.warning("%s If the job is requeued, it starts afresh.", error)
        return None


def _prepare_for_recovery(call: TaskCall) -> None:
    """Records where earlier attempts saved checkpoints.

    Flyte's Recover action can then find those checkpoints even if this attempt fails before it has saved any.
    """
    locations = _locations(call)
    try:
        with storage_errors(f"record the earlier attempts in {locations.root}"):
            locations.write_history(call.storage)
    except DistributedError as error:
        if error.retryable:
            raise
        # Failing to record the earlier attempts is only a warning, since the task may not use checkpoints at all.
        logger.warning("%s", error)


def _age() -> float:
    """Returns for how many seconds this process has been running."""
    # psutil derives a process's start from the boot time, which Linux rounds down to a second. The uptime is exact.
    boot = psutil.boot_time()
    uptime = time.clock_gettime(time.CLOCK_BOOTTIME) if sys.platform == "linux" else time.time() - boot
    return float(uptime - (psutil.Process().create_time() - boot))


def _deadline(config: Distributed) -> Deadline | None:
    """Returns the time at which the plugin itself stops the job for its ``active_deadline``, if it has one.

    The Kubeflow operator checks the deadline only when something else changes, and leaves no time to save a checkpoint.
    """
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


def _return_or_raise(call: TaskCall, result: JobResult, rank: int | None) -> str | None:
    """Returns a local run's serialised outputs, or raises its failure. ``rank`` is this process's rank, if any."""
    if (verdict := result.verdict) and result.is_stuck:
        logger.error("%s", verdict.text)
        return None
    result.close()
    if verdict:
        raise call.error_for(verdict, result.own_error if verdict.cause.rank == rank else None)
    return packed_outputs(result)
