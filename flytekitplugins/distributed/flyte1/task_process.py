"""Runs one call of a distributed task under flytekit, from the input literals to the output literals."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from flyteidl.core import errors_pb2, execution_pb2, literals_pb2
from flytekit import Deck, ExecutionParameters, FlyteContext, PythonFunctionTask, current_context
from flytekit.core.base_task import IgnoreOutputs
from flytekit.core.context_manager import ExecutionState
from flytekit.deck.deck import DECK_FILE_NAME
from flytekit.models.literals import Literal, LiteralMap

from ..checkpoints.locations import Locations
from ..config import Distributed, Kubernetes
from ..diagnosis.verdict import Verdict
from ..log import logger
from ..monitor.history import History
from ..storage.files import as_root
from ..task.deck import TAB, publishing, render
from ..task.input_hashes import short_hash
from ..task.output_prefix import OutputPrefix
from ..task.sdk import RankSettings, TaskCall
from ..task.task_loader import Loaded, Reference, refer_to
from ..task.task_process import refuse_in_a_rank, run_call
from . import private_api
from .context import FlyteState, params_of, reseed_paths, state_of, storage_of
from .files import restore_vanished
from .rank import Task, TaskWork, pack, unpack

_CHECKPOINTS = "distributed"


def execute(task: Task, config: Distributed, ctx: FlyteContext, inputs: LiteralMap) -> LiteralMap:
    refuse_in_a_rank(task.name, f"{task.task_function.__name__}.task_function(...)")
    reseed_paths()
    is_registered = state_of(ctx).mode == ExecutionState.Mode.TASK_EXECUTION and params_of(ctx).output_metadata_prefix
    if not is_registered and os.environ.get("FLYTE_DISTRIBUTED_SUBMIT") == "1":
        from .submit import submit

        return submit(task, ctx, inputs)
    call = _FlytekitCall(
        task=task,
        ctx=ctx,
        literals=inputs,
        name=task.name,
        module=task.task_function.__module__,
        config=config,
        storage=storage_of(ctx),
        prefix=FlytekitPrefix.of(ctx) if is_registered else None,
        raw_prefix=ctx.file_access.raw_output_prefix,
        folder=Path(ctx.file_access.get_random_local_directory()),
        has_deck=params_of(ctx).enable_deck,
        inputs={name: literal.to_flyte_idl() for name, literal in inputs.literals.items()},
        input_hashes={name: _hash(literal) for name, literal in inputs.literals.items()},
    )
    if (packed := run_call(call)) is None:
        raise IgnoreOutputs("The rank whose value is the task's raised IgnoreOutputs.")
    return unpack(packed)


@dataclass(kw_only=True)
class _FlytekitCall(TaskCall):
    """Implements ``TaskCall`` for flytekit."""

    preload = f"{__package__}.preload"

    task: Task
    ctx: FlyteContext
    literals: LiteralMap

    def work(self, settings: RankSettings) -> TaskWork:
        reference = Loaded(self.task) if settings.in_place else _reference_to(self.task)
        return TaskWork(
            reference=reference, state=FlyteState.of(self.ctx), inputs=pack(self.literals), settings=settings
        )

    def default_locations(self) -> Locations:
        if not (self.prefix and (paths := private_api.checkpoint_paths(params_of(self.ctx)))):
            return Locations(self.new_output_folder())
        root, previous = (path and f"{path.rstrip('/')}/{_CHECKPOINTS}" for path in paths)
        assert root
        return self.prefix.locations(root, previous)

    def new_output_folder(self) -> str:
        return as_root(self.ctx.file_access.get_random_remote_directory())

    def input_text(self, name: str) -> str:
        return str(self.literals.literals[name].scalar.primitive.value)

    def show_tab(self, title: str, html: str) -> None:
        decks = params_of(self.ctx).decks
        decks[:] = [*(deck for deck in decks if deck.name != title), Deck(title, html, auto_add_to_deck=False)]

    def live_deck(self, history: History) -> AbstractContextManager[None]:
        return live_deck(history, self.task.name)

    def backend_advice(self) -> str:
        if not isinstance(self.config.target, Kubernetes):
            return "The connector must be running, and Flyte must be sending this task type to it"
        return (
            "The `pytorch` backend plugin must be enabled in Flyte's task-plugins, with the Kubeflow training operator "
            "installed"
        )

    def error_for(self, verdict: Verdict, own: BaseException | None) -> Exception:
        if isinstance(own, Exception) and verdict.cause.exception:
            logger.error("%s", verdict.brief)
            return verdict.annotate(own)
        error = verdict.to_exception()
        if verdict.cause.exception and str(error) != verdict.text:
            # A rank's re-raised exception shows its own traceback but not its chained causes, so those are logged.
            logger.error("%s", verdict.text if verdict.cause.exception["chained"] else verdict.brief)
        return error

    def after_success(self, host_folder: Path) -> None:
        restore_vanished(host_folder)


def _reference_to(task: Task) -> Reference:
    # Ranks load the original of a with_config() task, since they need only its function.
    original = getattr(task, "original", task)
    home = task.task_function.__module__
    return refer_to(original, home, PythonFunctionTask, lambda found: found is original, task.instantiated_in)


def _hash(literal: Literal) -> str:
    data = literal.hash.encode() if literal.hash else literal.to_flyte_idl().SerializeToString(deterministic=True)
    return short_hash(data)


class FlytekitPrefix(OutputPrefix):
    """The output prefix of an attempt that ``pyflyte-execute`` runs."""

    deck_file, first_number = DECK_FILE_NAME, 0

    @classmethod
    def of(cls, ctx: FlyteContext) -> "FlytekitPrefix":
        params, number = params_of(ctx), os.environ.get("FLYTE_ATTEMPT_NUMBER", "")
        uri = private_api.output_prefix(params)
        node, _, last = uri.rpartition("/")
        # The attempt's number is normally the last part of the output prefix. flytekit's legacy map task appends the
        # element's index instead, which must not be mistaken for that number.
        is_numbered = last == number and uri == params.output_metadata_prefix.rstrip("/")
        return cls(uri, storage_of(ctx), int(number) if number.isdecimal() else 0, node if is_numbered else None)

    def _stored_beside(self, outputs: bytes) -> list[str]:
        literals = literals_pb2.LiteralMap.FromString(outputs).literals.values()
        return [each.offloaded_metadata.uri for each in literals if each.HasField("offloaded_metadata")]

    def _error_document(self, verdict: Verdict) -> bytes:
        cause, kinds = verdict.cause, errors_pb2.ContainerError
        default_code = "USER:Recoverable" if cause.retryable else "USER:RuntimeError"
        error = errors_pb2.ContainerError(
            code=(cause.exception or {}).get("code") or default_code,
            message=verdict.text_with_last_lines,
            kind=kinds.RECOVERABLE if cause.retryable else kinds.NON_RECOVERABLE,
            origin=execution_pb2.ExecutionError.USER,
            worker=cause.host or "",
        )
        error.timestamp.GetCurrentTime()
        document: bytes = errors_pb2.ErrorDocument(error=error).SerializeToString()
        return document


@contextmanager
def live_deck(history: History, task_name: str) -> Iterator[None]:
    """Adds the "Distributed" tab to the current task's deck, and keeps publishing the deck until the block ends."""
    params = current_context()
    # The "Distributed" tab goes first, so that it opens by default. Local runs share the list of decks, so an earlier
    # task's tab is removed.
    params.decks[:] = [_HistoryDeck(history, task_name), *(d for d in params.decks if not isinstance(d, _HistoryDeck))]
    publisher = _Publisher(FlyteContext.current_context(), params)
    if not publisher.prefix:
        logger.info("The deck of %s is at %s", task_name, publisher.path.absolute().as_uri())
    with publishing(history, publisher.publish, "deck", publisher.prefix or publisher.path):
        yield


