"""One call of a distributed task, in its task process: from input literals to output literals."""

import os
import socket
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import psutil
from flytekit import FlyteContext
from flytekit.core.context_manager import ExecutionState
from flytekit.models.literals import LiteralMap

from .. import clusters, signals
from ..checkpoints.service import CheckpointService
from ..checkpoints.uploader import Uploader, remove_local_files
from ..config import Distributed, Kubernetes, grace_seconds, node_range, seconds
from ..diagnosis.faults import name_some
from ..errors import ClusterError, DistributedError
from ..frameworks import FRAMEWORKS
from ..monitor.history import History
from ..placement import Placement
from ..record.keeping import RecordKeeper
from ..runtime import Deadline, JobResult, JobSpec, Plan, inside_rank, launch, make_plan, plan_in_process
from . import internals
from .checkpointing import locations_of, new_output_folder, origin_of, prepare_for_recovery
from .ending import ForBackend, ForCaller
from .live_deck import live_deck
from .local_outputs import restore_vanished
from .prefix import Prefix
from .rank_decks import HistoryWithDecks
from .reference import Loaded, Task, mentions, refer_to
from .sources import edited_files
from .state import FlyteState, params_of, reseed_paths, state_of, storage_of
from .work import TaskWork, pack


def execute(task: Task, config: Distributed, ctx: FlyteContext, inputs: LiteralMap) -> LiteralMap:
    if inside_rank():
        raise DistributedError(
            f"{task.name} was called in a rank, which cannot start ranks of its own. If that happened as its file was "
            'imported, put the call under `if __name__ == "__main__":`. To share code between tasks, call '
            f"{task.task_function.__name__}.task_function(...)."
        )
    reseed_paths()
    if state_of(ctx).mode != ExecutionState.Mode.TASK_EXECUTION or not params_of(ctx).output_metadata_prefix:
        if os.environ.get("FLYTE_DISTRIBUTED_SUBMIT") == "1":
            from .submit import submit

            return submit(task, ctx, inputs)
        placement = clusters.detect()
        return _run(task, config, ctx, inputs, placement, _plan(config, placement, simulate=True), ForCaller())

    return _run_registered(task, config, ctx, inputs)


def _run_registered(task: Task, config: Distributed, ctx: FlyteContext, inputs: LiteralMap) -> LiteralMap:
    prefix, (fewest, most) = Prefix.of(ctx), node_range(config)
    ending = ForBackend(prefix)
    try:
        placement = clusters.detect()
        if placement.platform == "local":  # A pod's hostname is its name, which is what an error should give.
            placement = replace(placement, current_host=socket.gethostname(), hosts=(socket.gethostname(),))
        index = (placement.rank if placement.role == "rank" else placement.node_rank) or 0
        ending = ForBackend(prefix, index, elastic=fewest != most, has_operator=placement.platform == "kubeflow")
        ending.arrive()
        if index <= 1:  # Host 1 too, because host 0 may never start.
            prepare_for_recovery(config, ctx, inputs)
        _check_peers_were_started(task, config, placement)
        return _run(task, config, ctx, inputs, placement, _plan(config, placement, simulate=False), ending)
    except DistributedError as error:
        ending.refuse(error)


def _plan(config: Distributed, placement: Placement, *, simulate: bool) -> Plan:
    if placement.platform == "testing":
        return plan_in_process(config, clusters.local(), os.environ)
    placement = clusters.choose_role(placement, *node_range(config))
    if placement.role == "rank" and placement.rank is not None:
        placement = clusters.complete(placement)
    return make_plan(config, placement, os.environ, simulate=simulate)


def _check_peers_were_started(task: Task, config: Distributed, placement: Placement) -> None:
    if placement.role != "local" or node_range(config)[1] == 1:
        return
    advice = (
        "The `pytorch` backend plugin must be enabled in Flyte's task-plugins, with the Kubeflow training operator "
        "installed"
        if isinstance(config.target, Kubernetes)
        else "The connector must be running, and Flyte must be sending this task type to it"
    )
    raise ClusterError(f"{task.name} has nnodes={config.nnodes!r}, but Flyte started it as one plain pod. {advice}.")


