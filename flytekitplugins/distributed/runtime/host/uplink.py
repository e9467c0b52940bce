"""An agent's end of its session with the coordinator. It connects again whenever the connection breaks."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence

from ...concurrency import Changes, WatchedTasks, tick
from ...limits import LIMITS
from ..plan import Plan
from ..protocol import handshake
from ..protocol import messages as m
from ..protocol.framing import Channel, Closed, Garbled, encode
from ..protocol.session import Session
from .dialling import dial

_TICK_SECONDS = 0.25
_REDIAL_SECONDS = 0.1


class Uplink:
    """Lives on a task process's event loop. It gives messages to ``deliver``, and at most one reason to ``on_lost``."""

    def __init__(
        self,
        plan: Plan,
        key: bytes,
        index: int,
        tasks: WatchedTasks,
        deliver: Callable[[m.ToAgent], None],
        on_lost: Callable[[str], None],
    ) -> None:
        self._plan, self._key, self._index, self._tasks = plan, key, index, tasks
        self._deliver, self._on_lost = deliver, on_lost
        self._session, self._token = Session(plan.liveness), secrets.token_hex(16)
        self._channel: Channel | None = None
        self._connections = Changes()
        self._running: list[asyncio.Task[None]] = []
        self._invitation: m.Invitation | None = None

    async def connect(self, ports: Sequence[int], deadline: float) -> tuple[m.Invitation, str, str]:
        """Returns host 0's invitation, its address and this host's. Raises ``Closed`` at the deadline."""
        channel, welcome = await dial(self._plan.address, ports, self._key, self._request(is_resuming=False), deadline)
        # Later connections go to the same address, since a pod's name stops resolving while it is being deleted.
        self._address, self._port = channel.remote
        self._invitation = welcome.invitation
        self._attach(channel, welcome)
        self._running = [self._tasks.start(self._listen(channel)), self._tasks.start(self._keep_time())]
        return welcome.invitation, self._address, channel.local[0]

    async def await_connection(self) -> None:
        await self._connections.until(lambda: self._session.connection is not None)

    def send(self, message: m.ToCoordinator) -> None:
        self._session.send(encode(message))

    def close(self) -> None:
        self.send(m.Goodbye())
        while self._running:
            self._running.pop().cancel()
        if self._channel:
            self._channel.close()

    async def coordinator_answers(self) -> bool:
        """Whether the coordinator is still running the job. This works on any event loop, and after :meth:`close`."""
        deadline = time.monotonic() + LIMITS.probe
        try:
            channel, welcome = await dial(self._plan.address, self._plan.ports, self._key, None, deadline)
        except Closed:
            return False
        channel.abort()
        # A changed invitation means that host 0 was started again, so this is not the coordinator that we joined.
        return self._invitation in (None, welcome.invitation)

    def _request(self, *, is_resuming: bool) -> m.Attach:
        return m.Attach(self._index, self._token, self._session.counts, is_resuming)

    def _attach(self, channel: Channel, welcome: m.Welcome) -> None:
        handshake.keep_alive(channel, self._plan.liveness)
        self._channel = channel
        self._session.attach(channel, welcome.counts)
        self._connections.notify()

    async def _listen(self, channel: Channel) -> None:
        while True:
            try:
                if self._session.receive(message := await channel.receive(m.ToAgent)):
                    self._deliver(message)
            except Closed as error:
                self._session.detach(str(error))
                if isinstance(error, Garbled):
                    return self._lose(str(error))
                if isinstance(found := await self._reconnect(str(error)), str):
                    return self._lose(found)
                channel = found

    async def _reconnect(self, why: str) -> Channel | str:
        """Returns a new connection, or why there will be none. ``_keep_time`` limits how long this goes on."""
        limit = self._plan.liveness.reconnect_window / 2
        while True:
            introducing = handshake.introduce(self._address, self._port, self._key, self._request(is_resuming=True))
            try:
                channel, welcome = await asyncio.wait_for(introducing, limit)
            except (Closed, OSError, asyncio.TimeoutError) as error:
                # Rank 0's process has died, and the outer launcher is about to kill this one.
                if self._plan.in_place and isinstance(error, ConnectionRefusedError):
                    return why
                await asyncio.sleep(_REDIAL_SECONDS)
                continue
            if welcome.refusal:
                channel.abort()
                return f"{why}, and {welcome.refusal}"
            self._attach(channel, welcome)
            return channel

    async def _keep_time(self) -> None:
        while not (why := self._session.tick(await tick(_TICK_SECONDS))):
            pass
        self._session.detach(why)
        self._lose(why)

    def _lose(self, why: str) -> None:
        self.close()
        self._on_lost(why)
