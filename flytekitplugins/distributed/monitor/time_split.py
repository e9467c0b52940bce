"""Where the wall time of all of a job's attempts went."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from ..log import logger
from .figures import count, duration
from .timeline import AttemptTimes, RoundTimes

JOINING, STARTING, KEPT, REDONE, SAVING, LOADING, WAITING = PARTS = (
    "joining",
    "starting",
    "training that was kept",
    "training that was done again",
    "pauses for checkpoints",
    "loading",
    "waiting between attempts",
)


@dataclass(frozen=True)
class TimeSplit:
    """The seconds of each of ``PARTS``."""

    seconds: Mapping[str, float]
    attempts: int
    #: False for a job that made no report, checkpoint or restart, and so has little to tell.
    is_telling: bool

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    def describe(self) -> str:
        parts = ", ".join(
            f"{name} {duration(each)}" for name, each in self.seconds.items() if each >= self.total / 1000
        )
        return f"{duration(self.total)} in {count(self.attempts, 'attempt')}: {parts}."


def split_time(attempts: Sequence[AttemptTimes]) -> TimeSplit:
    """``attempts`` are in order, and the last one may still be running."""
    rounds = [each for attempt in attempts for each in attempt.rounds]
    training = sum(each.training for each in rounds)
    kept = _kept(rounds, attempts[-1])
    gaps = [later.began - earlier.began - earlier.seconds for earlier, later in pairwise(attempts)]
    seconds = {
        JOINING: sum(each.joining for each in attempts),
        STARTING: sum(each.starting for each in rounds),
        KEPT: kept,
        REDONE: max(0, training - kept),
        SAVING: sum(each.saving for each in rounds),
        LOADING: sum(each.loading for each in rounds),
        WAITING: sum(max(0, gap) for gap in gaps),
    }
    # Flyte starts a retry while the pods of the attempt before it are still saving.
    overlap = sum(max(0, -gap) for gap in gaps)
    for name in (STARTING, JOINING, LOADING):
        taken = min(overlap, seconds[name])
        seconds[name], overlap = seconds[name] - taken, overlap - taken
    ran = [each for each in rounds if each.training]
    is_telling = len(attempts) > 1 or len(ran) > 1 or any(each.steps or each.saves for each in rounds)
    return TimeSplit(seconds, len(attempts), is_telling)


def tell_time_split(attempts: Sequence[AttemptTimes]) -> None:
    if (split := split_time(attempts)).is_telling:
        logger.info("%s", split.describe())


def _kept(rounds: Sequence[RoundTimes], last: AttemptTimes) -> float:
    """Follows the line of rounds on which the newest work rests, each with the training that it gave to it."""
    line: list[tuple[RoundTimes, float]] = []
    for each in rounds:
        if each.resumed is not None:
            line = _up_to_checkpoint(line, each.resumed)
        elif each.steps:
            line = _up_to_step(line, each.steps[0])
        elif each.training and each is rounds[-1]:
            line = []
        line.append((each, each.training))
    if last.has_failed:
        saved = [step for step in (last.stored, *(each.resumed for each in reversed(rounds))) if step is not None]
        line = _up_to_checkpoint(line, saved[0]) if saved else []
    return sum(seconds for _, seconds in line)


def _up_to_checkpoint(line: list[tuple[RoundTimes, float]], step: int) -> list[tuple[RoundTimes, float]]:
    for index, (each, _) in reversed(list(enumerate(line))):
        if (held := dict(each.saves).get(step)) is not None:
            return [*line[:index], (each, held)]
        if each.resumed == step:
            return line[:index]
    return line  # Its host was lost before it had recorded that save, so the checkpoint holds all that is on record.


def _up_to_step(line: list[tuple[RoundTimes, float]], step: float) -> list[tuple[RoundTimes, float]]:
    """For code that resumes in a way of its own, or not at all. Only its steps show how much it has kept."""
    kept = []
    for each, seconds in line:
        if each.steps and step > each.steps[0]:
            share = (step - each.steps[0]) / (each.steps[1] - each.steps[0] + 1) if step <= each.steps[1] else 1
            kept.append((each, min(seconds, share * each.training)))
    return kept
