"""The decks that ranks make, on their way into the task's."""

from collections.abc import Mapping

from flytekit import Deck

from ..monitor.history import History


class HistoryWithDecks(History):
    """Adds the ranks' decks to host 0's task process's. If ranks use the same name, the lowest rank's deck wins."""

    def __init__(self, decks: list[Deck], *, is_shown: bool, head_start: float = 0) -> None:
        super().__init__(finds_stragglers=is_shown, head_start=head_start)
        self._decks = decks
        self._authors: dict[str, int] = {}

    def made_pages(self, rank: int, html: Mapping[str, str]) -> None:
        for name, page in html.items():
            if rank <= self._authors.get(name, rank):
                self._authors[name] = rank
                others = [deck for deck in self._decks if deck.name != name]
                self._decks[:] = [*others, Deck(name, page, auto_add_to_deck=False)]
                self.version += 1
