"""Runs blocking calls on daemon threads.

A call to a store can block for minutes. The threads of ``concurrent.futures`` would keep the process alive that long.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def on_daemon_thread(call: Callable[[], T]) -> T:
    """Like ``asyncio.to_thread``, but a call that is blocked on remote storage does not keep the process alive."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(call())
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
