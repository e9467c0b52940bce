"""Whether a local run may use its SDK's cache, whose key has neither the task's code nor the shape of the run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .. import clusters
from ..config import Distributed
from ..runtime.plan import SHAPE_VARIABLE, make_plan
from .task_loader import edited_files

#: For each local call that is in progress, the outermost first, the configs of the distributed tasks that it has run.
_calls: ContextVar[tuple[list[Distributed], ...]] = ContextVar("calls", default=())


@contextmanager
def calling(config: object) -> Iterator[None]:
    """Surrounds a local call of any task. A caller's result, such as a dynamic workflow's, depends on its tasks'."""
    token = _calls.set(calls := (*_calls.get(), []))
    for configs in calls:
        if isinstance(config, Distributed) and config not in configs:
            configs.append(config)
    try:
        yield
    finally:
        _calls.reset(token)


def may_use_cache() -> bool:
    """Whether the innermost call gives the result of its tasks as they were declared. Ask again after it has run."""
    return all(_is_as_declared(config) for configs in _calls.get()[-1:] for config in configs)


def _is_as_declared(config: Distributed) -> bool:
    placement = clusters.detect()
    # If a launcher has started several copies, one that found the result in its cache would leave the others waiting.
    if placement.role != "local" or os.environ.get(SHAPE_VARIABLE, "").strip() or edited_files():
        return False
    return (
        os.environ.get("FLYTE_DISTRIBUTED_SUBMIT") == "1"
        or not make_plan(config, placement, os.environ, simulate=True).resized
    )