class _HistoryDeck(Deck):
    """The deck's "Distributed" tab, which is rendered from the job's history each time it is read."""

    def __init__(self, history: History, task_name: str) -> None:
        super().__init__(TAB, auto_add_to_deck=False)
        self._history, self._task_name = history, task_name

    @property
    def html(self) -> str:
        return render(self._history, self._task_name)


class _Publisher:
    """Writes and uploads the task's deck. ``Deck.publish()`` would add a folder and a Timeline row on each call."""

    def __init__(self, ctx: FlyteContext, params: ExecutionParameters) -> None:
        self._ctx = ctx
        self.path = Path(ctx.file_access.get_random_local_directory(), DECK_FILE_NAME)
        registered = ctx.execution_state is not None and ctx.execution_state.mode == ExecutionState.Mode.TASK_EXECUTION
        self.prefix = params.output_metadata_prefix if registered else None

    def publish(self) -> None:
        page = self._ctx.get_deck()
        partial = self.path.with_suffix(".partial")
        # In a notebook, flytekit returns the deck's HTML wrapped in a display object.
        partial.write_text(page if isinstance(page, str) else page.data, encoding="utf-8", errors="replace")
        partial.replace(self.path)
        if self.prefix:
            store = self._ctx.file_access.get_filesystem_for_path(self.prefix)
            # Without a content type, browsers download the deck instead of showing it. S3 and GCS name the option
            # differently, so both names are passed.
            store.put(
                str(self.path), f"{self.prefix}/{DECK_FILE_NAME}", ContentType="text/html", content_type="text/html"
            )
