"""Holds every use and patch of Flyte 2's private names. Because of them, setup.py bounds the SDK's version."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import flyte.storage
from flyte._context import internal_ctx
from flyte._initialize import _get_init_config
from flyte._internal.resolvers.default import DefaultTaskResolver
from flyte._internal.runtime import convert, io
from flyte.models import NativeInterface, TaskContext
from flyte.report import Report
from flyte.syncify import syncify
from flyteidl2.task import common_pb2

from ..task import local_cache

__all__ = ["DefaultTaskResolver", "Report"]


@contextmanager
def entering(context: TaskContext) -> Iterator[None]:
    """In the block, ``flyte.ctx()`` gives ``context``."""
    with internal_ctx().replace_task_context(context):
        yield


@contextmanager
def noting_uploads() -> Iterator[dict[str, str]]:
    """Yields a dict that maps the URI of each upload in the block to its local path, which a ``Dir`` does not keep."""
    uploads: dict[str, str] = {}
    put = flyte.storage.put

    async def put_and_note(from_path: str, *arguments: Any, **options: Any) -> str:
        uri = await put(from_path, *arguments, **options)
        uploads[uri.rstrip("/")] = from_path
        return uri

    flyte.storage.put = put_and_note
    try:
        yield uploads
    finally:
        flyte.storage.put = put


@functools.cache
def guard_local_cache() -> None:
    """Patches Flyte 2 so that a local call skips the cache whenever ``local_cache.may_use_cache()`` is false."""
    from flyte._internal.controllers._local_controller import LocalController
    from flyte._persistence._task_cache import LocalTaskCache

    submit = LocalController.submit

    async def submit_and_note(controller: Any, task: Any, /, *arguments: Any, **options: Any) -> Any:
        with local_cache.calling(getattr(task, "plugin_config", None)):
            return await submit(controller, task, *arguments, **options)

    def guarded(use: Callable[..., Any]) -> Any:
        async def use_if_cacheable(*arguments: Any) -> Any:
            return await use(*arguments) if local_cache.may_use_cache() else None

        return staticmethod(use_if_cacheable)

    LocalController.submit = submit_and_note  # type: ignore[method-assign]
    for method in ("get", "set"):
        setattr(LocalTaskCache, method, guarded(getattr(LocalTaskCache, method)))


def storage_settings() -> Any:
    """Returns the settings that were passed to ``flyte.init(storage=...)``, or ``None``."""
    return getattr(_get_init_config(), "storage", None)


async def inputs_of(context: TaskContext, interface: NativeInterface, values: dict[str, Any]) -> common_pb2.Inputs:
    """Returns the task's inputs as literals.

    A pod rereads the stored inputs, since converting a data frame or a pickle back to a literal would upload it again.
    """
    if context.input_path:
        loaded = await io.load_inputs(context.input_path, path_rewrite_config=context.raw_data_path.path_rewrite)
        return loaded.proto_inputs
    return (await convert.convert_from_native_to_inputs(interface, **values)).proto_inputs


async def to_inputs(interface: NativeInterface, data: bytes) -> dict[str, Any]:
    return await convert.convert_inputs_to_native(convert.Inputs(common_pb2.Inputs.FromString(data)), interface)


async def from_outputs(interface: NativeInterface, value: Any, task_name: str) -> bytes:
    outputs = await convert.convert_from_native_to_outputs(value, interface, task_name)
    return bytes(outputs.proto_outputs.SerializeToString())


async def to_outputs(interface: NativeInterface, data: bytes) -> Any:
    return await convert.convert_outputs_to_native(interface, convert.Outputs(common_pb2.Outputs.FromString(data)))


def stop_background_loop() -> None:
    """Stops the thread that Flyte 2's SDK starts at import, since a process with threads cannot be forked safely."""
    background = syncify._bg_loop
    background.stop()
    background.thread.join()
    background.loop.close()


def resume_background_loop() -> None:
    if not (background := syncify._bg_loop).thread.is_alive():
        type(background).__init__(background, background.thread.name)
