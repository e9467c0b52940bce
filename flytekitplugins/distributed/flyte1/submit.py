"""Submits a local run's distributed task to SageMaker and follows the job, for ``FLYTE_DISTRIBUTED_SUBMIT=1``."""

import tempfile
from collections import OrderedDict
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from flyteidl.core import literals_pb2
from flytekit import FlyteContext, FlyteContextManager, FlyteDirectory, PythonFunctionTask
from flytekit.configuration import FastSerializationSettings, ImageConfig, SerializationSettings
from flytekit.constants import CopyFileDetection
from flytekit.core.tracker import extract_task_module
from flytekit.extend import ExecutionState, TypeEngine, get_serializable
from flytekit.models.literals import LiteralMap
from flytekit.models.task import TaskTemplate
from flytekit.tools.fast_registration import FastPackageOptions, fast_package

from ..config import Distributed, SageMaker
from ..errors import DistributedError
from ..targets.sagemaker.s3 import LONG_TIMEOUTS, S3Objects


def submit(task: PythonFunctionTask[Distributed], ctx: FlyteContext, inputs: LiteralMap) -> LiteralMap:
    assert task.task_config is not None
    if not isinstance(task.task_config.target, SageMaker):
        raise DistributedError(
            f"FLYTE_DISTRIBUTED_SUBMIT=1 submits to SageMaker, but the target of {task.name} is "
            f"{task.task_config.target}. Give it target=SageMaker(...), unset the variable, or use `pyflyte run "
            "--remote`."
        )
    if not ctx.file_access.raw_output_prefix.startswith("s3://"):
        raise DistributedError(
            f"FLYTE_DISTRIBUTED_SUBMIT=1 needs S3 for the code, inputs and outputs of {task.name}, but the prefix is "
            f"{ctx.file_access.raw_output_prefix}. Use `pyflyte run --raw-output-data-prefix s3://BUCKET/PREFIX`."
        )
    from ..targets.sagemaker.submitting import control, follow

    storage = S3Objects(LONG_TIMEOUTS)
    folder = ctx.file_access.get_random_remote_directory().rstrip("/")
    # As under Flyte, the output prefix ends in the attempt's number.
    output_prefix = f"{folder}/0"
    template = _template(task, ctx, folder)
    placeholders = {
        "{{.input}}": f"{folder}/inputs.pb",
        "{{.outputPrefix}}": output_prefix,
        "{{.rawOutputDataPrefix}}": f"{folder}/raw",
        "{{.checkpointOutputPrefix}}": f"{folder}/raw/_flytecheckpoints",
        "{{.prevCheckpointPrefix}}": '""',
    }
    template.container.args[:] = [placeholders.get(argument, argument) for argument in template.container.args]
    submission = control.prepare(template, output_prefix, None)
    storage.write(placeholders["{{.input}}"], _uploaded(task, ctx, inputs).to_flyte_idl().SerializeToString())

    follow.run_job(submission)
    if (outputs := storage.read(f"{output_prefix}/outputs.pb")) is None:
        raise DistributedError(f"SageMaker job {submission.name} completed but left no outputs.pb in {output_prefix}.")
    literals: LiteralMap = LiteralMap.from_flyte_idl(literals_pb2.LiteralMap.FromString(outputs))
    return literals


def _template(task: PythonFunctionTask[Distributed], ctx: FlyteContext, folder: str) -> TaskTemplate:
    """Returns the task's template as registration would make it, uploading the code unless ``pyflyte run`` has."""
    settings = ctx.serialization_settings or SerializationSettings(ImageConfig.auto_default_image())
    if not settings.should_fast_serialize():
        _, module, _, file = extract_task_module(task)
        if not Path(file).is_file():
            raise DistributedError(f"{task.name} is not defined in a file, so its code cannot be sent. Move it to one.")
        root = Path(file).parents[module.count(".") + (Path(file).name == "__init__.py")]
        with tempfile.TemporaryDirectory() as scratch:
            options = FastPackageOptions([], copy_style=CopyFileDetection.LOADED_MODULES)
            location = f"{folder}/code.tar.gz"
            ctx.file_access.put_data(fast_package(root, Path(scratch), deref_symlinks=True, options=options), location)
        code = FastSerializationSettings(enabled=True, destination_dir=".", distribution_location=location)
        settings = replace(settings, source_root=str(root), fast_serialization_settings=code)
    settings = replace(
        settings,
        project=settings.project or "local",
        domain=settings.domain or "local",
        version=settings.version or "local",
    )
    template: TaskTemplate = get_serializable(OrderedDict(), settings, task).template  # type: ignore[union-attr]
    return template


def _uploaded(task: PythonFunctionTask[Distributed], ctx: FlyteContext, inputs: LiteralMap) -> LiteralMap:
    """Uploads the local files among a task's inputs, and returns literals that point at the uploaded copies."""
    types = task.python_interface.inputs
    values = _unpinned(TypeEngine.literal_map_to_kwargs(ctx, inputs, types))
    remote = ctx.new_execution_state().with_params(mode=ExecutionState.Mode.TASK_EXECUTION)
    with FlyteContextManager.with_context(ctx.with_execution_state(remote)) as uploading:
        return TypeEngine.dict_to_literal_map(uploading, values, types)


def _unpinned(value: Any) -> Any:
    """Returns the value with its directories made uploadable again.

    flytekit marks a directory that it has read from a local literal as never to be uploaded.
    """
    if isinstance(value, FlyteDirectory):
        return type(value)(value.path) if value.remote_directory is False else value
    if type(value) in (list, tuple):
        return type(value)(map(_unpinned, value))
    if type(value) is dict:
        return {key: _unpinned(item) for key, item in value.items()}
    # A dataclass or a pydantic model here was just built from literals. It is not the caller's object, so its fields
    # can be changed in place.
    names = [field.name for field in fields(value)] if is_dataclass(value) else getattr(type(value), "model_fields", ())
    for name in names:
        if (item := _unpinned(given := getattr(value, name))) is not given:
            object.__setattr__(value, name, item)
    return value
