"""Work that host 0's task process does for all ranks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any


class Service(ABC):
    """Answers the ranks' requests in host 0's task process. Its methods run on the event loop, and must not block."""

    @abstractmethod
    def request(self, request: Mapping[str, Any]) -> Future[Any]:
        """Answers ``RankClient.request()``. The future's result must be JSON; its exception reaches the rank."""

    @abstractmethod
    def restarting(self) -> None:
        """The ranks have failed, and new ones are about to start."""

    @abstractmethod
    def stopping(self) -> None:
        """A stop signal has come, and the grace period is running."""
