"""What the coordinator asks of the server around it, which owns the sockets and the threads."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..protocol.messages import Request, ToAgent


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
    """Put a rank's request to the job's service, and give the answer to ``Coordinator.reply``."""

    restart: int
    rank: int
    request: Request


@dataclass(frozen=True)
class Stopping:
    """The round has had its first stop signal."""

    #: Whether all ranks had returned, so that the job goes on to its result.
    is_late: bool


@dataclass(frozen=True)
class Restarting:
    """The ranks have failed, and new ones are about to start."""


Effect = Send | AskToStart | AskService | Stopping | Restarting
