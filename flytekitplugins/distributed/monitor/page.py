"""Renders a job's history as the deck's "Distributed" tab. ``deck.html.jinja`` has the markup."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from .charts import CurveChart, RankChart
from .figures import count, duration, figure, rate, step_number
from .history import MAX_METRICS, WORK_METRIC, History
from .snapshot import Snapshot
from .stragglers import step_times
from .time_split import KEPT, split_time

if TYPE_CHECKING:
    import jinja2

#: Up to this many ranks each get a row and their lines unfolded; with more, only those that stand out do.
_FEW = 8


def render(history: History, task_name: str) -> str:
    deck = _Deck(job := history.snapshot())
    return _template().render(task_name=task_name, job=job, deck=deck, times=deck.times, split=split_time(job.attempts))


@functools.cache
def _template() -> "jinja2.Template":
    import jinja2  # Only a task with a deck pays for this import.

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
    """What the template needs beyond the snapshot itself."""

    def __init__(self, job: Snapshot) -> None:
        self._job, self.times = job, step_times(job)
        #: The last failure, unless a restart has got past it.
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
        """Returns the ranks that have printed something: those whose lines are unfolded, and the others."""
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
        # A rank can print before all are up, and an elastic job can shrink.
        return self._job.hosts[rank] if rank < len(self._job.hosts) else "an unknown host"
