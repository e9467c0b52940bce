"""The stream of messages between an agent and the coordinator, which goes on when its connection is replaced.

Each end keeps what it has sent until the other end confirms it. When a connection breaks, the agent makes a new one,
each end says how many messages it has received, and each sends the rest again. So none is lost or doubled.
"""

from collections import deque
from dataclasses import dataclass
from typing import Protocol

from ...limits import LIMITS
from .framing import encode
from .messages import Counts, Heartbeat, Message


@dataclass(frozen=True)
class Liveness:
    """The rules, the same in every task process, by which one end of a session gives up on the other."""

    host_timeout: float
    #: False for processes that are themselves ranks, because a native call can keep them from sending anything.
    has_heartbeats: bool

    @property
    def heartbeat_interval(self) -> float:
        """An end may learn of a broken connection only when it next writes, so this is well within the window."""
        return min(LIMITS.heartbeat, self.host_timeout / 10)

    @property
    def reconnect_window(self) -> float:
        """A killed process looks like a broken connection, so a killed host counts as lost only after this long."""
        return self.host_timeout / 3


class Connection(Protocol):
    """What a session needs of the connection that carries it."""

    silence: float

    def send_bytes(self, body: bytes) -> None: ...
    def abort(self) -> None: ...


class Session:
    """One end of the stream, in a task process. It has no socket or clock of its own."""

    def __init__(self, liveness: Liveness) -> None:
        self._liveness = liveness
        self.connection: Connection | None = None
        self._unconfirmed: deque[bytes] = deque()
        self._confirmed = self._received = self._acknowledged = 0
        #: How many messages the other end had sent when the connection was made.
        self._backlog_end = 0
        self._since_heartbeat = 0.0
        #: For how many seconds there has been no connection, and why the last one ended.
        self._outage, self._why_broken = 0.0, ""

    @property
    def counts(self) -> Counts:
        return Counts(self._confirmed + len(self._unconfirmed), self._received)

    @property
    def is_up_to_date(self) -> bool:
        """False from the break of a connection until the messages which that has held up have arrived."""
        return self.connection is not None and self._received >= self._backlog_end

    def attach(self, connection: Connection, other_end: Counts) -> None:
        if self.connection:  # The other end has noticed the break first.
            self.connection.abort()
        self.connection, self._backlog_end, self._outage = connection, other_end.sent, 0
        self._confirm(other_end.received)
        for body in self._unconfirmed:
            connection.send_bytes(body)

    def detach(self, why: str) -> None:
        if self.connection:
            self.connection.abort()
            self.connection, self._why_broken = None, why

    def send(self, body: bytes) -> None:
        self._unconfirmed.append(body)
        if self.connection:
            self.connection.send_bytes(body)

    def receive(self, message: Message) -> bool:
        """Takes note of a message from the current connection. Returns whether it is more than a heartbeat."""
        if isinstance(message, Heartbeat):
            self._confirm(message.received)
            return False
        self._received += 1
        return True

    def tick(self, elapsed: float, *, is_urgent: bool = False) -> str | None:
        """Sends a heartbeat when one is due. Returns why the other end counts as lost, once it does."""
        liveness = self._liveness
        if self.connection is None:
            self._outage += elapsed
            window = LIMITS.urgent_reconnect if is_urgent else liveness.reconnect_window
            return self._why_broken if self._outage > window else None
        self._since_heartbeat += elapsed
        is_needed = liveness.has_heartbeats or self._received > self._acknowledged
        if is_needed and self._since_heartbeat >= liveness.heartbeat_interval:
            self._since_heartbeat, self._acknowledged = 0, self._received
            self.connection.send_bytes(encode(Heartbeat(self._received)))
        self.connection.silence += elapsed
        if liveness.has_heartbeats and self.connection.silence > liveness.host_timeout + liveness.heartbeat_interval:
            return f"no heartbeat for {liveness.host_timeout:g} s (it is frozen, or the link to it is cut)"
        return None

    def _confirm(self, count: int) -> None:
        while self._confirmed < count and self._unconfirmed:
            self._unconfirmed.popleft()
            self._confirmed += 1
