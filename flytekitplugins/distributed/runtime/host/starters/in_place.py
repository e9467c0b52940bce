"""A task process that an outer launcher has started as a rank starts nothing, and does the work itself."""

from concurrent.futures import Future

from ...protocol.messages import Start
from .starter import HostContext, Starter


class InPlaceStarter(Starter):
    """Wakes the thread that started the job, in the task process."""

    def __init__(self, host: HostContext, own_rank: "Future[HostContext]") -> None:
        super().__init__(host)
        self._own_rank = own_rank

    def briefing(self) -> list[bytes]:
        """The rank already has its work, which need not be picklable."""
        return []

    async def start(self, order: Start) -> None:
        self._own_rank.set_result(self.host)