def _run(
    task: Task,
    config: Distributed,
    ctx: FlyteContext,
    inputs: LiteralMap,
    placement: Placement,
    planned: Plan,
    ending: ForCaller | ForBackend,
) -> LiteralMap:
    params, registered = params_of(ctx), isinstance(ending, ForBackend)
    has_copies = not (registered or planned.alone)
    origin = origin_of(ctx, inputs, registered=registered)
    work = TaskWork(
        reference=Loaded(task) if planned.in_place else refer_to(task),
        state=FlyteState.of(ctx),
        inputs=pack(inputs),
        locations=locations_of(config, ctx, inputs, registered=registered),
        keep=config.keep_checkpoints,
        run_id=origin.run,
        output_rank=config.output_rank,
        resized=planned.resized,
        has_copies=has_copies,
        pretended=placement if placement.platform == "testing" else None,
    )
    history = HistoryWithDecks(params.decks, is_shown=params.enable_deck, head_start=_age() if registered else 0)
    storage, new_output = storage_of(ctx), partial(new_output_folder, ctx)
    checkpoints = CheckpointService(config, work.locations, storage, origin, history, new_output)
    uploader = Uploader(storage)
    job = JobSpec(
        config=config,
        plan=planned,
        work=work,
        name=task.name,
        identity=internals.output_prefix(params) if registered else "",
        folder=Path(ctx.file_access.get_random_local_directory()),
        keeps_output=params.enable_deck,
        wants_gpus=registered and _asks_for_gpus(task, placement),
        preload=() if planned.in_place else _preload(task, config),
        share_results=has_copies,
        service=checkpoints,
        host_service=uploader,
        may_start=ending.may_start if isinstance(ending, ForBackend) else None,
        on_late_stop=cache(partial(Prefix.of(ctx).announce_result, grace_seconds(config))) if registered else None,
        deadline=_deadline(config) if registered else None,
    )
    record = _keep_record(job, history, ctx, origin.run, registered=registered)
    with record.finishing(), ExitStack() as running:

        def clean_up(result: JobResult) -> None:
            record.job_ended(has_failed=result.verdict is not None)
            running.close()
            for member in planned.members:
                remove_local_files(job.folder / member.host, has_failed=result.verdict is not None)
                if not result.verdict:
                    restore_vanished(job.folder / member.host)

        def on_stuck(result: JobResult) -> int:
            clean_up(result)  # The process ends without leaving this block.
            with record.finishing():
                return ending.conclude(result)

        if params.enable_deck and planned.leads:
            running.enter_context(live_deck(history, task.name))
        running.callback(checkpoints.close)
        running.callback(uploader.close)
        if not planned.in_place:
            _warn_of_edits(history)
        if registered:
            signals.defer_sigterm()  # From here on the process has to live until it has stored the result or the error.
        result = launch(job, history, on_stuck)
        if job.on_late_stop and planned.leads and not result.verdict:
            signals.forward_sigterm(job.on_late_stop)  # The deck and the outputs are still to be uploaded.
        if history.snapshot().restart:  # Restarted ranks import the files again.
            _warn_of_edits(history)
        clean_up(result)
        return ending.finish(result, planned.placement.rank)


def _keep_record(job: JobSpec, history: History, ctx: FlyteContext, run_id: str, *, registered: bool) -> RecordKeeper:
    raw, attempts = ctx.file_access.raw_output_prefix.rstrip("/"), []
    if registered:
        prefix = Prefix.of(ctx)
        attempts = [each.uri for each in (*reversed(prefix.earlier()), prefix)]
    logs = f"{raw}/logs-{run_id}" if registered or ctx.file_access.is_remote(raw) else None
    return RecordKeeper(job, history, storage_of(ctx), logs, attempts)


def _age() -> float:
    return time.time() - psutil.Process().create_time()


def _asks_for_gpus(task: Task, placement: Placement) -> bool:
    if placement.platform == "sagemaker":
        return os.environ.get("SM_NUM_GPUS", "0") not in ("", "0")
    return any(str(each.gpu or 0) != "0" for each in (task.resources.requests, task.resources.limits))


def _deadline(config: Distributed) -> Deadline | None:
    """The operator checks ``active_deadline`` only when something else changes, and leaves no time to save."""
    if not isinstance(config.target, Kubernetes) or config.target.active_deadline is None:
        return None
    limit, elapsed = seconds(config.target.active_deadline), _age()
    return Deadline(time.monotonic() + limit - elapsed, f"its active_deadline of {limit:g} s")


def _warn_of_edits(history: HistoryWithDecks) -> None:
    if edited := edited_files():
        history.warned(
            f"{name_some(edited)} changed after this process imported it. The ranks import what is on disk, so they "
            "run the new code while this process still has the old. Restart it, or reload the module."
        )


def _preload(task: Task, config: Distributed) -> tuple[str, ...]:
    # The framework comes first: torch touches every module as it loads, which would wake flytekit's lazy ones.
    return (*FRAMEWORKS[config.framework].preload(partial(mentions, task)), f"{__package__}.preload")
