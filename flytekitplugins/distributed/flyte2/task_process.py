"""Runs one call of a distributed task under Flyte 2, from the input values to the output value."""

import asyncio
import base64
import enum
import os
import secrets
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flyte
import flyte.report
import flyte.storage
from flyte.errors import NonRecoverableError, RuntimeUserError
from flyte.extend import AsyncFunctionTaskTemplate
from flyte.models import TaskContext
from flyteidl2.core import execution_pb2
from flyteidl2.task import common_pb2

from .. import signals
from ..checkpoints.locations import Locations
from ..config import Distributed
from ..diagnosis.faults import Kind
from ..diagnosis.verdict import Verdict
from ..monitor.history import History
from ..storage.files import Storage, as_root
from ..task.deck import TAB, publishing, render
from ..task.input_hashes import short_hash
from ..task.output_prefix import OutputPrefix
from ..task.sdk import RankSettings, TaskCall
from ..task.task_loader import Loaded, Reference, refer_to
from ..task.task_process import refuse_in_a_rank, run_call
from . import private_api
from .rank import Flyte2Work, carried_from
from .storage import storage_with

Template = AsyncFunctionTaskTemplate[..., Any, Any]
_CHECKPOINTS = "distributed-checkpoints"


async def execute(task: Template, config: Distributed, values: dict[str, Any]) -> Any:
    refuse_in_a_rank(task.name, f"{task.func.__name__}.forward(...)")
    context, storage = flyte.ctx(), storage_with(private_api.storage_settings())
    assert context
    inputs, is_in_pod = await private_api.inputs_of(context, task.interface, values), context.mode == "remote"
    call = _Flyte2Call(
        task=task,
        context=context,
        literals=inputs.SerializeToString(),
        values=values,
        name=task.name,
        module=task.func.__module__,
        config=config,
        storage=storage,
        prefix=Flyte2Prefix.of(context, storage) if is_in_pod else None,
        raw_prefix=context.raw_data_path.path,
        folder=Path(flyte.storage.get_random_local_directory()),
        has_deck=task.report,
        inputs={each.name: each.value for each in inputs.literals},
        input_hashes={
            each.name: short_hash(each.value.SerializeToString(deterministic=True)) for each in inputs.literals
        },
        local_identity=context.output_path,
        cancellation=(cancellation := Future[None]()),
    )
    # In a pod the job blocks the main thread, since only that thread gets signals and its event loop is otherwise idle.
    packed = run_call(call) if is_in_pod else await _run_on_a_thread(call, cancellation)
    assert packed is not None
    return await private_api.to_outputs(task.interface, base64.b64decode(packed))


async def _run_on_a_thread(call: TaskCall, cancellation: "Future[None]") -> str | None:
    running = asyncio.ensure_future(asyncio.to_thread(run_call, call))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        cancellation.set_result(None)
        with suppress(Exception):
            await running
        raise


@dataclass(kw_only=True)
class _Flyte2Call(TaskCall):
    """Implements ``TaskCall`` for Flyte 2."""

    preload = f"{__package__}.preload"

    task: Template
    context: TaskContext
    literals: bytes
    values: dict[str, Any]

    def work(self, settings: RankSettings) -> Flyte2Work:
        return Flyte2Work(
            reference=Loaded(self.task) if settings.in_place else _reference_to(self.task),
            settings=settings,
            inputs=self.literals,
            carried=carried_from(self.context),
            storage_settings=private_api.storage_settings(),
            has_report=self.task.report,
        )

    def default_locations(self) -> Locations:
        if prefix := self.prefix:
            return prefix.locations(f"{as_root(self.raw_prefix)}/{_CHECKPOINTS}", None)
        # In a local run, all tasks share one raw data prefix. So checkpoints go under the output path, which only this
        # call and its retries use.
        return Locations(f"{as_root(self.context.output_path)}/{_CHECKPOINTS}")

    def new_output_folder(self) -> str:
        return f"{as_root(self.raw_prefix)}/{secrets.token_hex(16)}"

    def input_text(self, name: str) -> str:
        value = self.values[name]
        return str(value.name if isinstance(value, enum.Enum) else value)

    def show_tab(self, title: str, html: str) -> None:
        self.context.report.get_tab(title).replace(html)

    def live_deck(self, history: History) -> AbstractContextManager[None]:
        def publish() -> None:
            self.show_tab(TAB, render(history, self.task.name))
            flyte.report.flush()

        self.show_tab(TAB, "")  # The empty tab is created first, so that it comes before the ranks' tabs.
        return publishing(history, publish, "report", self.context.output_path)

    def backend_advice(self) -> str:
        return "Flyte's `clustered-task` plugin must be enabled, with the JobSet controller installed"

    def error_for(self, verdict: Verdict, own: BaseException | None) -> Exception:
        """Returns a failed local run's exception, with the rank's traceback in the text.

        Flyte 2 passes only an error code and a text on to the caller.
        """
        # After a stop signal the error is not recoverable, so that the process exits instead of retrying the task.
        if signals.is_pending() or not _is_recoverable(verdict):
            return NonRecoverableError(verdict.text, _code_of(verdict))
        return RuntimeUserError(_code_of(verdict), verdict.text)


def _reference_to(task: Template) -> Reference:
    # override() makes a copy of a task, so this object may not be the one that its module defines. The module's task is
    # therefore found by comparing functions.
    return refer_to(task, task.func.__module__, AsyncFunctionTaskTemplate, lambda found: found.func is task.func)


class Flyte2Prefix(OutputPrefix):
    """A Flyte 2 attempt's output prefix. Its last part counts attempts from 1, and FLYTE_ATTEMPT_NUMBER from 0."""

    deck_file, first_number = "report.html", 1

    @classmethod
    def of(cls, context: TaskContext, storage: Storage) -> "Flyte2Prefix":
        uri, attempt = context.output_path.rstrip("/"), int(os.environ.get("FLYTE_ATTEMPT_NUMBER") or 0)
        node, _, last = uri.rpartition("/")
        return cls(uri, storage, attempt, node if last == str(attempt + 1) else None)

    def _stored_beside(self, outputs: bytes) -> list[str]:
        literals = [each.value for each in common_pb2.Outputs.FromString(outputs).literals]
        return [each.offloaded_metadata.uri for each in literals if each.HasField("offloaded_metadata")]

    def _error_document(self, verdict: Verdict) -> bytes:
        kinds = execution_pb2.ContainerError
        error = execution_pb2.ContainerError(
            code=_code_of(verdict),
            message=verdict.text_with_last_lines,
            kind=kinds.RECOVERABLE if _is_recoverable(verdict) else kinds.NON_RECOVERABLE,
            origin=execution_pb2.ExecutionError.USER,
        )
        return bytes(execution_pb2.ErrorDocument(error=error).SerializeToString())


def _code_of(verdict: Verdict) -> str:
    """Returns the Flyte 2 error code for a failed job, which is the class name of the exception."""
    exception = verdict.cause.exception
    return str(exception["classes"][0][1].rpartition(".")[2]) if exception else type(verdict.to_exception()).__name__


def _is_recoverable(verdict: Verdict) -> bool:
    """Returns whether Flyte 2 should retry the failed job.

    Unlike flytekit, Flyte 2 retries every exception of the user's code except ``NonRecoverableError``.
    """
    cause = verdict.cause
    if any(name == "NonRecoverableError" for _, name in (cause.exception or {}).get("classes", ())):
        return False
    return cause.retryable or cause.kind not in (Kind.CLUSTER, Kind.INTERNAL)
