"""Runs a flytekit task in a rank: converts the inputs, calls the function, and converts the chosen return value."""

import base64
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from flyteidl.core import literals_pb2
from flytekit import FlyteContext, FlyteContextManager, PythonFunctionTask
from flytekit.core.base_task import IgnoreOutputs
from flytekit.core.context_manager import ExecutionState
from flytekit.core.data_persistence import FileAccessProvider
from flytekit.core.type_engine import TypeEngine
from flytekit.deck import DeckField
from flytekit.exceptions.system import FlyteDownloadDataException, FlyteUploadDataException
from flytekit.models.literals import LiteralMap

from ..context import running_as
from ..errors import DistributedError
from ..frameworks.torch import loading_onto_own_gpu
from ..runtime.rank.worker import Worker
from ..storage.retries import is_lasting
from ..task.rank import ELSEWHERE, IGNORED, FunctionCall
from ..task.sdk import RankSettings
from ..task.task_loader import Reference
from . import private_api
from .context import FlyteState, params_of, state_of, storage_of, with_context
from .files import SharedInputs, outliving_the_rank
from .values import FlytekitValues, kinds_of

Task = PythonFunctionTask[Any]


def pack(literals: LiteralMap) -> str:
    return base64.b64encode(literals.to_flyte_idl().SerializeToString()).decode()


def unpack(text: str) -> LiteralMap:
    literals: LiteralMap = LiteralMap.from_flyte_idl(literals_pb2.LiteralMap.FromString(base64.b64decode(text)))
    return literals


@dataclass(frozen=True, kw_only=True)
class TaskWork:
    """The picklable callable that each rank runs for one call of a flytekit task.

    On the output rank it returns ``{"outputs": PACKED_LITERALS}``, or ``{"outputs": None}`` after ``IgnoreOutputs``.
    """

    reference: Reference
    state: FlyteState
    inputs: str
    settings: RankSettings

    def __call__(self, worker: Worker) -> dict[str, str | None] | None:
        task = self.reference.load()
        return (self._with_common_storage(task, worker) if self.settings.has_copies else self)._run(task, worker)

    def _run(self, task: Task, worker: Worker) -> dict[str, str | None] | None:
        with self.state.entered(worker.folder) as (base, for_inputs):
            call = FunctionCall(self.settings, worker, storage_of(base))
            with running_as(call.context), with_context(call.context) as ctx, self._sending_decks(task, worker):
                with _failing_retryably(self.state.mode), loading_onto_own_gpu(worker.gpus):
                    inputs = self._convert_inputs(task, ctx, for_inputs)
                directory = os.getcwd()
                value = call.run(task.task_function, inputs, ignoring=(IgnoreOutputs,))
                with self._for_outputs(ctx, worker, directory) as converting, _failing_retryably(self.state.mode):
                    if (value := call.choose(value, FlytekitValues(task, converting))) is ELSEWHERE:
                        return None
                    if value is IGNORED:
                        return {"outputs": None}
                    literals, values = private_api.to_literals(task, value, converting)
                if self.state.enable_deck:
                    private_api.add_standard_decks(task, inputs, values, ctx)
                return {"outputs": pack(literals)}

    def _with_common_storage(self, task: Task, worker: Worker) -> "TaskWork":
        """Returns a copy of this object that uses rank 0's raw data prefix, so all ranks write files to one place.

        When a launcher starts ``pyflyte run`` several times, each process would otherwise use its own temporary folder.
        """
        prefix = self.state.raw_output_prefix
        if worker.place.rank == 0 and not FileAccessProvider.is_remote(prefix):
            os.makedirs(prefix, exist_ok=True)
            # Rank 0 creates a new folder, so that each host can test whether it shares rank 0's file system.
            prefix = tempfile.mkdtemp(dir=prefix)
        prefix = worker.client.broadcast("started", prefix)
        reached = FileAccessProvider.is_remote(prefix) or os.path.isdir(prefix)
        files = [name for name, kind in kinds_of(task).items() if kind.is_file_backed]
        if files and not reached:
            raise DistributedError(
                f"{task.name} returns files ({', '.join(files)}), but this host cannot reach {prefix}, where host 0 "
                "keeps them. Give every copy of `pyflyte run` the same --raw-output-data-prefix, a URI such as "
                "s3://bucket/prefix, or set TMPDIR to a folder that all hosts share."
            )
        worker.client.gather("checked the storage")
        return replace(self, state=replace(self.state, raw_output_prefix=prefix)) if reached else self

    def _convert_inputs(self, task: Task, ctx: FlyteContext, access: SharedInputs) -> dict[str, Any]:
        with FlyteContextManager.with_context(ctx.with_file_access(access)) as converting, access.sharing_paths():
            return dict(TypeEngine.literal_map_to_kwargs(converting, unpack(self.inputs), task.python_interface.inputs))

    @contextmanager
    def _for_outputs(self, ctx: FlyteContext, worker: Worker, first_directory: str) -> Iterator[FlyteContext]:
        # A local run does not upload output files, so with several hosts remote mode is used to force the upload.
        mode = (
            ExecutionState.Mode.TASK_EXECUTION
            if self.settings.has_copies and len(worker.place.hosts) > 1
            else self.state.mode
        )
        state = state_of(ctx).with_params(mode=mode)
        in_caller = self.settings.in_place
        with (
            FlyteContextManager.with_context(ctx.with_execution_state(state)) as entered,
            nullcontext() if in_caller else outliving_the_rank(worker.folder, first_directory, ctx.file_access),
        ):
            yield entered

    @contextmanager
    def _sending_decks(self, task: Task, worker: Worker) -> Iterator[None]:
        if not self.state.enable_deck:
            yield
            return
        params = params_of(FlyteContextManager.current_context())
        if DeckField.TIMELINE in task.deck_fields:
            params.decks.append(params.timeline_deck)

        def send() -> None:
            worker.client.send_tabs({deck.name: deck.html for deck in params.decks if deck.html})

        # Ranks send their decks to the task process, which is the only writer of deck.html.
        with private_api.redirecting_deck_publish(send):
            try:
                yield
            finally:
                send()


@contextmanager
def _failing_retryably(mode: ExecutionState.Mode | None) -> Iterator[None]:
    """Makes a transient failure to transfer a registered task's inputs or outputs a retryable error."""
    try:
        yield
    except (FlyteDownloadDataException, FlyteUploadDataException, OSError) as error:
        if mode != ExecutionState.Mode.TASK_EXECUTION or is_lasting(error):
            raise
        raise DistributedError(f"An input or output could not be transferred: {error}", retryable=True) from error
