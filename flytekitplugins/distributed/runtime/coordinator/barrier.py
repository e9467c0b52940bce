"""The barrier at which all ranks wait for each other, to save a checkpoint or to merge their outputs."""

from ..protocol.messages import AtBarrier, PassedBarrier, ToRanks


class Mismatch(Exception):
    """A rank has come to another barrier than the ranks before it. The text follows the rank's name."""


class Barrier:
    """One round's barrier, in the coordinator. Its methods return the messages that let ranks go on."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self.waiting: dict[int, AtBarrier] = {}
        #: The name of the last barrier that all ranks have passed.
        self.passed: str | None = None
        #: By number, the barriers that some rank will never come to, and why.
        self._abandoned: dict[int, str] = {}

    def arrive(self, rank: int, arrival: AtBarrier) -> list[ToRanks]:
        if arrival.number in self._abandoned:
            return [ToRanks(PassedBarrier(error=self._abandoned[arrival.number]), only=rank)]
        first_rank, first = next(iter(self.waiting.items()), (rank, arrival))
        if first.name != arrival.name:
            raise Mismatch(
                f"has {arrival.name}, but rank {first_rank} has {first.name}. "
                "Every rank must call save_checkpoint() at the same point, with the same step."
            )
        self.waiting[rank] = arrival
        if len(self.waiting) < self._world_size:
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
        return [ToRanks(PassedBarrier(error=reason), only=rank) for rank in turned_away]
