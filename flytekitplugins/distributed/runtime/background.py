"""Background work on a task process's event loop, watched so that none of it can die in silence."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


class WatchedTasks:
    """A set of asyncio tasks in a task process. ``on_crash`` hears of any exception that escapes one of them."""

    def __init__(self, on_crash: Callable[[BaseException], None]) -> None:
        self._on_crash = on_crash
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._check)
        return task

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _check(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_crash(error)


async def tick(seconds: float) -> float:
    """Sleeps, and returns how long that took, but a second at most.

    Clocks that add up these ticks leave out the time in which this process was suspended or starved, so that it does
    not blame its peers for its own pause.
    """
    clock = asyncio.get_running_loop().time
    before = clock()
    await asyncio.sleep(seconds)
    return min(clock() - before, 1)
