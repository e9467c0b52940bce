"""What the coordinator asks of the server around it, which owns the sockets and the threads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..protocol.messages import Peer, Reply, ServiceRequest, ToAgent


@dataclass(frozen=True)
class Send:
    """Send a message to the members with these indices."""

    to: Sequence[int]
    message: ToAgent


@dataclass(frozen=True)
class AskToStart:
    """Call the job's ``may_start``, and give the answer to ``Coordinator.hear_whether_to_start``."""

    has_everyone: bool


@dataclass(frozen=True)
class AskService:
    """Put a rank's request to the checkpoint service, and give the answer to ``Coordinator.reply``."""

    restart: int
    rank: int
    request: ServiceRequest
    #: By rank, the member that runs it.
    peers: Mapping[int, Peer]


@dataclass(frozen=True)
class HostReplied:
    """A host has answered a request of the checkpoint service."""

    reply: Reply


@dataclass(frozen=True)
class Stopping:
    """The round, or the job after its verdict, has had its first stop signal."""

    #: Whether all ranks had returned, so that the job goes on to its result.
    is_late: bool


@dataclass(frozen=True)
class Restarting:
    """The ranks have failed, and new ones are about to start."""


@dataclass(frozen=True)
class Departing:
    """A member has been dismissed. Call ``Coordinator.let_go`` once the checkpoint service needs nothing more of it."""

    peer: Peer


Effect = Send | AskToStart | AskService | HostReplied | Stopping | Restarting | Departing
