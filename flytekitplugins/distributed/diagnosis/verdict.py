"""From all the faults of an attempt to its one cause."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..errors import ClusterError, DistributedError, HangError, RankError
from . import exceptions, stacks
from .faults import EXITED, Fault, Kind, name_ranks

#: Bytes for a traceback, and again for the stacks. Flyte cuts the middle out of messages over 100 KiB.
_MOST_DETAIL = 16_000
_ERRORS = {
    Kind.INTERNAL: DistributedError,
    Kind.STOPPED: DistributedError,
    Kind.CLUSTER: ClusterError,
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

    @property
    def text_with_last_lines(self) -> str:
        """For a reader who may not have the rank's log, because its pod has been deleted."""
        if not self.last_lines:
            return self.text
        lines = "".join(f"\n  {line}" for line in self.last_lines).encode(errors="backslashreplace").decode()
        return f"{self.text}\nThe last lines of rank {self.cause.rank}:{lines}"

    def to_exception(self) -> Exception:
        """The rank's own exception if it can be rebuilt here, else one of the plugin's."""
        error = exceptions.rebuild(self.cause.exception) if self.cause.exception else None
        if error is None:
            return _ERRORS.get(self.cause.kind, RankError)(self.text, retryable=self.cause.retryable)
        if error.args == (str(error),):  # Only a plain message is changed: code may read other arguments.
            error.args = (f"{self.cause.who}: {error}",)
        return error


def decide(faults: Sequence[Fault], rank_stacks: str = "") -> Verdict:
    """Blame the earliest fault of the most telling kind."""
    cause = min(faults, key=lambda fault: (fault.kind, fault.time))
    parts = [cause.headline, _shorten(cause.detail), _shorten(rank_stacks)]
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


def decide_with_stacks(faults: Sequence[Fault], by_rank: Mapping[int, str], hosts: Sequence[str]) -> Verdict:
    """For a hang, or a collective's error with no other cause: blame the rank that is somewhere else."""
    cause = min(faults, key=lambda fault: (fault.kind, fault.time))
    failed = {fault.rank for fault in faults}
    groups = [(ranks, stack) for ranks, stack in stacks.group(by_rank, len(hosts)) if not failed.issuperset(ranks)]
    groups = [([rank for rank in ranks if rank not in failed], stack) for ranks, stack in groups]
    if not groups or cause.kind < Kind.HUNG:
        return decide(faults)
    odd = groups[0][0][0]
    if cause.kind is Kind.HUNG:
        where = "is the odd one out" if len(groups) > 1 else "is stuck where all ranks are"
        blamed = replace(cause, rank=odd, host=hosts[odd], summary=f"{where}: {cause.summary}")
    else:
        summary = f"did not take part in a collective, where {cause.headline}"
        blamed = Fault(kind=Kind.HUNG, summary=summary, rank=odd, host=hosts[odd], retryable=True)
    return decide([blamed, *(fault for fault in faults if fault.kind is Kind.COLLECTIVE)], stacks.format_groups(groups))


def _answers_a_stop(fault: Fault) -> bool:
    """A rank that dies of the stop signal or raises SystemExit, as the trainers' callbacks do, has not failed."""
    return fault.kind is Kind.STOPPED or (fault.kind is Kind.RAISED and fault.summary.startswith(EXITED))


def _shorten(text: str) -> str:
    encoded = text.encode(errors="backslashreplace")
    if len(encoded) <= _MOST_DETAIL:
        return text
    head = _MOST_DETAIL * 3 // 4
    start, end = encoded[:head].decode(errors="ignore"), encoded[head - _MOST_DETAIL :].decode(errors="ignore")
    return f"{start}\n[... {len(encoded) - _MOST_DETAIL} bytes left out ...]\n{end}"
