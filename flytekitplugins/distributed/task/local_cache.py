"""Decides whether a local run may use Flyte's local cache.

The cache key covers neither the task's code nor the number of hosts and ranks. A run therefore skips the cache if its
source files were edited after import, or if it runs with other numbers of hosts or ranks than the task declares.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .. import clusters
from ..config import Distributed
from ..runtime.plan import SHAPE_VARIABLE, make_plan
from .task_loader import edited_files

#: A stack with an entry for each local task call in progress: the configs of the distributed tasks that call has run.
_calls: ContextVar[tuple[list[Distributed], ...]] = ContextVar("calls", default=())


@contextmanager
def calling(config: object) -> Iterator[None]:
    """Records the config of the local task call that runs in the block, for ``may_use_cache()`` to check.

    The config is also recorded for every enclosing call, since a dynamic workflow's result depends on its tasks.
    """
    token = _calls.set(calls := (*_calls.get(), []))
    for configs in calls:
        if isinstance(config, Distributed) and config not in configs:
            configs.append(config)
    try:
        yield
    finally:
        _calls.reset(token)


def may_use_cache() -> bool:
    """Returns whether the current local call may use Flyte's cache.

    It may not if one of its distributed tasks is resized, runs under a launcher or has edited source files. Call this
    again before storing a result, since a dynamic workflow's tasks are known only after it has run.
    """
    return all(_is_as_declared(config) for configs in _calls.get()[-1:] for config in configs)


def _is_as_declared(config: Distributed) -> bool:
    placement = clusters.detect()
    # Under a launcher the cache is off: a process that found a cached result would leave its peers waiting.
    if placement.role != "local" or os.environ.get(SHAPE_VARIABLE, "").strip() or edited_files():
        return False
    return (
        os.environ.get("FLYTE_DISTRIBUTED_SUBMIT") == "1"
        or not make_plan(config, placement, os.environ, simulate=True).resized
    )
