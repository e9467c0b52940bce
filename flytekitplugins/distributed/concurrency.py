"""Helpers for running work on threads and on the asyncio event loop.

A call to a store can block for minutes, and Python waits at exit for the threads of ``concurrent.futures``. So work
that the process may have to leave behind runs on daemon threads.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Collection, Coroutine, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 64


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
    """Runs ``call`` on a daemon thread and awaits its result, much as ``asyncio.to_thread`` does."""
    return await asyncio.wrap_future(start_thread(call))


def in_parallel(function: Callable[[T], R], items: Collection[T], at_once: int = 8) -> list[R]:
    """Maps ``function`` over the items on daemon threads, and returns the results in their order.

    After a failure no further item is begun, and the first exception is raised once the running calls have ended.
    """
    if (threads := min(len(items), at_once, _MOST_THREADS)) <= 1:
        return list(map(function, items))
    waiting, results, failures = iter(list(enumerate(items))), dict[int, R](), list[BaseException]()

    def work() -> None:
        try:
            while not failures and (numbered := next(waiting, None)):
                results[numbered[0]] = function(numbered[1])
        except BaseException as error:
            failures.append(error)

    try:
        wait([start_thread(work) for _ in range(threads)])
    except BaseException as error:
        failures.insert(0, error)
    if failures:
        raise failures[0]
    return [results[number] for number in range(len(items))]


class Periodic:
    """Calls a function on a daemon thread after each of ``pauses``, and once more when it is stopped.

    A call that raises is made again after the next pause. ``on_error`` gets only the first exception.
    """

    def __init__(
        self, call: Callable[[], object], pauses: Iterable[float], on_error: Callable[[Exception], None] | None = None
    ) -> None:
        self._call, self._on_error = call, on_error
        self._is_stopped, self._woken = False, threading.Event()
        self._ended = start_thread(lambda: self._run(pauses))

    def wake(self) -> None:
        """Ends the current pause, so that the next periodic call is made at once."""
        self._woken.set()

    def stop(self) -> "Future[None]":
        """Stops the periodic calls without blocking. Returns a future that is done after the last call."""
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
    """Lets coroutines wait for a condition. Code that changes the state behind a condition calls :meth:`notify`."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        """Waits until the condition holds or ``timeout`` has passed. A timeout raises no error."""

        async def until_true() -> None:
            while not condition():
                await self._changed.wait()

        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(until_true(), timeout)


class WatchedTasks:
    """A set of asyncio tasks. ``on_crash`` is called with any exception that escapes one of them."""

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
    """Sleeps, and returns the time that has passed, capped at one second.

    A timeout that adds up these values leaves out the time in which this process was suspended or starved of CPU. The
    process then does not mistake its own pause for the silence of a peer.
    """
    clock = asyncio.get_running_loop().time
    before = clock()
    await asyncio.sleep(seconds)
    return min(clock() - before, 1)
