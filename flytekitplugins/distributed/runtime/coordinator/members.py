"""Keeps the coordinator's session with each member, so that a member can reconnect without leaving the job."""

from ...limits import LIMITS
from ..plan import Membership
from ..protocol import messages as m
from ..protocol.session import Connection, Liveness, Session
from .logic import Coordinator, Effect


class Members:
    """Holds the coordinator's session with each member. It does no I/O: the server passes in connections and time."""

    def __init__(self, coordinator: Coordinator, membership: Membership, liveness: Liveness) -> None:
        self._coordinator, self._count, self._liveness = coordinator, len(membership.names), liveness
        self._sessions: dict[int, Session] = {}
        self._tokens: dict[int, str] = {}
        #: The members that are disconnected, or whose delayed messages are still arriving after a reconnection.
        self.away: set[int] = set()
        #: The host indices that have been offered to new hosts, with the seconds for which each stays reserved.
        self._offers: dict[int, float] = {}

    @property
    def indices(self) -> list[int]:
        return list(self._sessions)

    def answer(self, attach: m.Attach | None) -> tuple[m.Counts, str | None]:
        """Returns the session's message counts for a connecting agent, and the reason to refuse the agent, if any."""
        if attach and self._tokens.get(attach.index) == attach.token:
            return self._sessions[attach.index].counts, None
        if attach and attach.is_resuming:
            refusal = "it no longer counts this host as a member"
        elif self._coordinator.is_finished:
            refusal = "its job has ended"
        elif attach and attach.index >= self._count:
            refusal = f"this is member {attach.index} of a job that has {self._count}"
        elif attach and attach.index in self._sessions:
            # A pod that replaces a killed one keeps retrying, and is admitted once the old pod counts as lost.
            refusal = f"another process is its member {attach.index}"
        else:
            refusal = None
        return m.Counts(), refusal

    def enrol(self) -> tuple[int | None, str | None]:
        """Reserves a free index for a new host. Returns the index, or else the reason why there is none."""
        if self._coordinator.is_finished:
            return None, "its job has ended"
        for index in range(1, self._count):
            if index not in self._sessions and index not in self._offers:
                self._offers[index] = LIMITS.offer
                return index, None
        return None, f"its job already has its {self._count} hosts"

    def attach(self, connection: Connection, attach: m.Attach) -> list[Effect]:
        """Begins or resumes the session of an agent that :meth:`answer` has just admitted."""
        self._tokens[attach.index] = attach.token
        self._offers.pop(attach.index, None)
        self._sessions.setdefault(attach.index, Session(self._liveness)).attach(connection, attach.counts)
        return self._update_presence(attach.index)

    def receive(self, index: int, connection: Connection, message: m.ToCoordinator) -> list[Effect]:
        if not self._is_current(index, connection) or not self._sessions[index].receive(message):
            return []
        if isinstance(message, m.Goodbye):
            return self._lose(index, "it left the job")
        return self._coordinator.receive(index, message) + self._update_presence(index)

    def detach(self, index: int, connection: Connection, why: str, *, is_final: bool = False) -> list[Effect]:
        if not self._is_current(index, connection):
            return []
        if is_final:
            return self._lose(index, why)
        self._sessions[index].detach(why)
        return self._update_presence(index)

    def send(self, index: int, body: bytes) -> None:
        if session := self._sessions.get(index):
            session.send(body)

    def tick(self, elapsed: float) -> list[Effect]:
        # An outer launcher kills all ranks soon after one has died, and the root cause must be found before that.
        is_urgent = not self._liveness.has_heartbeats and self._coordinator.is_failing
        self._offers = {index: left - elapsed for index, left in self._offers.items() if left > elapsed}
        effects = []
        for index, session in list(self._sessions.items()):
            if why := session.tick(elapsed, is_urgent=is_urgent):
                effects += self._lose(index, why)
        return effects + self._coordinator.tick(elapsed)

    def _is_current(self, index: int, connection: Connection) -> bool:
        return index in self._sessions and self._sessions[index].connection is connection

    def _update_presence(self, index: int) -> list[Effect]:
        if (is_away := not self._sessions[index].is_up_to_date) == (index in self.away):
            return []
        self.away ^= {index}
        return self._coordinator.set_away(index, is_away)

    def _lose(self, index: int, why: str) -> list[Effect]:
        self._sessions.pop(index).detach(why)
        del self._tokens[index]
        self.away.discard(index)
        return self._coordinator.lose(index, why)
