"""Finds the one cause among a round's faults, and decides whether the ranks start again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from ..errors import ClusterError, DistributedError, HangError, RankError
from . import exception_records
from .faults import Fault, Kind, name_ranks, shorten

_ERRORS = {
    Kind.INTERNAL: DistributedError,
    Kind.STOPPED: DistributedError,
    Kind.CLUSTER: ClusterError,
    Kind.DEADLOCK: HangError,
    Kind.HUNG: HangError,
}


@dataclass(frozen=True)
class Verdict:
    """A failed job's one cause. The coordinator decides it, and every task process gets a copy."""

    cause: Fault
    #: The cause's headline, its traceback or the stacks, and a line for the ranks that failed after it.
    text: str
    #: What the blamed rank printed last.
    last_lines: Sequence[str] = ()
    #: Where another attempt would resume. It is also the last line of ``text``.
    resume_hint: str = ""

    @property
    def brief(self) -> str:
        """For a reader who gets the traceback with the exception."""
        return "\n".join(filter(None, [self.cause.headline, self.cause.advice, self.resume_hint]))

    def with_resume_hint(self, resume_hint: str) -> "Verdict":
        return replace(self, text=f"{self.text}\n{resume_hint}", resume_hint=resume_hint) if resume_hint else self

    @property
    def text_with_last_lines(self) -> str:
        """For a reader who may not have the rank's log, because its pod has been deleted."""
        if not self.last_lines:
            return self.text
        lines = "".join(f"\n  {line}" for line in self.last_lines).encode(errors="backslashreplace").decode()
        return f"{self.text}\nThe last lines of rank {self.cause.rank}:{lines}"

    def to_exception(self) -> Exception:
        """The rank's own exception if it can be rebuilt here, else one of the plugin's."""
        error = exception_records.rebuild(self.cause.exception) if self.cause.exception else None
        if error is None:
            return _ERRORS.get(self.cause.kind, RankError)(self.text, retryable=self.cause.retryable)
        if error.args == (str(error),):  # Only a plain message is changed: code may read other arguments.
            error.args = (type(error.args[0])(f"{self.cause.who}: {error}"),)
        return self.annotate(error)

    def annotate(self, error: Exception) -> Exception:
        """Adds notes to the blamed rank's exception, with what its message does not say."""
        assert self.cause.exception
        who, name = self.cause.who, self.cause.exception["classes"][0][1].rpartition(".")[2]
        is_told = str(error).startswith(who) and type(error).__name__ == name
        notes = ["" if is_told else f"{name} was raised by {who}.", self.cause.advice]
        if any(notes):  # add_note() does the same from Python 3.11 on.
            vars(error)["__notes__"] = [*vars(error).get("__notes__", ()), *filter(None, notes)]
        return error


def decide(faults: Sequence[Fault], rank_stacks: str = "", *, cause: Fault | None = None) -> Verdict:
    """Blames the first fault of the most telling kind. They are in the order of arrival, as hosts' clocks differ."""
    cause = cause or min(faults, key=lambda fault: fault.kind)
    parts = [cause.headline, cause.advice, shorten(cause.detail), shorten(rank_stacks)]
    if cause.kind is Kind.STOPPED:
        faults = [fault for fault in faults if not _answers_a_stop(fault)]
    followers = {fault.rank for fault in faults if fault.rank is not None and fault.rank != cause.rank}
    if followers:
        parts.append(f"Also failed, after it or because of it: {name_ranks(followers)}.")
    if cause.kind is Kind.STOPPED:
        # An exception on the way out often means that the last checkpoint was not saved.
        raised = [fault for fault in faults if fault.kind is Kind.RAISED and fault.exception]
        parts += [f"While stopping, {fault.headline}" for fault in raised[:1]]
    text = "\n".join(filter(None, parts)).encode(errors="backslashreplace").decode()
    return Verdict(replace(cause, detail=""), text)


def _answers_a_stop(fault: Fault) -> bool:
    """A rank that dies of the stop signal or raises SystemExit, as the trainers' callbacks do, has not failed."""
    return fault.kind is Kind.STOPPED or fault.ended_by == "exit"


class Recovery(Enum):
    """What the coordinator does when its ranks have failed."""

    FINISH = auto()
    #: Start the ranks again, which spends one of ``max_restarts``.
    RESTART = auto()
    #: Start them again at no cost, because they were ended only to admit a host or to pass over a damaged checkpoint.
    REGROUP = auto()


def recovery(cause: Fault, *, restarts_left: int, is_stopping: bool, has_enough_hosts: bool) -> Recovery:
    """``is_stopping`` is whether a host that the job cannot do without has had a stop signal."""
    if is_stopping or cause.kind is Kind.INTERNAL or not cause.restartable:
        return Recovery.FINISH
    if cause.kind is Kind.RETIRED or (cause.needs_restart and has_enough_hosts):
        return Recovery.REGROUP
    never_started = cause.kind is Kind.CLUSTER and cause.host is None
    return Recovery.RESTART if restarts_left and has_enough_hosts and not never_started else Recovery.FINISH
