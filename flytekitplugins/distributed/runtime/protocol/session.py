"""A reliable stream of messages between an agent and the coordinator, which survives reconnections.

Each end keeps what it has sent until the other end acknowledges it. When a connection breaks, the agent reconnects,
each end says how many messages it has received, and each resends the rest. So no message is lost or duplicated.
"""

from collections import deque
from dataclasses import dataclass
from typing import Protocol

from ...limits import LIMITS
from .framing import encode
from .messages import Counts, Heartbeat, Message


@dataclass(frozen=True)
class Liveness:
    """The timeouts after which an agent or the coordinator counts the other end of their session as lost."""

    host_timeout: float
    #: Whether missing heartbeats make a host count as lost. It is false if the task process is itself a rank, since the
    #: user's native code can then block the heartbeats.
    has_heartbeats: bool

    @property
    def heartbeat_interval(self) -> float:
        """The seconds between heartbeats. A broken connection may show only at a write, so they are frequent."""
        return min(LIMITS.heartbeat, self.host_timeout / 10)

    @property
    def reconnect_window(self) -> float:
        """The seconds that a host has to reconnect. A killed host also counts as lost only after this long."""
        return self.host_timeout / 3


class Connection(Protocol):
    """The interface that a ``Session`` needs from its underlying connection."""

    silence: float

    def send_bytes(self, body: bytes) -> None: ...
    def abort(self) -> None: ...


class Session:
    """One end of the message stream between an agent and the coordinator. The caller supplies sockets and time."""

    def __init__(self, liveness: Liveness) -> None:
        self._liveness = liveness
        self.connection: Connection | None = None
        self._unconfirmed: deque[bytes] = deque()
        self._confirmed = self._received = self._acknowledged = 0
        #: How many messages the other end had sent when the current connection was made.
        self._backlog_end = 0
        self._since_heartbeat = 0.0
        #: How many seconds the session has been disconnected, and why its last connection ended.
        self._outage, self._why_broken = 0.0, ""

    @property
    def counts(self) -> Counts:
        return Counts(self._confirmed + len(self._unconfirmed), self._received)

    @property
    def is_up_to_date(self) -> bool:
        """Whether the session is connected, and has received all messages that a broken connection had delayed."""
        return self.connection is not None and self._received >= self._backlog_end

    def attach(self, connection: Connection, other_end: Counts) -> None:
        # An old connection is still open if the other end noticed the break first and has reconnected.
        if self.connection:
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
        """Counts a received message. Returns whether the caller has to handle it, which is false for a heartbeat."""
        if isinstance(message, Heartbeat):
            self._confirm(message.received)
            return False
        self._received += 1
        return True

    def tick(self, elapsed: float, *, is_urgent: bool = False) -> str | None:
        """Advances the timers and sends a heartbeat if one is due. Returns the reason if the other end is lost."""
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
