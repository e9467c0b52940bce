"""A task's page, which is a deck or a report, in host 0's task process: the ranks' tabs, and keeping it up to date."""

import contextvars
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from ..limits import LIMITS
from ..log import logger
from ..monitor.history import History

TAB = "Distributed"
REFRESH_SECONDS = 5.0


class HistoryWithTabs(History):
    """Passes the ranks' tabs on to ``show(name, html)``. If ranks use the same name, the lowest rank's tab wins."""

    def __init__(self, show: Callable[[str, str], None], *, is_shown: bool, head_start: float = 0) -> None:
        super().__init__(finds_stragglers=is_shown, head_start=head_start)
        self._show = show
        self._authors: dict[str, int] = {}

    def made_pages(self, rank: int, html: Mapping[str, str]) -> None:
        for name, page in html.items():
            if rank <= self._authors.get(name, rank):
                self._authors[name] = rank
                self._show(name, page)
                self.version += 1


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
