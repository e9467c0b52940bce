"""The barrier at which all ranks wait for each other, to save a checkpoint or to merge their outputs."""

from collections import defaultdict

from ...diagnosis.deadlocks import SAME_CALLS
from ...diagnosis.faults import Fault, Kind, name_ranks
from ...diagnosis.stacks import RETURNED, BarrierName
from ..protocol.messages import AtBarrier, PassedBarrier, ToRanks


class Barrier:
    """One round's barrier, in the coordinator. Its methods return the messages that let ranks go on."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self.waiting: dict[int, AtBarrier] = {}
        #: Whether ranks wait under different names, so that none of them can pass.
        self.is_mismatched = False
        #: The name of the last barrier that all ranks have passed.
        self.passed: BarrierName | None = None
        #: By number, the barriers that some rank will never come to, and why.
        self._abandoned: dict[int, str] = {}

    @property
    def has_all_ranks(self) -> bool:
        return len(self.waiting) == self._world_size

    def mismatch(self) -> Fault:
        """Blames the smallest party. Between equal ones, a rank that has made a call goes before one that has not."""
        parties: defaultdict[BarrierName, list[int]] = defaultdict(list)
        for rank, arrival in sorted(self.waiting.items()):
            parties[arrival.name].append(rank)
        odd, *_, usual = sorted(parties, key=lambda name: (len(parties[name]), name == RETURNED, -parties[name][0]))
        verb = "has" if len(parties[usual]) == 1 else "have"
        summary = f"has {odd.text}, but {name_ranks(parties[usual])} {verb} {usual.text}"
        return Fault(kind=Kind.RAISED, summary=summary, rank=parties[odd][0], advice=SAME_CALLS)

    def arrive(self, rank: int, arrival: AtBarrier) -> list[ToRanks]:
        if arrival.number in self._abandoned:
            return [ToRanks(PassedBarrier(error=self._abandoned[arrival.number]), only=rank)]
        self.is_mismatched |= next(iter(self.waiting.values()), arrival).name != arrival.name
        self.waiting[rank] = arrival
        if self.is_mismatched or not self.has_all_ranks:
            return []
        values = [self.waiting[each].value for each in range(self._world_size)]
        self.waiting, self.passed = {}, arrival.name
        if arrival.is_broadcast:
            return [ToRanks(PassedBarrier(values[arrival.root]))]
        return [ToRanks(PassedBarrier(values), only=arrival.root), ToRanks(PassedBarrier(), but=arrival.root)]

    def abandon(self, number: int, reason: str) -> list[ToRanks]:
        """Gives ``reason`` as an error to the ranks that wait at that barrier, and to those that come later."""
        self._abandoned[number] = reason
        turned_away = [rank for rank, arrival in self.waiting.items() if arrival.number == number]
        for rank in turned_away:
            del self.waiting[rank]
        self.is_mismatched = len({arrival.name for arrival in self.waiting.values()}) > 1
        return [ToRanks(PassedBarrier(error=reason), only=rank) for rank in turned_away]
