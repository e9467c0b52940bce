"""Carries flytekit's context into a rank, and adds the distributed context to it."""

import functools
import inspect
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar, cast

from flytekit import ExecutionParameters, FlyteContext, FlyteContextManager
from flytekit.configuration import DataConfig, SerializationSettings, StatsConfig
from flytekit.core.base_task import Task
from flytekit.core.checkpointer import SyncCheckpoint
from flytekit.core.context_manager import ExecutionState, OutputMetadataTracker
from flytekit.core.data_persistence import get_fsspec_storage_options
from flytekit.interfaces.random import random as flytekit_random
from flytekit.interfaces.stats.taggable import get_stats
from flytekit.loggers import user_space_logger

from .. import clusters
from ..clusters.variables import text
from ..context import DISTRIBUTED_TRAINING_CONTEXT_KEY, DistributedTrainingContext, context_of, running_as
from ..storage.backends import Backends
from ..storage.files import Storage
from . import private_api
from .files import SharedInputs

F = TypeVar("F", bound=Callable[..., Any])


def state_of(ctx: FlyteContext) -> ExecutionState:
    assert ctx.execution_state
    return ctx.execution_state


def params_of(ctx: FlyteContext) -> ExecutionParameters:
    assert ctx.user_space_params
    return ctx.user_space_params


def storage_of(ctx: FlyteContext) -> Storage:
    config = ctx.file_access.data_config
    return Storage(Backends({scheme: get_fsspec_storage_options(scheme, config) for scheme in ("s3", "abfs", "abfss")}))


def reseed_paths() -> None:
    """Reseeds flytekit's generator of random paths, since forked processes would otherwise pick the same paths."""
    flytekit_random.seed()


@contextmanager
def with_params(params: ExecutionParameters, ctx: FlyteContext) -> Iterator[FlyteContext]:
    with FlyteContextManager.with_context(
        ctx.with_execution_state(state_of(ctx).with_params(user_space_params=params))
    ) as entered:
        yield entered


@contextmanager
def with_context(context: DistributedTrainingContext) -> Iterator[FlyteContext]:
    """Makes ``current_context().distributed_training_context`` return ``context`` within the block."""
    ctx = FlyteContextManager.current_context()
    builder = params_of(ctx).builder()
    # The attributes are copied, since the builder shares its dictionary with the parameters of later tasks.
    builder.attrs = {**builder.attrs, DISTRIBUTED_TRAINING_CONTEXT_KEY: context}
    with with_params(builder.build(), ctx) as entered:
        yield entered


