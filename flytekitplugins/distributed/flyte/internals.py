"""Every use of a name that flytekit keeps private. A test fails when one of them changes."""

import os
import sys
from typing import Any

from flytekit import ExecutionParameters, FlyteContext, PythonFunctionTask
from flytekit.core.checkpointer import SyncCheckpoint
from flytekit.core.data_persistence import FileAccessProvider
from flytekit.models.literals import LiteralMap
from flytekit.utils.asyn import run_sync


def to_literals(task: PythonFunctionTask[Any], value: Any, ctx: FlyteContext) -> tuple[LiteralMap, dict[str, Any]]:
    """A function's return value as literals, with artifact cards and partitions, and as values by output name."""
    converted: tuple[LiteralMap, dict[str, Any]] = run_sync(task._output_to_literal_map, value, ctx)
    return converted


def add_standard_decks(
    task: PythonFunctionTask[Any], inputs: dict[str, Any], outputs: dict[str, Any], ctx: FlyteContext
) -> None:
    task._write_decks(inputs, outputs, ctx, ctx.user_space_params)


def checkpoint_paths(params: ExecutionParameters) -> tuple[str, str | None] | None:
    """Where this attempt's checkpoints go, and where the previous attempt's went."""
    checkpoint = params._checkpoint
    if not isinstance(checkpoint, SyncCheckpoint):
        return None
    return checkpoint._checkpoint_dest, checkpoint._checkpoint_src


def execution_metadata(file_access: FileAccessProvider) -> dict[str, str] | None:
    return file_access._execution_metadata


def output_prefix(params: ExecutionParameters) -> str:
    """Where pyflyte-execute writes this task's outputs or error."""
    prefix = params.output_metadata_prefix.rstrip("/")
    if "flytekit.core.legacy_map_task.MapTaskResolver" not in sys.argv:
        return prefix
    from flytekit.bin.entrypoint import _compute_array_job_index

    return os.path.join(prefix, str(_compute_array_job_index()))
