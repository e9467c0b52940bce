"""One call of a distributed task under Flyte 2, in its task process: from input values to the output value."""

import asyncio
import base64
import enum
import secrets
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import flyte
import flyte.report
import flyte.storage
from flyte.errors import NonRecoverableError, RuntimeUserError
from flyte.extend import AsyncFunctionTaskTemplate
from flyte.models import TaskContext

from .. import signals
from ..adapter.calls import TaskCall, refuse_in_a_rank
from ..adapter.ending import ForCaller
from ..adapter.facts import CallFacts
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
    facts = CallFacts(
        name=task.name,
        module=task.func.__module__,
        config=config,
        storage=storage,
        prefix=Flyte2Prefix.of(context, storage) if is_in_pod else None,
        raw_prefix=context.raw_data_path.path,
        folder=Path(flyte.storage.get_random_local_directory()),
        has_page=task.report,
        asks_for_gpus=bool(task.resources and task.resources.gpu),
        inputs={each.name: each.value for each in inputs.literals},
        input_hashes={
            each.name: short_hash(each.value.SerializeToString(deterministic=True)) for each in inputs.literals
        },
        local_identity=context.output_path,
        cancellation=(cancellation := Future[None]()),
    )
    call = _Flyte2Call(facts, task, context, inputs.SerializeToString(), values)
    # In a pod this is the main thread, which alone hears of signals, and its loop has nothing else to do.
    packed = call.run() if is_in_pod else await _run_on_a_thread(call, cancellation)
    assert packed is not None
    return await private_names.to_outputs(task.interface, base64.b64decode(packed))


async def _run_on_a_thread(call: TaskCall, cancellation: "Future[None]") -> str | None:
    running = asyncio.ensure_future(asyncio.to_thread(call.run))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        cancellation.set_result(None)
        with suppress(Exception):
            await running
        raise


class _ForFlyte2Caller(ForCaller):
    """Flyte 2 gives a caller only a code and a text, so the text has the rank's traceback."""

    def _error_for(self, verdict: Verdict, own: BaseException | None) -> Exception:
        # A process that has been told to end must not go on to the task's retries.
        if signals.is_pending() or not is_recoverable(verdict):
            return NonRecoverableError(verdict.text, code_of(verdict))
        return RuntimeUserError(code_of(verdict), verdict.text)


class _Flyte2Call(TaskCall):
    """The parts of a call that go through Flyte 2's context."""

    rank_imports = f"{__package__}.server_imports"
    caller = _ForFlyte2Caller

    def __init__(
        self, facts: CallFacts, task: Template, context: TaskContext, inputs: bytes, values: dict[str, Any]
    ) -> None:
        super().__init__(facts)
        self._task, self._context, self._inputs, self._values = task, context, inputs, values

    def _work(self, settings: RankSettings, *, in_place: bool) -> Flyte2Work:
        return Flyte2Work(
            reference=Loaded(self._task) if in_place else _reference_to(self._task),
            settings=settings,
            inputs=self._inputs,
            carried=carried_from(self._context),
            storage_settings=private_names.storage_settings(),
            has_report=self._task.report,
        )

    def _default_locations(self) -> Locations:
        if prefix := self._facts.prefix:
            return prefix.locations(f"{as_root(self._facts.raw_prefix)}/{_CHECKPOINTS}", None)
        # The raw prefix is that of the whole local run, and the output path that of this call and its retries.
        return Locations(f"{as_root(self._context.output_path)}/{_CHECKPOINTS}")

    def _new_output_folder(self) -> str:
        return f"{as_root(self._facts.raw_prefix)}/{secrets.token_hex(16)}"

    def _input_text(self, name: str) -> str:
        value = self._values[name]
        return str(value.name if isinstance(value, enum.Enum) else value)

    def _show_tab(self, name: str, html: str) -> None:
        self._context.report.get_tab(name).replace(html)

    def _live_page(self, history: History) -> AbstractContextManager[None]:
        def publish() -> None:
            self._show_tab(TAB, render(history, self._task.name))
            flyte.report.flush()

        self._show_tab(TAB, "")  # It comes before the ranks' tabs.
        return publishing(history, publish, "report", self._context.output_path)

    def _why_one_pod(self) -> str:
        return "Flyte's `clustered-task` plugin must be enabled, with the JobSet controller installed"


def _reference_to(task: Template) -> Reference:
    # override() makes a copy of the task that the module has, with the same function.
    return refer_to(task, task.func.__module__, AsyncFunctionTaskTemplate, lambda found: found.func is task.func)
