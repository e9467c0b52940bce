"""Which checkpoints a rank's question means, and how all ranks get the same answer to it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ..config import Keep
from ..errors import DistributedError
from . import retention
from .catalog import Entry, State
from .layout import Folder
from .store import Store


@dataclass(frozen=True)
class Question:
    """What a rank asks for. It makes the question, and host 0's task process answers."""

    kind: Literal["latest", "best", "step", "tag", "all"] = "latest"
    #: The step or the tag.
    value: int | str | None = None

    def choose(self, newest_first: Sequence[Entry], keep: Keep) -> list[Entry]:
        """Returns the answer. It raises rather than let another checkpoint pass for the best one or for a step's."""
        found = self._among([each for each in newest_first if each.counts], keep)
        if self.kind == "best" or (self.kind == "step" and not found):
            damaged = [replace(each, state=State.WHOLE) for each in newest_first if each.state is State.DAMAGED]
            for rival in {each.folder for each in self._among([*damaged, *found], keep)} - {
                each.folder for each in found
            }:
                raise DistributedError(
                    f"The {'best checkpoint' if self.kind == 'best' else f'checkpoint of step {self.value}'}, at "
                    f"{rival.uri}, is damaged. Restore that folder with its manifest, or remove it to go on without it."
                )
        return found

    def _among(self, newest_first: Sequence[Entry], keep: Keep) -> list[Entry]:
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
        #: Why the ranks were last told that there is no best checkpoint, if the metric's name seems to be the reason.
        self.doubt_about_best: str | None = None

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

    def withdraw(self, folder: Folder) -> None:
        """Drops the answers that have a checkpoint which has turned out to be damaged."""
        for given in self._given.values():
            for call, answer in given.copy().items():
                if isinstance(answer, list) and any(each.folder == folder for each in answer):
                    del given[call]

    def _decide(self, question: Question, earlier: list[Entry] | None) -> list[Entry]:
        if question.kind == "latest":
            found = [latest] if (latest := self._store.load()) else []
        else:
            found = question.choose(entries := self._store.load_all(), self._keep)
            if question.kind == "best":
                self.doubt_about_best = retention.doubt_about_best(entries, self._keep)
        # A rank may ask once more than its peers, so a late save of an earlier attempt must not change the answer.
        # Another run's save does change it: a job may poll for the checkpoints that another one writes.
        if earlier is not None:
            new = {each.folder for each in found} - {each.folder for each in earlier}
            if new and all(map(self._store.is_of_this_run, new)):
                return earlier
        for entry in found:
            self._store.refuse_other_inputs(entry.folder)
        return found
