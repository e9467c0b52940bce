"""Which checkpoints a rank's question means, and how all ranks get the same answer to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..config import Keep
from ..errors import DistributedError
from . import retention
from .catalog import Entry
from .store import Store


@dataclass(frozen=True)
class Question:
    """What a rank asks for. It makes the question, and host 0's task process answers."""

    kind: Literal["latest", "best", "step", "tag", "all"] = "latest"
    #: The step or the tag.
    value: int | str | None = None

    def choose(self, newest_first: Sequence[Entry], keep: Keep) -> list[Entry]:
        match self.kind:
            case "all":
                return list(reversed(newest_first))
            case "best":
                return [best] if (best := retention.best(newest_first, keep)) else []
            case "step":
                return [each for each in newest_first if each.folder.step == self.value][:1]
            case "tag":
                return [each for each in newest_first if each.labels.tag == self.value][:1]
        return list(newest_first[:1])


class Answers:
    """Decides each call of ``load_checkpoint()`` once, in host 0's task process, when the first rank makes it.

    Ranks name a call by counting, so they need not wait for each other, and some may never ask.
    """

    def __init__(self, store: Store, keep: Keep) -> None:
        self._store, self._keep = store, keep
        self._given: dict[Question, dict[str, list[Entry] | DistributedError]] = {}

    def to(self, question: Question, call: str, failure: DistributedError | None = None) -> list[Entry]:
        """``failure`` is that of an earlier save. It becomes the answer, unless the call has one."""
        given = self._given.setdefault(question, {})
        if call not in given:
            earlier = [answer for answer in given.values() if not isinstance(answer, DistributedError)]
            try:
                given[call] = failure or self._decide(question, earlier[-1] if earlier else None)
            except DistributedError as error:
                given[call] = error
        if isinstance(answer := given[call], DistributedError):
            raise answer
        return answer

    def forget(self) -> None:
        """Drops the remembered answers. Call it at points that all ranks pass: a save's begin and end, a restart."""
        self._given.clear()

    def _decide(self, question: Question, earlier: list[Entry] | None) -> list[Entry]:
        if question.kind == "latest":
            found = [latest] if (latest := self._store.load()) else []
        else:
            found = question.choose(self._store.load_all(), self._keep)
        # A rank may ask once more than its peers, so a late save of an earlier attempt must not change the answer.
        # Another run's save does change it: a job may poll for the checkpoints that another one writes.
        if earlier is not None:
            new = {each.folder for each in found} - {each.folder for each in earlier}
            if new and all(map(self._store.is_of_this_run, new)):
                return earlier
        if found and question.kind != "all":
            self._store.compare_inputs(found[0].folder)
        return found
