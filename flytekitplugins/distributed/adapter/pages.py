"""A task's page, which is a deck or a report, in host 0's task process: the ranks' tabs, and keeping it up to date."""

from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from itertools import chain, repeat

from ..concurrency import Periodic
from ..limits import LIMITS
from ..log import logger
from ..monitor.history import History

TAB = "Distributed"
REFRESH_SECONDS = 5.0


@contextmanager
def publishing(history: History, publish: Callable[[], object], noun: str, place: object) -> Iterator[None]:
    """Calls ``publish`` on a thread whenever the history has changed, and once more at the end of the block."""
    published: int | None = None

    def publish_if_changed() -> None:
        nonlocal published
        if (version := history.version) != published:
            publish()
            published = version

    def warn(error: Exception) -> None:
        logger.warning("The %s could not be written to %s: %s. The task goes on.", noun, place, error)

    periodic = Periodic(publish_if_changed, chain([0], repeat(REFRESH_SECONDS)), warn)
    try:
        yield
    finally:
        history.version += 1  # The time has gone on, even if nothing has happened.
        wait([periodic.stop()], LIMITS.deck)