@dataclass(frozen=True)
class FlyteState:
    """The picklable part of flytekit's context, which the task process sends to each rank to rebuild it there."""

    mode: ExecutionState.Mode | None
    execution_id: Any
    task_id: Any
    execution_date: datetime
    raw_output_prefix: str
    output_metadata_prefix: str | None
    enable_deck: bool
    checkpoint_paths: tuple[str, str | None] | None
    data_config: DataConfig
    execution_metadata: dict[str, str] | None
    serialization_settings: SerializationSettings | None

    @classmethod
    def of(cls, ctx: FlyteContext) -> "FlyteState":
        params, prefix = params_of(ctx), ctx.file_access.raw_output_prefix
        return cls(
            mode=state_of(ctx).mode,
            execution_id=params.execution_id,
            task_id=params.task_id,
            execution_date=params.execution_date,
            # The prefix is made absolute, since a rank may change its working directory.
            raw_output_prefix=prefix if "://" in prefix else os.path.join(os.getcwd(), prefix),
            output_metadata_prefix=params.output_metadata_prefix,
            enable_deck=params.enable_deck,
            checkpoint_paths=private_api.checkpoint_paths(params),
            data_config=ctx.file_access.data_config,
            execution_metadata=private_api.execution_metadata(ctx.file_access),
            serialization_settings=ctx.serialization_settings,
        )

    @contextmanager
    def entered(self, host_folder: Path) -> Iterator[tuple[FlyteContext, SharedInputs]]:
        """Enters a flytekit context for this rank. Yields it, and the file access for downloading the inputs."""
        reseed_paths()
        working_directory = host_folder / "work"
        working_directory.mkdir(parents=True, exist_ok=True)
        own = Path(tempfile.mkdtemp(prefix="rank-", dir=host_folder))
        for_task, for_inputs = (
            SharedInputs(
                inputs=host_folder / "inputs",
                cache=host_folder / "downloads",
                local_sandbox_dir=sandbox,
                raw_output_prefix=self.raw_output_prefix,
                data_config=self.data_config,
                execution_metadata=self.execution_metadata,
            )
            for sandbox in (own, host_folder / "inputs")
        )
        base = FlyteContextManager.current_context()
        params = ExecutionParameters(
            execution_date=self.execution_date,
            tmp_dir=str(working_directory),
            stats=self._stats() if self.mode == ExecutionState.Mode.TASK_EXECUTION else params_of(base).stats,
            execution_id=self.execution_id,
            logging=user_space_logger,
            raw_output_prefix=self.raw_output_prefix,
            output_metadata_prefix=self.output_metadata_prefix,
            checkpoint=self.checkpoint_paths and SyncCheckpoint(*self.checkpoint_paths),
            task_id=self.task_id,
            enable_deck=self.enable_deck,
        )
        builder = base.with_file_access(for_task).with_output_metadata_tracker(OutputMetadataTracker())
        builder.with_execution_state(ExecutionState(working_dir=str(own), mode=self.mode, user_space_params=params))
        builder.serialization_settings = self.serialization_settings
        with FlyteContextManager.with_context(builder) as ctx:
            yield ctx, for_inputs

    def _stats(self) -> Any:
        task = self.task_id
        tags = {"exec_project": self.execution_id.project, "exec_domain": self.execution_id.domain}
        return get_stats(StatsConfig.auto(), prefix=f"{task.project}.{task.domain}.{task.name}.user_stats", tags=tags)


def with_distributed_context(function: F) -> F:
    """Gives an ordinary Flyte task the distributed context, without launching any ranks.

    Use it for tasks whose processes ``Elastic``, ``MPIJob``, ``TfJob`` or a scheduler already starts. The context
    describes the detected cluster, and is available from ``get_context()`` and as
    ``current_context().distributed_training_context``. If the process is a rank, any of ``RANK``, ``WORLD_SIZE``,
    ``LOCAL_RANK``, ``MASTER_ADDR`` and ``MASTER_PORT`` that is unset and can be detected is set during the call.

    Args:
        function: The task's function, which may be ``async``. Put this decorator below ``@task``.

    Raises:
        TypeError: The decorator is above ``@task``.
        ClusterError: When the task is called, the cluster's variables are invalid or contradict each other.

    Example::

        @task
        @with_distributed_context
        def where() -> str:
            ctx = get_context()
            return f"rank {ctx.rank} of {ctx.world_size} on {ctx.platform}"
    """
    if isinstance(function, Task):
        raise TypeError(f"@with_distributed_context is above @task on {function.name}. Put it below, next to the def.")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _detected():
            return function(*args, **kwargs)

    @functools.wraps(function)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        with _detected():
            return await function(*args, **kwargs)

    return cast(F, call_async if inspect.iscoroutinefunction(function) else call)


@contextmanager
def _detected() -> Iterator[None]:
    if params_of(FlyteContextManager.current_context()).has_attr(DISTRIBUTED_TRAINING_CONTEXT_KEY):
        # Inside a Distributed task, the rank already has a fuller distributed context, so that one is kept.
        yield
        return
    placement, exported = clusters.detect(), {}
    if placement.role == "rank" and placement.rank is not None:
        placement = clusters.complete(placement)
        values = {
            "RANK": placement.rank,
            "WORLD_SIZE": placement.world_size,
            "LOCAL_RANK": placement.local_rank,
            "MASTER_ADDR": placement.master_addr,
            "MASTER_PORT": placement.master_port,
        }
        exported = {name: str(value) for name, value in values.items() if not (value is None or text(os.environ, name))}
    blanks = {name: os.environ[name] for name in exported if name in os.environ}
    os.environ.update(exported)
    try:
        with running_as(context := context_of(placement)), with_context(context):
            yield
    finally:
        for name in exported:
            os.environ.pop(name, None)
        os.environ.update(blanks)
