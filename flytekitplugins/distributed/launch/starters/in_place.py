"""A process that is already a rank starts nothing: the thread that called the task does the work."""

from concurrent.futures import Future

from ..messages import Start
from .base import Site, Starter


class InPlace(Starter):
    def __init__(self, site: Site, started: "Future[Site]") -> None:
        super().__init__(site)
        self._started = started

    async def start(self, order: Start) -> None:
        self._started.set_result(self.site)
