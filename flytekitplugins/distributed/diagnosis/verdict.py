"""Picks the root cause among a round's faults, and decides whether the ranks restart."""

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
    """The root cause of a job's failure, with its error text. The coordinator sends it to every host."""

    cause: Fault
    #: The full error: the cause's headline, its traceback or the ranks' stacks, and the ranks that failed after it.
    text: str
    #: The last lines that the blamed rank printed.
    last_lines: Sequence[str] = ()
    #: A sentence that says from which checkpoint a retry would resume. It is also the last line of ``text``.
    resume_hint: str = ""

    @property
    def brief(self) -> str:
        """The error text without the traceback, for logging beside an exception that shows the traceback itself."""
        return "\n".join(filter(None, [self.cause.headline, self.cause.advice, self.resume_hint]))

    def with_resume_hint(self, resume_hint: str) -> "Verdict":
        return replace(self, text=f"{self.text}\n{resume_hint}", resume_hint=resume_hint) if resume_hint else self

    @property
    def text_with_last_lines(self) -> str:
        """The error text followed by the blamed rank's last output, since its log may be deleted with its pod."""
        if not self.last_lines:
            return self.text
        lines = "".join(f"\n  {line}" for line in self.last_lines).encode(errors="backslashreplace").decode()
        return f"{self.text}\nThe last lines of rank {self.cause.rank}:{lines}"

    def to_exception(self) -> Exception:
        """Returns the blamed rank's own exception if it can be rebuilt in this process, or else a plugin error."""
        error = exception_records.rebuild(self.cause.exception) if self.cause.exception else None
        if error is None:
            return _ERRORS.get(self.cause.kind, RankError)(self.text, retryable=self.cause.retryable)
        # Put the rank's name before the message only if the message is the exception's sole argument. Code may rely on
        # other arguments staying unchanged.
        if error.args == (str(error),):
            error.args = (type(error.args[0])(f"{self.cause.who}: {error}"),)
        return self.annotate(error)

    def annotate(self, error: Exception) -> Exception:
        """Adds notes to the blamed rank's exception: which rank raised it, unless its message says so, and advice."""
        assert self.cause.exception
        who, name = self.cause.who, self.cause.exception["classes"][0][1].rpartition(".")[2]
        is_told = str(error).startswith(who) and type(error).__name__ == name
        notes = ["" if is_told else f"{name} was raised by {who}.", self.cause.advice]
        if any(notes):  # Set __notes__ directly, because add_note() exists only from Python 3.11 on.
            vars(error)["__notes__"] = [*vars(error).get("__notes__", ()), *filter(None, notes)]
        return error


def decide(faults: Sequence[Fault], rank_stacks: str = "", *, cause: Fault | None = None) -> Verdict:
    """Returns the verdict for the faults. Unless ``cause`` is given, it blames the first fault of the lowest ``Kind``.

    The faults are in order of arrival and not of timestamps, since the hosts' clocks differ.
    """
    cause = cause or min(faults, key=lambda fault: fault.kind)
    parts = [cause.headline, cause.advice, shorten(cause.detail), shorten(rank_stacks)]
    if cause.kind is Kind.STOPPED:
        faults = [fault for fault in faults if not _answers_a_stop(fault)]
    followers = {fault.rank for fault in faults if fault.rank is not None and fault.rank != cause.rank}
    if followers:
        parts.append(f"Also failed, after it or because of it: {name_ranks(followers)}.")
    if cause.kind is Kind.STOPPED:
        # Mention an exception raised during the stop, since it often means that the last checkpoint was not saved.
        raised = [fault for fault in faults if fault.kind is Kind.RAISED and fault.exception]
        parts += [f"While stopping, {fault.headline}" for fault in raised[:1]]
    text = "\n".join(filter(None, parts)).encode(errors="backslashreplace").decode()
    return Verdict(replace(cause, detail=""), text)


def _answers_a_stop(fault: Fault) -> bool:
    """Returns whether a rank only obeyed a stop: it died of SIGTERM, or raised SystemExit as trainers do."""
    return fault.kind is Kind.STOPPED or fault.ended_by == "exit"


class Recovery(Enum):
    """What the coordinator does when its ranks have failed."""

    FINISH = auto()
    #: Restart the ranks, which uses up one of ``max_restarts``.
    RESTART = auto()
    #: Restart the ranks without using up ``max_restarts``, to admit a new host or to skip a damaged checkpoint.
    REGROUP = auto()


def recovery(cause: Fault, *, restarts_left: int, is_stopping: bool, has_enough_hosts: bool) -> Recovery:
    """Decides whether failed ranks restart. ``is_stopping`` means that an essential host has received a stop signal."""
    if is_stopping or cause.kind is Kind.INTERNAL or not cause.restartable:
        return Recovery.FINISH
    if cause.kind is Kind.RETIRED or (cause.needs_restart and has_enough_hosts):
        return Recovery.REGROUP
    never_started = cause.kind is Kind.CLUSTER and cause.host is None
    return Recovery.RESTART if restarts_left and has_enough_hosts and not never_started else Recovery.FINISH
