"""Every use of a name that Flyte 2's SDK keeps private. setup.py bounds its version for their sake."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flyte._context import internal_ctx
from flyte._initialize import _get_init_config
from flyte._internal.resolvers.default import DefaultTaskResolver
from flyte._internal.runtime import convert, io
from flyte.models import NativeInterface, TaskContext
from flyte.report import Report
from flyte.syncify import syncify
from flyteidl2.task import common_pb2

__all__ = ["DefaultTaskResolver", "Report"]


@contextmanager
def entering(context: TaskContext) -> Iterator[None]:
    """In the block, ``flyte.ctx()`` gives ``context``."""
    with internal_ctx().replace_task_context(context):
        yield


def storage_settings() -> Any:
    """What was given to ``flyte.init(storage=...)``, if anything."""
    return getattr(_get_init_config(), "storage", None)


async def inputs_of(context: TaskContext, interface: NativeInterface, values: dict[str, Any]) -> common_pb2.Inputs:
    """In a pod the stored inputs are read again, since converting a data frame or a pickle back would upload it."""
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
    """Importing the SDK starts a thread, and a process that has one cannot be forked safely."""
    background = syncify._bg_loop
    background.stop()
    background.thread.join()
    background.loop.close()


def resume_background_loop() -> None:
    if not (background := syncify._bg_loop).thread.is_alive():
        type(background).__init__(background, background.thread.name)
