"""Work that the task processes do for the ranks. It outlives a rank's crash, and can go on while the ranks train."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import DistributedError
from .protocol.messages import Reply


@dataclass(frozen=True)
class Host:
    """One of the job's hosts, as the service in host 0's task process reaches it."""

    name: str
    #: Puts its keyword arguments to that host's ``HostService``. It raises a ``ClusterError`` if the host is lost.
    ask: Callable[..., Awaitable[Any]]


class Service(ABC):
    """Answers the ranks' requests in host 0's task process. Its methods run on the event loop, and must not block."""

    @abstractmethod
    async def answer(self, request: Mapping[str, Any], hosts: Callable[[], Sequence[Host]]) -> Any:
        """Answers ``RankClient.request()`` with JSON or an exception. It is cancelled if the ranks fail meanwhile.

        ``hosts`` gives the hosts of the ranks that are running, in order.
        """

    @abstractmethod
    def restarting(self) -> None:
        """The ranks have failed, and new ones are about to start."""

    @abstractmethod
    def stopping(self) -> None:
        """A stop signal has come, and the grace period is running."""

    @abstractmethod
    async def drain(self, cause: str) -> None:
        """The job has failed. Its hosts stay until this returns, or until a stop signal's grace period is over."""

    @abstractmethod
    async def drain_host(self, name: str) -> None:
        """A host is leaving an elastic job. It stays until this returns, or until its grace period is over."""

    @abstractmethod
    async def outlook(self, limit: float) -> str:
        """Says within ``limit`` seconds where another attempt would resume. Without host 0, a host asks its own."""


class HostService(ABC):
    """Does one host's part of the service's work, on the event loop of that host's task process."""

    @abstractmethod
    async def answer(self, request: Mapping[str, Any], folder: Path) -> Any:
        """Answers ``Host.ask()`` with JSON or an exception. ``folder`` is the one that the host's ranks share."""


async def reply_to(request_id: int, answer: Awaitable[Any]) -> Reply:
    try:
        return Reply(request_id, await answer)
    except DistributedError as error:
        return Reply(request_id, error=str(error), retryable=error.retryable)
    except Exception:
        return Reply(request_id, error=f"A task process failed to answer a request:\n{traceback.format_exc()}")
