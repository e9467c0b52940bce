"""Finds the rank to blame when no fault points to one: in a deadlock, in a hang, or after a collective's error."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from . import deadlocks, stacks
from .deadlocks import Wait
from .faults import Fault, Kind
from .stacks import RETURNED, RankState
from .verdict import Verdict, decide


def decide_with_stacks(
    faults: Sequence[Fault], alarm: Fault | None, ranks: Mapping[int, RankState], hosts: Sequence[str]
) -> Verdict:
    """Returns the verdict for a hang, a deadlock or a collective's error, using the ranks' stacks to assign blame.

    ``alarm`` is a hang or a deadlock that the coordinator has detected. ``ranks`` lacks those that sent no stack.
    """
    cause = min([*faults, *filter(None, [alarm])], key=lambda fault: fault.kind)
    failed = {fault.rank: fault for fault in faults if fault.rank is not None}
    running = [rank for rank in range(len(hosts)) if rank not in failed]
    waits = deadlocks.find_waits(ranks, len(hosts))
    blamed = deadlocks.prove(ranks, hosts, has_failed=True) or cause
    if blamed.kind is Kind.DEADLOCK:
        blamed = _exception_behind(blamed, ranks, running, hosts) or blamed
    elif suspects := _suspects(waits, running) or (set(running) if cause is alarm else None):
        blamed = _blame_one(suspects, cause, failed, ranks, running, hosts)
    shown = describe(ranks, running, len(hosts), first=blamed.rank)
    return decide(faults, shown, cause=blamed)


def describe(ranks: Mapping[int, RankState], shown: Sequence[int], world_size: int, first: int | None = None) -> str:
    """Formats the unfinished collectives, and the stacks of the ranks in ``shown``, for a log or an error."""
    groups = sorted(stacks.group(ranks, shown), key=lambda group: first not in group[0])
    # A failed rank's record is out of date. So leave out a collective that every rank has entered and that only failed
    # ranks list as unfinished.
    alive, waits = set(shown), deadlocks.find_waits(ranks, world_size)
    waits = [wait for wait in waits if wait.absent or wait.unknown or not alive.isdisjoint(wait.calls)]
    parts = deadlocks.format_waits(waits), stacks.format_groups(groups)
    return "\n".join(filter(None, parts))


def _exception_behind(
    deadlock: Fault, ranks: Mapping[int, RankState], running: Sequence[int], hosts: Sequence[str]
) -> Fault | None:
    """Returns the exception that caused a deadlock, if some ranks are still handling one.

    A rank that has raised may enter a collective in its `finally` block, which the other ranks never call.
    """
    working = {rank: ranks[rank].handling for rank in running if rank in ranks and ranks[rank].barrier != RETURNED}
    raised = {rank: fault for rank, fault in working.items() if fault and fault.kind is Kind.RAISED}
    # If all ranks are handling an exception, the training itself may run in an `except` block, so blame none of them.
    if len(raised) in (0, len(working)):
        return None
    rank = min(raised)
    advice = f"{raised[rank].advice}\nWhile it was handling that, {deadlock.headline}".lstrip()
    return replace(raised[rank], rank=rank, host=hosts[rank], advice=advice)


def _suspects(waits: Sequence[Wait], running: Sequence[int]) -> set[int]:
    """Returns the ranks to blame for a hang: those that others wait for and that are not waiting themselves.

    It falls back to the running ranks that are in no collective, and then to all ranks that others wait for.
    """
    alive = set(running)
    silent = {rank for wait in waits for rank in wait.unknown if rank in alive}
    absent = silent.union(*(wait.absent for wait in waits))
    held_up = {rank for wait in waits if wait.absent or wait.unknown for rank in wait.calls}
    in_no_collective = alive.difference(*(wait.calls for wait in waits))
    return absent - held_up or in_no_collective or absent


def _blame_one(
    suspects: set[int],
    cause: Fault,
    failed: Mapping[int, Fault],
    ranks: Mapping[int, RankState],
    running: Sequence[int],
    hosts: Sequence[str],
) -> Fault:
    groups = stacks.group(ranks, running)
    odd = next((rank for members, _ in groups for rank in members if rank in suspects), None)
    # No suspected rank is still running, so blame a failed one. Its own call to a store may have timed out, for
    # example.
    if odd is None:
        return failed[min(suspects)]
    if cause.kind is Kind.HUNG:
        is_odd = len(groups) > 1 or len(suspects) < len(running)
        summary = f"{'is the odd one out' if is_odd else 'is stuck where all ranks are'}: {cause.summary}"
    else:
        summary = f"did not take part in a collective, where {cause.headline}"
    return Fault(kind=Kind.HUNG, summary=summary, rank=odd, host=hosts[odd], retryable=True)
