"""A task's page, which is a deck or a report, in host 0's task process: the ranks' tabs, and keeping it up to date."""

import contextvars
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..limits import LIMITS
from ..log import logger
from ..monitor.history import History

TAB = "Distributed"
REFRESH_SECONDS = 5.0


@contextmanager
def publishing(history: History, publish: Callable[[], object], noun: str, place: object) -> Iterator[None]:
    """Calls ``publish`` on a thread whenever the history has changed, and once more at the end of the block."""
    done, has_warned = threading.Event(), threading.Event()

    def try_to_publish() -> bool:
        try:
            publish()
        except Exception as error:
            if not has_warned.is_set():
                logger.warning("The %s could not be written to %s: %s. The task goes on.", noun, place, error)
            has_warned.set()
            return False
        return True

    def follow() -> None:
        published = None
        while not done.is_set():
            version = history.version
            if version != published and try_to_publish():
                published = version
            done.wait(REFRESH_SECONDS)
        try_to_publish()

    thread = threading.Thread(target=contextvars.copy_context().run, args=[follow], name=noun, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(LIMITS.deck)
