"""One call of a distributed task under flytekit, in its task process: from input literals to output literals."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from flytekit import Deck, FlyteContext, PythonFunctionTask
from flytekit.core.base_task import IgnoreOutputs
from flytekit.core.context_manager import ExecutionState
from flytekit.models.literals import Literal, LiteralMap

from ..adapter.calls import refuse_in_a_rank, run_call
from ..adapter.facts import TaskCall
from ..adapter.function import RankSettings
from ..adapter.input_hashes import short_hash
from ..adapter.reference import Loaded, Reference, refer_to
from ..checkpoints.locations import Locations, as_root
from ..config import Distributed, Kubernetes
from ..diagnosis.verdict import Verdict
from ..log import logger
from ..monitor.history import History
from . import internals
from .documents import FlytekitPrefix
from .live_deck import live_deck
from .local_outputs import restore_vanished
from .state import FlyteState, params_of, reseed_paths, state_of, storage_of
from .work import Task, TaskWork, pack, unpack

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
        asks_for_gpus=any(str(each.gpu or 0) != "0" for each in (task.resources.requests, task.resources.limits)),
        inputs={name: literal.to_flyte_idl() for name, literal in inputs.literals.items()},
        input_hashes={name: _hash(literal) for name, literal in inputs.literals.items()},
    )
    if (packed := run_call(call)) is None:
        raise IgnoreOutputs("The rank whose value is the task's raised IgnoreOutputs.")
    return unpack(packed)


@dataclass(kw_only=True)
class _FlytekitCall(TaskCall):
    """The parts of a call that go through flytekit's context."""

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
        if not (self.prefix and (paths := internals.checkpoint_paths(params_of(self.ctx)))):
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
            # The rebuilt exception shows its traceback itself, but not the exceptions that led to it.
            logger.error("%s", verdict.text if verdict.cause.exception["chained"] else verdict.brief)
        return error

    def after_success(self, host_folder: Path) -> None:
        restore_vanished(host_folder)


def _reference_to(task: Task) -> Reference:
    original = getattr(task, "original", task)  # A rank needs only the function, and is told the rest.
    home = task.task_function.__module__
    return refer_to(original, home, PythonFunctionTask, lambda found: found is original, task.instantiated_in)


def _hash(literal: Literal) -> str:
    data = literal.hash.encode() if literal.hash else literal.to_flyte_idl().SerializeToString(deterministic=True)
    return short_hash(data)
