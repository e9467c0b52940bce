"""Collects the faults and the stop signal of a failing round, from which the root cause is chosen."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ...diagnosis.faults import Fault, Kind
from ...diagnosis.hangs import decide_with_stacks
from ...diagnosis.stacks import RankState
from ...diagnosis.verdict import Verdict, decide
from ...limits import LIMITS

_LAST_LINES = 10
_LAST_LINE_LENGTH = 300


class Evidence:
    """Collects what has gone wrong since the ranks started, and decides when to pick the root cause.

    The first fault to arrive is often not the cause: a rank's exception reaches its peers as a broken connection sooner
    than its own report reaches host 0. So the decision waits a moment, unless every rank is accounted for.
    """

    def __init__(self) -> None:
        self.faults: list[Fault] = []
        self.failed_ranks: set[int] = set()
        #: The stop signal that the job has received. A signal that followed a real failure is not recorded.
        self.stop: Fault | None = None
        #: A hang or a deadlock that the coordinator has detected. The rank that it blames is still running.
        self.alarm: Fault | None = None
        #: Whether a host has been lost or has not started in time. No later fault can be a better root cause.
        self.has_lost_host = False
        self._due = float("inf")
        self._last_lines: defaultdict[int, deque[str]] = defaultdict(lambda: deque(maxlen=_LAST_LINES))

    def __bool__(self) -> bool:
        return bool(self.faults or self.stop or self.alarm)

    @property
    def has_only_peer_errors(self) -> bool:
        """Whether all faults so far, if any, are collective errors, which only show that some other rank has failed."""
        return not self.alarm and all(fault.kind is Kind.COLLECTIVE for fault in self.faults)

    def add_lines(self, rank: int, lines: Sequence[str]) -> None:
        self._last_lines[rank].extend(line[:_LAST_LINE_LENGTH] for line in lines)

    def add_fault(self, fault: Fault, now: float, *, others_are_saving: bool) -> None:
        if fault.rank in self.failed_ranks and fault.kind is not Kind.CLUSTER:
            return  # The rank has already reported its fault, so its exit status adds nothing.
        if fault.rank is not None:
            self.failed_ranks.add(fault.rank)
        self.has_lost_host |= fault.kind is Kind.CLUSTER
        if fault.kind is not Kind.STOPPED:
            self.faults.append(fault)
        # While other ranks save a checkpoint, choosing the root cause is put off so that they can finish. A lost host
        # is the exception, since the save cannot finish without it.
        if not others_are_saving or fault.kind is Kind.CLUSTER:
            settle = LIMITS.settle_after_collective if fault.kind is Kind.COLLECTIVE else LIMITS.settle
            self._due = min(self._due, now + settle)

    def raise_alarm(self, alarm: Fault, now: float) -> None:
        self.alarm, self._due = alarm, min(self._due, now + LIMITS.settle)

    def add_stop(self, stop: Fault) -> bool:
        """Records a stop signal as the cause, unless the job was already stopping or failing. Returns whether it did.

        A platform often signals a job's hosts because the job has failed.
        """
        if self.stop or not self.has_only_peer_errors:
            return False
        self.stop, self._due = stop, float("inf")
        return True

    def is_due(self, now: float) -> bool:
        return now >= self._due

    def verdict(self, hosts: Sequence[str], get_stacks: Callable[[], Mapping[int, RankState] | None]) -> Verdict | None:
        """Returns the root cause, or ``None`` while it waits for stacks because no fault points to a rank."""
        if self.stop or not hosts or any(fault.kind < Kind.DEADLOCK for fault in self.faults):
            verdict = decide([*self.faults, *filter(None, [self.stop])])
        elif (stacks := get_stacks()) is not None:
            verdict = decide_with_stacks(self.faults, self.alarm, stacks, hosts)
        else:
            return None
        if verdict.cause.rank is None or verdict.cause.kind is Kind.STOPPED:
            return verdict
        return replace(verdict, last_lines=[*self._last_lines[verdict.cause.rank]])
