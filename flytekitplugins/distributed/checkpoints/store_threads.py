"""The two threads on which host 0's task process uses the store, so that its event loop never waits for one."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from itertools import repeat
from typing import Any, TypeVar

from ..concurrency import Periodic, start_thread
from ..limits import LIMITS
from .failures import Clock
from .notices import RENEWAL_SECONDS
from .store import Store

T = TypeVar("T")


class _Closed(BaseException):
    """Ends a wait or a series of retries when the job is over."""


class StoreThreads:
    """In host 0's task process, one thread makes the store's calls in order, and another renews the job's notice.

    They are no executor, whose threads would hold up the process's exit for as long as the store does not answer.
    """

    def __init__(self, make_store: Callable[[Clock], Store]) -> None:
        self._closed = threading.Event()
        self.store = make_store(Clock(sleep=self._sleep))
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        # Both threads start at the first call, so that a job without checkpoints has neither.
        self._working: Future[None] | None = None
        self._renewing: Periodic | None = None

    def submit(self, call: Callable[[], T]) -> "Future[T]":
        if not self._working:
            self._renewing = Periodic(self.store.notice.renew, repeat(RENEWAL_SECONDS))
            self._working = start_thread(self._work)
        future: Future[T] = Future()
        self._queue.put((call, future))
        return future

    async def run(self, call: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.submit(call))

    def renew_notice(self) -> None:
        if self._renewing:
            self._renewing.wake()

    def close(self) -> None:
        if self._working and self._renewing and not self._closed.is_set():
            self._closed.set()
            self._renewing.stop()
            self._queue.put(None)
            wait([self._working], LIMITS.store_closing)

    def _work(self) -> None:
        while item := self._queue.get():
            call, future = item
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except _Closed:
                    break
                except Exception as error:
                    future.set_exception(error)
                self.renew_notice()  # A save may have begun or ended.
        self.store.close()

    def _sleep(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise _Closed
