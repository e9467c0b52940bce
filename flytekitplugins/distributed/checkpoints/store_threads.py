"""The two threads on which host 0's task process uses the store, so that its event loop never waits for one."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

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
        self._closed, self._wake = threading.Event(), threading.Event()
        self.store = make_store(Clock(sleep=self._sleep))
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=target, name="checkpoints", daemon=True) for target in (self._work, self._renew)
        ]

    def submit(self, call: Callable[[], T]) -> "Future[T]":
        if not self._is_started:
            for thread in self._threads:
                thread.start()
        future: Future[T] = Future()
        self._queue.put((call, future))
        return future

    async def run(self, call: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.submit(call))

    def renew_notice(self) -> None:
        self._wake.set()

    def close(self) -> None:
        if self._is_started and not self._closed.is_set():
            self._closed.set()
            self._wake.set()
            self._queue.put(None)
            self._threads[0].join(LIMITS.store_closing)

    @property
    def _is_started(self) -> bool:
        return self._threads[0].ident is not None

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
        with suppress(_Closed):
            self.store.close()

    def _renew(self) -> None:
        with suppress(_Closed):
            while not self._closed.is_set():
                self.store.notice.renew()
                self._wake.wait(RENEWAL_SECONDS)
                self._wake.clear()

    def _sleep(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise _Closed
