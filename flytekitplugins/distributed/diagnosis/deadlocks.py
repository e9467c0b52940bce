"""Finds deadlocks by comparing the ranks' records of their collectives."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..frameworks.collectives import Collective, CollectiveRecord, GroupRecord
from .faults import Fault, Kind, name_ranks
from .stacks import RETURNED, RankState

_UNEVEN = (
    "Every rank must call the same collectives. Most often the ranks have different numbers of batches: give them "
    "equally many, or use torch's Join."
)
_OUT_OF_STEP = (
    "Every rank must call the same collectives in the same order, with tensors of one size. Look for one that is "
    "called under a condition, such as `if ctx.is_main`, or that some ranks skip."
)
SAME_CALLS = (
    "Every rank must make that call at the same point, with the same step. Look for one that is made under a "
    "condition, such as `if ctx.is_main`."
)
_MOST_WAITS_SHOWN = 5


@dataclass(frozen=True)
class Wait:
    """A collective that is unfinished on some rank, with the ranks of its group that have and have not entered it."""

    #: The name of the collective's process group. ``group`` is that group's record on one of the waiting ranks.
    name: str
    group: GroupRecord
    #: The unfinished call on each rank that has one, by rank.
    calls: Mapping[int, Collective]
    entered: Sequence[int]
    absent: Sequence[int]
    #: The group's ranks that sent no record, or whose record does not go back far enough.
    unknown: Sequence[int]

    @property
    def call(self) -> Collective:
        return self.calls[min(self.calls)]

    def describe(self) -> str:
        return f"collective {self.call.number} of {self.group.title}, {_describe(self.call)}"


def find_waits(ranks: Mapping[int, RankState], world_size: int) -> list[Wait]:
    """Returns the collectives that ranks wait in: each rank's oldest unfinished one per group, lowest number first."""
    records = {rank: each.record for rank, each in ranks.items() if each.record}
    calls: defaultdict[tuple[int, str], dict[int, Collective]] = defaultdict(dict)
    for rank, record in records.items():
        for name, group in record.groups.items():
            if call := next((each for each in group.collectives if each.is_open), None):
                calls[call.number, name][rank] = call
    waits = []
    for (number, name), by_rank in sorted(calls.items()):
        group = records[min(by_rank)].groups[name]
        standing: dict[bool | None, list[int]] = {True: [], False: [], None: []}
        for member in range(world_size) if group.members is None else group.members:
            standing[_has_entered(records.get(member), name, number)].append(member)
        waits.append(Wait(name, group, by_rank, standing[True], standing[False], standing[None]))
    return waits


def prove(ranks: Mapping[int, RankState], hosts: Sequence[str], *, has_failed: bool = False) -> Fault | None:
    """Returns a fault if the ranks' records prove a deadlock. A rank that is merely late never counts as one.

    With ``has_failed`` less proof is needed: all records are from the same moment, and no healthy job can be ended by
    mistake.
    """
    waits = find_waits(ranks, len(hosts))
    found = [_mismatch(wait, ranks, has_failed) for wait in waits] + [
        _deserted(wait, ranks, has_failed) for wait in waits
    ]
    for rank, summary, advice in filter(None, found):
        return Fault(kind=Kind.DEADLOCK, summary=summary, rank=rank, host=hosts[rank], advice=advice)
    return None


def format_waits(waits: Sequence[Wait]) -> str:
    lines = []
    for wait in waits[:_MOST_WAITS_SHOWN]:
        parts = {"entered by": wait.entered, "not by": wait.absent, "no record of": wait.unknown}
        who = "; ".join(f"{words} {name_ranks(ranks)}" for words, ranks in parts.items() if ranks)
        lines.append(f"Unfinished: {wait.describe()}: {who}.")
    return "\n".join(lines)


def _has_entered(record: CollectiveRecord | None, name: str, number: int) -> bool | None:
    if record and name in record.groups:
        return record.groups[name].last_number >= number
    return False if record and record.is_complete else None


def _mismatch(wait: Wait, ranks: Mapping[int, RankState], has_failed: bool) -> tuple[int, str, str] | None:
    """Detects ranks that entered different collectives at the same sequence number, and blames the minority.

    Returns the blamed rank, a summary and advice, or ``None``.
    """
    parties: defaultdict[str, dict[int, Collective]] = defaultdict(dict)
    for rank in wait.entered:
        record = ranks[rank].record
        assert record
        calls = record.groups[wait.name].collectives
        # Skip a running rank that has no unfinished collective: its record may describe an earlier process group that
        # had the same name.
        if has_failed or ranks[rank].barrier == RETURNED or any(each.is_open for each in calls):
            for call in calls:
                if call.number == wait.call.number and call.signature:
                    parties[call.signature][rank] = call
    if len(parties) < 2:
        return None
    odd, *_, usual = sorted(parties.values(), key=lambda party: (len(party), -min(party)))
    summary = (
        f"entered {_describe(odd[min(odd)])} as collective {wait.call.number} of {wait.group.title}, but "
        f"{name_ranks(usual)} entered {_describe(usual[min(usual)])}"
    )
    return min(odd), summary, _OUT_OF_STEP


def _deserted(wait: Wait, ranks: Mapping[int, RankState], has_failed: bool) -> tuple[int, str, str] | None:
    """Detects a rank that waits at one of the plugin's barriers while its peers wait for it in a collective.

    Returns the blamed rank, a summary and advice, or ``None``.
    """
    gone = [rank for rank in wait.absent if ranks[rank].barrier and (has_failed or not _may_still_enter(ranks[rank]))]
    barrier = ranks[gone[0]].barrier if gone else None
    waiting = [
        rank
        for rank, call in wait.calls.items()
        if not ranks[rank].barrier and (call.is_awaited or (call.holds_device and barrier == RETURNED))
    ]
    if not (barrier and waiting):
        return None
    if len(gone) > len(wait.entered):  # Most ranks skipped the collective, so blame a rank that entered it.
        return min(waiting), f"waits in {wait.describe()}, but {name_ranks(gone)} have {barrier.text}", _UNEVEN
    verb = "waits" if len(waiting) == 1 else "wait"
    advice = SAME_CALLS if barrier.reason == "call" else _UNEVEN
    return gone[0], f"has {barrier.text}, but {name_ranks(waiting)} {verb} for it in {wait.describe()}", advice


def _may_still_enter(rank: RankState) -> bool:
    return rank.record is not None and rank.record.has_users_thread


def _describe(call: Collective) -> str:
    return " ".join(filter(None, [call.operation, call.size and f"of {call.size}", call.line and f"at {call.line}"]))
