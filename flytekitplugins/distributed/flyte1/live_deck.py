"""Keeps a task's ``deck.html`` up to date while the job runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flytekit import Deck, ExecutionParameters, FlyteContext, current_context
from flytekit.core.context_manager import ExecutionState
from flytekit.deck.deck import DECK_FILE_NAME

from ..adapter.pages import TAB, publishing
from ..log import logger
from ..monitor.history import History
from ..monitor.page import render


class _HistoryDeck(Deck):
    """The "Distributed" tab, in host 0's task process. It is drawn afresh each time it is read."""

    def __init__(self, history: History, task_name: str) -> None:
        super().__init__(TAB, auto_add_to_deck=False)
        self._history, self._task_name = history, task_name

    @property
    def html(self) -> str:
        return render(self._history, self._task_name)


class _Publisher:
    """Writes the deck from host 0's task process. Each ``Deck.publish()`` would leave a folder and a Timeline row."""

    def __init__(self, ctx: FlyteContext, params: ExecutionParameters) -> None:
        self._ctx = ctx
        self.path = Path(ctx.file_access.get_random_local_directory(), DECK_FILE_NAME)
        registered = ctx.execution_state is not None and ctx.execution_state.mode == ExecutionState.Mode.TASK_EXECUTION
        self.prefix = params.output_metadata_prefix if registered else None

    def publish(self) -> None:
        page = self._ctx.get_deck()
        partial = self.path.with_suffix(".partial")
        # In a notebook flytekit wraps the text in an object for display.
        partial.write_text(page if isinstance(page, str) else page.data, encoding="utf-8", errors="replace")
        partial.replace(self.path)
        if self.prefix:
            store = self._ctx.file_access.get_filesystem_for_path(self.prefix)
            # S3 and GCS spell it differently; without it a browser downloads the page instead of showing it.
            store.put(
                str(self.path), f"{self.prefix}/{DECK_FILE_NAME}", ContentType="text/html", content_type="text/html"
            )


@contextmanager
def live_deck(history: History, task_name: str) -> Iterator[None]:
    """Add the "Distributed" tab to the current task's deck, and publish the deck until the block ends."""
    params = current_context()
    # First, since the first tab is the one that opens. Local runs share the list, so an earlier task's tab must go.
    params.decks[:] = [_HistoryDeck(history, task_name), *(d for d in params.decks if not isinstance(d, _HistoryDeck))]
    publisher = _Publisher(FlyteContext.current_context(), params)
    if not publisher.prefix:
        logger.info("The deck of %s is at %s", task_name, publisher.path.absolute().as_uri())
    with publishing(history, publisher.publish, "deck", publisher.prefix or publisher.path):
        yield
