"""Which members a job needs before its ranks start, and which have come."""

from ...diagnosis.faults import Fault, name_some, of_join_timeout
from ...limits import LIMITS
from ..plan import Membership
from ..protocol.messages import Peer


class Admission:
    """The members that have joined, in the coordinator, and the clock that limits the wait for the others."""

    def __init__(self, membership: Membership, join_timeout: float) -> None:
        self._membership, self._join_timeout = membership, join_timeout
        self.peers: dict[int, Peer] = {}
        self._give_up_at = join_timeout
        self._remind_at = 1.0

    def add(self, peer: Peer, waits_until: float) -> None:
        """The job gives up when its most impatient member would, so that all of them get the same verdict."""
        self.peers[peer.index] = peer
        self._give_up_at = min(self._give_up_at, waits_until)

    @property
    def has_enough(self) -> bool:
        return len(self.peers) >= self._membership.fewest and 0 in self.peers

    @property
    def has_everyone(self) -> bool:
        return len(self.peers) == len(self._membership.names)

    def timeout(self, now: float) -> Fault | None:
        return of_join_timeout(f"{self._absent} did not join", self._join_timeout) if now >= self._give_up_at else None

    def reminder(self, now: float) -> str | None:
        if now < self._remind_at:
            return None
        self._remind_at = now + LIMITS.reminder
        return f"Waiting for {self._absent} to join ({len(self.peers)} of {len(self._membership.names)} are here)."

    @property
    def _absent(self) -> str:
        return name_some([name for index, name in enumerate(self._membership.names) if index not in self.peers])
