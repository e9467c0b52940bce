"""What the coordinator tells those who watch a job."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

from ..frameworks.collectives import Arrivals
from ..log import logger


@dataclass(frozen=True)
class Progress:
    """One rank's calls of ``report()`` since its last batch. A batch comes about twice a second."""

    #: How many calls the batch stands for; ``samples`` is thinned to a few of them and includes the last.
    calls: int
    #: Seconds from the call before the batch to its last call, by the rank's clock; ``None`` in its first batch.
    elapsed: float | None
    #: (step, metrics). Without a step from the caller, the step is the number of calls so far. Values may be NaN.
    samples: Sequence[tuple[float, Mapping[str, float]]]
    #: How many seconds ago the rank made its very first call, and its last.
    ages: tuple[float, float] = (0, 0)


class Observer:
    """Hears a job's events on host 0, in the task process, and must not block. ``restart`` counts from 0."""

    def joining(self, present: int, expected: int) -> None:
        """Another host has joined."""

    def started(self, restart: int, hosts: Sequence[str]) -> None:
        """All ranks are up; ``hosts[rank]`` is where each runs."""

    def progressed(self, rank: int, progress: Progress) -> None:
        """A rank has called ``report()``."""

    def read_clock(self, rank: int, clock: float) -> None:
        """A rank whose collectives are moving has just sent the time by its host's clock."""

    def wants_arrivals(self) -> bool:
        """Asked often while the ranks run. After a yes, each of them is asked when it entered its collectives."""
        return False

    def arrived(self, rank: int, arrivals: Arrivals) -> None:
        """A rank has answered that question."""

    def printed(self, rank: int, lines: Sequence[str]) -> None:
        """The latest few of the lines that a rank has written since the last call."""

    def checkpointed(self, step: int, uri: str) -> None:
        """A checkpoint is stored for all ranks."""

    def spent(self, activity: Literal["saving", "loading"], seconds: float, step: int | None) -> None:
        """Rank 0 has been held up by a checkpoint, that of ``step`` if it has saved or found one."""

    def warned(self, text: str) -> None:
        """The job goes on, but its result may not be what the user expects. Any thread may call this."""

    def made_pages(self, rank: int, html: Mapping[str, str]) -> None:
        """A rank has made pages for the task's report, by title."""

    def failed(self, restart: int, rank: int | None, text: str) -> None:
        """The ranks have failed. The first line of ``text`` is the cause; a traceback or grouped stacks follow."""

    def finished(self, succeeded: bool) -> None:
        """The job has its verdict."""


def guarded(observer: Observer) -> Observer:
    """Returns an observer that passes every event on, and turns an exception in the given one into a warning."""
    return cast(Observer, _GuardedObserver(observer))


class _GuardedObserver:
    """Wraps each of an observer's methods, in host 0's task process."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self._warning = observer, DisplayWarning()

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments: self._warning.around(getattr(self._observer, name), *arguments)


class DisplayWarning:
    """Says once, in a task process, that code which only shows the job has failed. That never ends the job."""

    def __init__(self) -> None:
        self._was_given = False

    def around(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Returns what the function returns, or ``None`` if it raises."""
        try:
            return function(*arguments)
        except Exception:
            if not self._was_given:
                self._was_given = True
                logger.warning(
                    "The status line and the deck may be incomplete, because of a bug in flytekitplugins-distributed. "
                    "The job goes on. Please report this:\n%s",
                    traceback.format_exc().rstrip(),
                )
            return None
