"""The plugin's helpers for threads and for the event loop.

A call to a store can block for minutes, and Python waits at exit for the threads of ``concurrent.futures``. So work
that the process may have to leave behind runs on daemon threads.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Collection, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_AT_ONCE = 8


def start_thread(call: Callable[[], T]) -> "Future[T]":
    """Runs ``call`` on a daemon thread, with the caller's context variables."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(call())
            except BaseException as error:
                result.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], name="distributed", daemon=True).start()
    return result


async def on_thread(call: Callable[[], T]) -> T:
    """Like ``asyncio.to_thread``, but on a daemon thread."""
    return await asyncio.wrap_future(start_thread(call))


def in_parallel(function: Callable[[T], R], items: Collection[T]) -> list[R]:
    """Maps ``function`` over the items, a few at a time, and returns the results in their order."""
    if len(items) <= 1 or _AT_ONCE == 1:
        return list(map(function, items))
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(function, items))


class Periodic:
    """Makes a call on a daemon thread after each of ``pauses``, and a last time when it is stopped.

    A call that fails is simply made again after the next pause. ``on_error`` hears of the first failure only.
    """

    def __init__(
        self, call: Callable[[], object], pauses: Iterable[float], on_error: Callable[[Exception], None] | None = None
    ) -> None:
        self._call, self._on_error = call, on_error
        self._is_stopped, self._woken = False, threading.Event()
        self._ended = start_thread(lambda: self._run(pauses))

    def wake(self) -> None:
        """Cuts the present pause short."""
        self._woken.set()

    def stop(self) -> "Future[None]":
        """Returns at once. The future is done after the last call."""
        self._is_stopped = True
        self.wake()
        return self._ended

    def _run(self, pauses: Iterable[float]) -> None:
        for pause in pauses:
            self._woken.wait(pause)
            self._woken.clear()
            is_last = self._is_stopped
            try:
                self._call()
            except Exception as error:
                if on_error := self._on_error:
                    self._on_error = None
                    on_error(error)
            if is_last:
                return


class Changes:
    """Lets coroutines wait for a condition. Whoever changes what a condition reads calls :meth:`notify`."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        """Returns when the condition holds, or else after ``timeout``."""

        async def wait() -> None:
            while not condition():
                await self._changed.wait()

        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(wait(), timeout)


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
