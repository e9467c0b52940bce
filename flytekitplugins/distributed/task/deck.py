"""Renders a job's history as the "Distributed" tab of the task's deck, and keeps the deck up to date.

Flyte 2 calls a deck a report. ``deck.html.jinja`` has the markup.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from itertools import chain, repeat
from pathlib import Path
from typing import TYPE_CHECKING

from ..concurrency import Periodic
from ..limits import LIMITS
from ..log import logger
from ..monitor.charts import CurveChart, RankChart
from ..monitor.figures import count, duration, figure, rate, step_number
from ..monitor.history import MAX_METRICS, WORK_METRIC, History, Snapshot
from ..monitor.stragglers import step_times
from ..monitor.timeline import KEPT, split_time

if TYPE_CHECKING:
    import jinja2

TAB = "Distributed"
REFRESH_SECONDS = 5.0

#: With up to this many ranks, the deck shows every rank's row and log. With more, it shows only the notable ranks.
_FEW = 8


@contextmanager
def publishing(history: History, publish: Callable[[], object], noun: str, place: object) -> Iterator[None]:
    """Calls ``publish`` on a thread whenever the job's history has changed, and once more at the end of the block.

    ``noun`` ("deck" or "report") and ``place`` are for the warning that is logged if publishing fails.
    """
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
        # Bumping the version forces a last publish, so that the deck shows the final elapsed time.
        history.version += 1
        wait([periodic.stop()], LIMITS.deck)


def render(history: History, task_name: str) -> str:
    """Returns the HTML of the deck's "Distributed" tab."""
    deck = _Deck(job := history.snapshot())
    return _template().render(task_name=task_name, job=job, deck=deck, times=deck.times, split=split_time(job.attempts))


@functools.cache
def _template() -> "jinja2.Template":
    import jinja2  # Imported late, so that tasks without a deck do not load Jinja.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(count=count, duration=duration, figure=figure, step_number=step_number)
    environment.globals.update(CurveChart=CurveChart, RankChart=RankChart, FEW=_FEW, KEPT=KEPT)
    environment.globals.update(MAX_METRICS=MAX_METRICS, WORK_METRIC=WORK_METRIC)
    return environment.get_template("deck.html.jinja")


class _Deck:
    """Computes the values that the deck's template needs from a snapshot of the job's history."""

    def __init__(self, job: Snapshot) -> None:
        self._job, self.times = job, step_times(job)
        #: The job's last failure, or ``None`` if the job has recovered from it by a restart.
        self.failure = job.failures[-1] if job.failures and job.state in ("failing", "failed") else None
        self.blamed = [self.failure.rank] if self.failure and self.failure.rank is not None else []

    def tiles(self) -> dict[str, object]:
        job, per_step = self._job, self._job.leader.pace.per_step
        hosts = f"{job.joined[0]} of {job.joined[1]}" if job.state == "joining" else len(set(job.hosts))
        return {
            "Hosts": hosts or "-",
            "Ranks": len(job.hosts) or "-",
            "Step": "-" if job.leader.step is None else step_number(job.leader.step),
            "Rate": rate(per_step) if per_step else "-",
            "Time": duration(job.elapsed),
            **({"Attempt": len(job.attempts)} if len(job.attempts) > 1 else {}),
            "Restarts": job.restart,
            "Checkpoints": job.checkpoint_count,
        }

    def ranks_with_lines(self) -> tuple[list[int], list[int]]:
        """Splits the ranks that have printed output into those whose log the deck expands and those it collapses."""
        ranks = sorted(rank for rank, record in self._job.ranks.items() if record.lines)
        notable = [*self.blamed, *(ranks if len(ranks) <= _FEW else [*self.times.stragglers[:3], ranks[0]])]
        return [rank for rank in dict.fromkeys(notable) if rank in ranks], [
            rank for rank in ranks if rank not in notable
        ]

    def by_host(self, ranks: Iterable[int]) -> dict[str, list[int]]:
        groups = defaultdict(list)
        for rank in ranks:
            groups[self.host_of(rank)].append(rank)
        return groups

    def host_of(self, rank: int) -> str:
        # A rank's host may be unknown: a rank can print before all ranks have started, and an elastic job can shrink.
        return self._job.hosts[rank] if rank < len(self._job.hosts) else "an unknown host"
