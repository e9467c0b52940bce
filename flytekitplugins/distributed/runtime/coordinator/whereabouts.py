"""What the coordinator knows of where one round's ranks are: from their own accord, or because it has asked."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace

from ...diagnosis import deadlocks
from ...diagnosis.faults import Fault
from ...diagnosis.stacks import Whereabouts
from ...limits import LIMITS
from ..protocol import messages as m


class StackCollection:
    """The ranks' answers to one request for their stacks, in the coordinator."""

    def __init__(self, world_size: int, now: float) -> None:
        self._world_size, self._due = world_size, now + LIMITS.stacks
        self.by_rank: dict[int, Whereabouts] = {}

    def is_over(self, now: float, failed_ranks: Set[int]) -> bool:
        if len(self.by_rank) + len(failed_ranks) < self._world_size:  # Spares a large job the union at every message.
            return now >= self._due
        return now >= self._due or len(self.by_rank.keys() | failed_ranks) >= self._world_size


class Standstills:
    """The ranks that have stood still for some seconds, in the coordinator. It looks for a deadlock among them.

    ``barrier_of`` gives the barrier at which a rank waits now. A rank may have passed one and not yet said so.
    """

    def __init__(self, barrier_of: Callable[[int], m.AtBarrier | None]) -> None:
        self._barrier_of = barrier_of
        self._ranks: dict[int, tuple[Whereabouts, m.AtBarrier | None]] = {}
        self._check_at: float | None = None

    def __bool__(self) -> bool:
        return bool(self._ranks)

    def add(self, rank: int, standstill: m.Standstill, now: float) -> None:
        barrier = self._barrier_of(rank) if standstill.is_at_barrier else None
        self._ranks[rank] = Whereabouts(record=standstill.record), barrier
        if self._check_at is None:  # The other ranks of a deadlock report at about the same time.
            self._check_at = now + LIMITS.batch

    def remove(self, rank: int) -> None:
        self._ranks.pop(rank, None)

    def deadlock(self, hosts: Sequence[str], now: float) -> Fault | None:
        if self._check_at is None or now < self._check_at:
            return None
        self._check_at = None
        return deadlocks.prove(self._current(), hosts)

    def _current(self) -> Mapping[int, Whereabouts]:
        return {
            rank: replace(each, barrier=barrier.name) if barrier and barrier is self._barrier_of(rank) else each
            for rank, (each, barrier) in self._ranks.items()
        }
