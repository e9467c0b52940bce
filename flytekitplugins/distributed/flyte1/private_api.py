"""Holds every use and patch of flytekit's private names. A test fails when flytekit changes one of those names."""

import copy
import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from flytekit import Deck, ExecutionParameters, FlyteContext, FlyteDirectory, FlyteFile, PodTemplate, PythonFunctionTask
from flytekit.core.array_node_map_task import ArrayNodeMapTask
from flytekit.core.base_task import Task
from flytekit.core.checkpointer import SyncCheckpoint
from flytekit.core.context_manager import FlyteEntities
from flytekit.core.data_persistence import FileAccessProvider
from flytekit.core.legacy_map_task import MapPythonTask
from flytekit.core.local_cache import LocalTaskCache
from flytekit.core.node import Node
from flytekit.core.promise import Promise, VoidPromise
from flytekit.core.resources import Resources, ResourceSpec
from flytekit.models.literals import Literal, LiteralMap
from flytekit.models.task import Resources as ResourcesModel
from flytekit.types.directory.types import FlyteDirToMultipartBlobTransformer
from flytekit.types.file.file import FlyteFilePathTransformer
from flytekit.utils.asyn import run_sync

from ..task import local_cache

T = TypeVar("T")


def to_literals(task: PythonFunctionTask[Any], value: Any, ctx: FlyteContext) -> tuple[LiteralMap, dict[str, Any]]:
    """Converts a task's return value to literals, with artifact metadata. Also returns the values by output name."""
    converted: tuple[LiteralMap, dict[str, Any]] = run_sync(task._output_to_literal_map, value, ctx)
    return converted


def add_standard_decks(
    task: PythonFunctionTask[Any], inputs: dict[str, Any], outputs: dict[str, Any], ctx: FlyteContext
) -> None:
    task._write_decks(inputs, outputs, ctx, ctx.user_space_params)


@contextmanager
def placing_inputs(folder_for: Callable[[str], Path]) -> Iterator[None]:
    """In the block, a remote file or directory gets its local path under ``folder_for(uri)``, not a random one."""

    def place(value: FlyteFile[Any] | FlyteDirectory[Any]) -> None:
        if not value.remote_source:
            return
        path = folder_for(value.remote_source)
        path.mkdir(parents=True, exist_ok=True)
        downloader: Any = value._downloader
        if isinstance(value, FlyteFile):
            path /= os.path.basename(downloader.local_path) if os.path.basename(value.remote_source) else "file"
            value._local_path = str(path)
        downloader.local_path = str(path)
        # For an input declared as os.PathLike, flytekit sets `path` to the remote URI. That is left unchanged.
        if value.path != value.remote_source:
            value.path = str(path)

    with _after_file_conversions("async_to_python_value", place):
        yield


@contextmanager
def rewriting_output_uris(rewrite: Callable[[str], str]) -> Iterator[None]:
    """In the block, the URI of every file or directory that becomes a literal passes through ``rewrite``."""

    def change(literal: Literal) -> None:
        literal.scalar.blob._uri = rewrite(str(literal.scalar.blob.uri))

    with _after_file_conversions("async_to_literal", change):
        yield


@contextmanager
def _after_file_conversions(method: str, then: Callable[[Any], None]) -> Iterator[None]:
    """Within the block, calls ``then`` with the result of each conversion of a ``FlyteFile`` or ``FlyteDirectory``.

    The two type transformers are patched, because only they also see files nested in dataclasses and pydantic models.
    """

    def followed(convert: Any) -> Any:
        async def convert_and_then(*args: Any, **kwargs: Any) -> Any:
            then(result := await convert(*args, **kwargs))
            return result

        return convert_and_then

    with ExitStack() as patches:
        for transformer in (FlyteFilePathTransformer, FlyteDirToMultipartBlobTransformer):
            original = getattr(transformer, method)
            patches.callback(setattr, transformer, method, original)
            setattr(transformer, method, followed(original))
        yield


@functools.cache
def adjust_overriding_templates(
    kind: type[T], adjust: Callable[[T, PodTemplate | None, ResourceSpec], PodTemplate | None]
) -> None:
    """Makes ``with_overrides()`` on a task of class ``kind`` take its pod template from ``adjust``.

    ``adjust`` gets the task, and the template and the GPU resources that the node overrides, if any. flytekit keeps
    those on the workflow's node and never passes them to the task, so this patches ``Node``.
    """
    with_overrides = Node.with_overrides

    def gpus_in(entries: Any) -> Resources:
        return Resources(gpu={each.name: each.value for each in entries}.get(ResourcesModel.ResourceName.GPU))

    @functools.wraps(with_overrides)
    def adjusted(node: Node, *args: Any, **kwargs: Any) -> Any:
        with_overrides(node, *args, **kwargs)
        if isinstance(task := node.run_entity, kind):
            # with_overrides() may be called again on the same node, so the user's own template is kept.
            given = vars(node)["given_template"] = kwargs.get("pod_template") or vars(node).get("given_template")
            # flytekit cannot override the template of its legacy map task.
            resources = None if isinstance(node.flyte_entity, MapPythonTask) else node._resources
            requests, limits = (resources.requests, resources.limits) if resources else ((), ())
            node._pod_template = adjust(task, given, ResourceSpec(gpus_in(requests), gpus_in(limits)))
        return node

    Node.with_overrides = adjusted  # type: ignore[method-assign,assignment]


