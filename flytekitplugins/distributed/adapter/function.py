"""What a rank does around the task's function, between its SDK's conversions of the inputs and of the outputs."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..checkpoints.storage import Storage
from ..concurrency import start_thread
from ..context import checkpoints_of
from ..errors import ClusterError
from ..frameworks import portable
from ..placement import Placement
from ..runtime.job import Worker
from .output_types import Values
from .outputs import IGNORED, Outputs

#: Stands for the task's value on the ranks that do not have it.
ELSEWHERE = object()


@dataclass(frozen=True, kw_only=True)
class RankSettings:
    """What the ranks of one call are told, whatever the SDK. The task process makes it."""

    output_rank: int | str
    #: Whether the task process is itself the rank, and so has the task loaded.
    in_place: bool
    #: Whether this is a local run in another shape than the task's, which may lack ``output_rank``.
    resized: bool
    #: Whether each task process is a local run of its own, with its own idea of where files go.
    has_copies: bool
    #: What the context says in place of the truth, under setup_envars_for_testing().
    pretended: Placement | None


class FunctionCall:
    """One rank's call of the function. Its two methods are called in order, with ``context`` in force."""

    def __init__(self, settings: RankSettings, worker: Worker, storage: Storage) -> None:
        self._worker, self._joins_all = worker, settings.output_rank == "all"
        self._root = _output_rank(settings, worker.place.world_size - 1)
        self.context = worker.context(storage, settings.pretended)
        self._checkpoints = checkpoints_of(self.context)

    def run(
        self, function: Callable[..., Any], inputs: Mapping[str, Any], ignoring: tuple[type[Exception], ...] = ()
    ) -> Any:
        """Returns once all ranks have, and their saves are stored. An exception of ``ignoring`` gives ``IGNORED``."""
        client = self._worker.client
        try:
            value = _awaited(function(**inputs))
        except ignoring:
            value = IGNORED
        except SystemExit:
            # An elastic job lets the stopped host go as soon as its ranks have ended.
            if client.stopping:
                self._checkpoints.await_saves()
            raise
        # A rank's value may be a folder that the host's other ranks are still writing.
        self._checkpoints.finish()
        return value

    def choose(self, value: Any, sdk: Values) -> Any:
        """Returns the task's value on one rank, and ``ELSEWHERE`` on the others or if the job is being stopped."""
        if self._worker.client.stopping:
            return ELSEWHERE
        returned = Outputs(sdk, value, self._worker)
        root, value = returned.of_all_ranks() if self._joins_all else (self._root, returned.of_one_rank(self._root))
        if self._worker.place.rank != root:
            return ELSEWHERE
        return value if value is IGNORED else portable(value) if sdk.kinds else None


def _output_rank(settings: RankSettings, last: int) -> int:
    if isinstance(wanted := settings.output_rank, str):
        return 0
    if wanted > last and not settings.resized:
        raise ClusterError(f"output_rank is {wanted}, but the ranks are 0 to {last}. Use -1 for the last.")
    return last if wanted == -1 else min(wanted, last)


def _awaited(value: Any) -> Any:
    if not inspect.iscoroutine(value):
        return value
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # This is the caller's own process, under its loop.
        return start_thread(lambda: asyncio.run(value)).result()
    return asyncio.run(value)
