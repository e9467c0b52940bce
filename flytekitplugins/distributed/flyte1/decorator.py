"""The context for tasks that something else has started."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from flytekit import FlyteContextManager
from flytekit.core.base_task import Task

from .. import clusters
from ..clusters.variables import text
from ..context import DISTRIBUTED_TRAINING_CONTEXT_KEY, context_of, running_as
from .state import params_of, with_context

F = TypeVar("F", bound=Callable[..., Any])


def with_distributed_context(function: F) -> F:
    """Under any ``@task``: provide the context, as in a ``Distributed`` task, and launch nothing.

    For tasks that ``Elastic``, ``MPIJob``, ``TfJob`` or a scheduler already starts.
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
        yield  # In a rank of a Distributed task, whose context can do more.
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
