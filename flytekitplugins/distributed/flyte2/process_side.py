"""One call of a distributed task under Flyte 2, in its task process: from input values to the output value."""

import asyncio
import base64
import enum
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

from .. import signals
from ..adapter.calls import refuse_in_a_rank, run_call
from ..adapter.facts import TaskCall
from ..adapter.function import RankSettings
from ..adapter.input_hashes import short_hash
from ..adapter.pages import TAB, publishing
from ..adapter.reference import Loaded, Reference, refer_to
from ..checkpoints.locations import Locations, as_root
from ..config import Distributed
from ..diagnosis.verdict import Verdict
from ..monitor.history import History
from ..monitor.page import render
from . import private_names
from .rank_side import Flyte2Work, carried_from
from .stores import Flyte2Prefix, code_of, is_recoverable, storage_with

Template = AsyncFunctionTaskTemplate[..., Any, Any]
_CHECKPOINTS = "distributed-checkpoints"


async def execute(task: Template, config: Distributed, values: dict[str, Any]) -> Any:
    refuse_in_a_rank(task.name, f"{task.func.__name__}.forward(...)")
    context, storage = flyte.ctx(), storage_with(private_names.storage_settings())
    assert context
    inputs, is_in_pod = await private_names.inputs_of(context, task.interface, values), context.mode == "remote"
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
        asks_for_gpus=bool(task.resources and task.resources.gpu),
        inputs={each.name: each.value for each in inputs.literals},
        input_hashes={
            each.name: short_hash(each.value.SerializeToString(deterministic=True)) for each in inputs.literals
        },
        local_identity=context.output_path,
        cancellation=(cancellation := Future[None]()),
    )
    # In a pod this is the main thread, which alone hears of signals, and its loop has nothing else to do.
    packed = run_call(call) if is_in_pod else await _run_on_a_thread(call, cancellation)
    assert packed is not None
    return await private_names.to_outputs(task.interface, base64.b64decode(packed))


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
    """The parts of a call that go through Flyte 2's context."""

    preload = f"{__package__}.server_imports"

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
            storage_settings=private_names.storage_settings(),
            has_report=self.task.report,
        )

    def default_locations(self) -> Locations:
        if prefix := self.prefix:
            return prefix.locations(f"{as_root(self.raw_prefix)}/{_CHECKPOINTS}", None)
        # The raw prefix is that of the whole local run, and the output path that of this call and its retries.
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

        self.show_tab(TAB, "")  # It comes before the ranks' tabs.
        return publishing(history, publish, "report", self.context.output_path)

    def backend_advice(self) -> str:
        return "Flyte's `clustered-task` plugin must be enabled, with the JobSet controller installed"

    def error_for(self, verdict: Verdict, own: BaseException | None) -> Exception:
        """Flyte 2 gives a caller only a code and a text, so the text has the rank's traceback."""
        # A process that has been told to end must not go on to the task's retries.
        if signals.is_pending() or not is_recoverable(verdict):
            return NonRecoverableError(verdict.text, code_of(verdict))
        return RuntimeUserError(code_of(verdict), verdict.text)


def _reference_to(task: Template) -> Reference:
    # override() makes a copy of the task that the module has, with the same function.
    return refer_to(task, task.func.__module__, AsyncFunctionTaskTemplate, lambda found: found.func is task.func)
