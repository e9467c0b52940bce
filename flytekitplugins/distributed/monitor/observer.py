"""What the coordinator tells those who watch a job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """One rank's calls of ``report()`` since its last batch. A batch comes about twice a second."""

    #: How many calls the batch stands for; ``samples`` is thinned to a few of them and includes the last.
    calls: int
    #: Seconds from the call before the batch to its last call, by the rank's clock; ``None`` in its first batch.
    elapsed: float | None
    #: (step, metrics). Without a step from the caller, the step is the number of calls so far. Values may be NaN.
    samples: Sequence[tuple[float, Mapping[str, float]]]


class Observer:
    """Hears a job's events on host 0, in the task process, and must not block. ``restart`` counts from 0."""

    def joining(self, present: int, expected: int) -> None:
        """Another host has joined."""

    def started(self, restart: int, hosts: Sequence[str]) -> None:
        """All ranks are up; ``hosts[rank]`` is where each runs."""

    def progressed(self, rank: int, progress: Progress) -> None:
        """A rank has called ``report()``."""

    def printed(self, rank: int, lines: Sequence[str]) -> None:
        """The latest few of the lines that a rank has written since the last call."""

    def checkpointed(self, step: int, uri: str) -> None:
        """A checkpoint is stored for all ranks."""

    def warned(self, text: str) -> None:
        """The job goes on, but its result may not be what the user expects. Any thread may call this."""

    def made_pages(self, rank: int, html: Mapping[str, str]) -> None:
        """A rank has made pages for the task's report, by title."""

    def failed(self, restart: int, rank: int | None, text: str) -> None:
        """The ranks have failed. The first line of ``text`` is the cause; a traceback or grouped stacks follow."""

    def finished(self, succeeded: bool) -> None:
        """The job has its verdict."""