@functools.cache
def inspect_map_tasks(kind: type[T], inspect: Callable[[T, Any], None]) -> None:
    """Patches ``map_task`` to call ``inspect(task, mapper)`` whenever it wraps a task of class ``kind``."""

    def followed(construct: Any) -> Any:
        @functools.wraps(construct)
        def construct_and_inspect(mapper: Any, python_function_task: Any, *args: Any, **kwargs: Any) -> None:
            construct(mapper, python_function_task, *args, **kwargs)
            is_partial = isinstance(python_function_task, functools.partial)
            if isinstance(task := python_function_task.func if is_partial else python_function_task, kind):
                inspect(task, mapper)

        return construct_and_inspect

    for mapper_class in (ArrayNodeMapTask, MapPythonTask):
        mapper_class.__init__ = followed(mapper_class.__init__)  # type: ignore[method-assign]


@functools.cache
def guard_local_cache() -> None:
    """Patches flytekit so that a local call skips the cache whenever ``local_cache.may_use_cache()`` is false."""
    local_execute = Task.local_execute

    @functools.wraps(local_execute)
    def noted(task: Task, ctx: FlyteContext, /, **kwargs: Any) -> Any:
        # A map task keeps the task that it wraps in _run_task.
        with local_cache.calling(getattr(getattr(task, "_run_task", task), "task_config", None)):
            return local_execute(task, ctx, **kwargs)

    def guarded(use: Callable[..., Any]) -> Any:
        return staticmethod(lambda *args, **kwargs: use(*args, **kwargs) if local_cache.may_use_cache() else None)

    Task.local_execute = noted  # type: ignore[method-assign,assignment]
    for method in ("get", "set"):
        setattr(LocalTaskCache, method, guarded(getattr(LocalTaskCache, method)))


@contextmanager
def redirecting_deck_publish(publish: Callable[[], None]) -> Iterator[None]:
    """In the block, ``Deck.publish()`` calls ``publish`` and writes no file."""
    original = vars(Deck)["publish"]
    Deck.publish = staticmethod(publish)  # type: ignore[method-assign]
    try:
        yield
    finally:
        Deck.publish = original  # type: ignore[method-assign]


def wrap_local_execute(mapper: Any, wrapper: Callable[..., Any]) -> None:
    """Routes local calls of the map task through ``wrapper(local_execute, ctx, **inputs)``."""
    mapper.local_execute = functools.partial(wrapper, mapper.local_execute)


def check_config_overrides(result: Any, check: Callable[[object], None]) -> None:
    """Makes ``with_overrides(task_config=...)`` on a local result call ``check``. flytekit would ignore the call."""

    def with_overrides(*args: object, task_config: object = None, **kwargs: object) -> Any:
        if task_config is not None:
            check(task_config)
        return result

    # With several outputs the result is a tuple, which forwards with_overrides() to its first element.
    first = result[0] if isinstance(result, tuple) else result
    if isinstance(first, Promise | VoidPromise):
        vars(first)["with_overrides"] = with_overrides


def copy_of(task: PythonFunctionTask[Any], name: str, config: object) -> Any:
    """Returns a copy of the task with another name and config. The copy's container still loads the original task."""
    variant = copy.copy(task)
    vars(variant).update(_name=name, _task_config=config, _metadata=copy.copy(task.metadata))
    FlyteEntities.entities.append(variant)
    return variant


def extend_name(mapper: Any, suffix: str) -> None:
    """Appends ``suffix`` to a map task's name.

    flytekit names a map task after its function alone, so map tasks of two ``with_config()`` variants would collide.
    """
    mapper._name += suffix


def checkpoint_paths(params: ExecutionParameters) -> tuple[str, str | None] | None:
    """Returns flytekit's checkpoint paths for this attempt and for the previous one, if it has any."""
    checkpoint = params._checkpoint
    if not isinstance(checkpoint, SyncCheckpoint):
        return None
    return checkpoint._checkpoint_dest, checkpoint._checkpoint_src


def execution_metadata(file_access: FileAccessProvider) -> dict[str, str] | None:
    return file_access._execution_metadata


def output_prefix(params: ExecutionParameters) -> str:
    """Returns the prefix under which ``pyflyte-execute`` writes this task's outputs or error."""
    prefix = params.output_metadata_prefix.rstrip("/")
    if "flytekit.core.legacy_map_task.MapTaskResolver" not in sys.argv:
        return prefix
    from flytekit.bin.entrypoint import _compute_array_job_index

    return os.path.join(prefix, str(_compute_array_job_index()))
