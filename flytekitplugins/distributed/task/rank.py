"""Calls the task's function in a rank, waits for the other ranks, and chooses the value that the task returns."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..context import checkpoints_of
from ..errors import ClusterError, DistributedError
from ..frameworks import portable
from ..runtime.rank.worker import Worker
from ..storage.files import Storage
from .directories import unite_directories
from .outputs import Part
from .sdk import RankSettings, Values

#: Stands for the return value of a rank that has raised ``IgnoreOutputs``.
IGNORED = object()

#: Stands for the task's return value on every rank but the one that delivers it to Flyte.
ELSEWHERE = object()


class FunctionCall:
    """One rank's call of the task's function. Call ``run()`` and then ``choose()``, with ``context`` active."""

    def __init__(self, settings: RankSettings, worker: Worker, storage: Storage) -> None:
        self._worker, self._joins_all = worker, settings.output_rank == "all"
        self._root = _output_rank(settings, worker.place.world_size - 1)
        self.context = worker.context(storage, settings.pretended)
        self._checkpoints = checkpoints_of(self.context)

    def run(
        self, function: Callable[..., Any], inputs: Mapping[str, Any], ignoring: tuple[type[Exception], ...] = ()
    ) -> Any:
        """Calls the task's function, and returns its value once all ranks have returned and checkpoints are stored.

        Returns ``IGNORED`` if the function raises one of the exceptions in ``ignoring``.
        """
        client = self._worker.client
        client.is_starting = False
        try:
            value = _awaited(function(**inputs))
        except ignoring:
            value = IGNORED
        except SystemExit:
            # Checkpoint uploads must finish first, since an elastic job drops a stopped host once its ranks exit.
            if client.stopping:
                self._checkpoints.await_saves()
            raise
        # This waits for all ranks, since the value may be a folder that the host's other ranks are still writing.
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


class Outputs:
    """One rank's return value, split into the task's outputs."""

    def __init__(self, sdk: Values, value: Any, worker: Worker) -> None:
        self._sdk, self._worker, self._types, self._is_tuple = sdk, worker, sdk.kinds, sdk.is_tuple(value)
        parts = () if value is IGNORED else value if self._is_tuple else [value]
        is_whole = isinstance(parts, tuple | list) and len(parts) == len(self._types)
        self._values = dict(zip(self._types, parts, strict=True)) if is_whole else {}
        self._value = value

    def of_one_rank(self, root: int) -> Any:
        """Returns the task's value for a single output rank, with its directories merged across hosts.

        All ranks call this, but only the result on rank ``root`` is used.
        """
        return self._as_returned(unite_directories(self._values, root, self._sdk, self._worker))

    def of_all_ranks(self) -> tuple[int, Any]:
        """Merges the values of all ranks. Returns the rank that holds the result and, on that rank, the result."""
        root = self._lowest_rank_with_a_value()
        values, merged = unite_directories(self._values, None, self._sdk, self._worker), {}
        for name, kind in self._types.items():
            part = Part(name, values.get(name), root, self._worker, self._sdk)
            join = Part.join_lists if kind.is_list else self._sdk.join_frames if kind.is_frame else Part.join_by_key
            merged[name] = join(part)
        return root, self._as_returned(merged)

    def _as_returned(self, values: dict[str, Any]) -> Any:
        # A value that does not match the declared outputs is passed on unchanged, for Flyte's SDK to report.
        if not self._values:
            return self._value
        return tuple(values.values()) if self._is_tuple else next(iter(values.values()))

    def _lowest_rank_with_a_value(self) -> int:
        """Returns the lowest rank that returned a value, or 0 if none did.

        Returning ``None`` counts as returning a value only if the task has a single output, which is ``Optional``.
        """
        client, kinds = self._worker.client, list(self._types.values())
        is_optional = len(kinds) == 1 and kinds[0].is_optional
        has_value = self._value is not IGNORED and (self._value is not None or is_optional)
        if has_value and kinds and not self._values:
            length = f" of length {len(self._value)}" if isinstance(self._value, tuple | list) else ""
            raise DistributedError(
                f"{self._sdk.task_name} has {len(kinds)} outputs, but this rank returned a "
                f"{type(self._value).__name__}{length}. Return a tuple with a value or None for each."
            )
        ranks = client.gather("told whether it has a value", has_value)
        root: int = client.broadcast("chosen the output rank", ranks.index(True) if True in ranks else 0)
        return root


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
    else:  # An event loop is already running on this thread, so the coroutine needs a thread of its own.
        # A daemon thread is avoided, because any thread that the user's code starts would become a daemon too.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(contextvars.copy_context().run, asyncio.run, value).result()
    return asyncio.run(value)
