"""A process that is already a rank starts nothing: the thread that called the task does the work."""

from concurrent.futures import Future

from ...protocol.messages import Start
from .starter import HostContext, Starter


class InPlaceStarter(Starter):
    def __init__(self, host: HostContext, started: "Future[HostContext]") -> None:
        super().__init__(host)
        self._started = started

    async def start(self, order: Start) -> None:
        self._started.set_result(self.host)
