"""The agent's connection to the coordinator on host 0, which it restores whenever it breaks."""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import Callable, Sequence

from ...clusters.network import name_ports
from ...concurrency import Changes, WatchedTasks, tick
from ...errors import ClusterError
from ...limits import LIMITS
from ...log import logger
from ..plan import Plan
from ..protocol import handshake
from ..protocol import messages as m
from ..protocol.framing import Channel, Closed, Garbled, encode
from ..protocol.messages import Attach, Enrol, Welcome
from ..protocol.session import Session

#: The delay in seconds before each further port is first tried. The coordinator is usually on the first port.
_STAGGER = 0.2

_TICK_SECONDS = 0.25
_REDIAL_SECONDS = 0.1


class Uplink:
    """Keeps an agent connected to the coordinator. Messages go to ``deliver``, and a final loss to ``on_lost``."""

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
        """Connects to the coordinator, and returns its invitation, host 0's address and this host's address.

        Raises ``Closed`` at the deadline.
        """
        channel, welcome = await dial(self._plan.address, ports, self._key, self._request(is_resuming=False), deadline)
        # Reconnect by IP address, since a pod's name stops resolving while the pod is being deleted.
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
        """Returns whether the coordinator still runs the job. It works on any event loop, even after :meth:`close`."""
        deadline = time.monotonic() + LIMITS.probe
        try:
            channel, welcome = await dial(self._plan.address, self._plan.ports, self._key, None, deadline)
        except Closed:
            return False
        channel.abort()
        # If the handshake's invitation differs from the first one, host 0 has been restarted, and the coordinator that
        # this host joined is gone.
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
        """Reconnects to the coordinator. Returns the connection, or why it failed. ``_keep_time`` sets the timeout."""
        limit = self._plan.liveness.reconnect_window / 2
        while True:
            introducing = handshake.introduce(self._address, self._port, self._key, self._request(is_resuming=True))
            try:
                channel, welcome = await asyncio.wait_for(introducing, limit)
            except (Closed, OSError, asyncio.TimeoutError) as error:
                # A refused connection means that rank 0 has died, and the outer launcher will soon kill this rank.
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


async def dial(
    address: str, ports: Sequence[int], key: bytes, attach: Attach | Enrol | None, deadline: float
) -> tuple[Channel, Welcome]:
    """Connects to the coordinator, retrying until it admits this agent. At ``deadline`` it raises ``Closed``.

    The ports are tried concurrently, because another program on one of them may accept and then never answer.
    """
    #: For each port, whether something answered there, and the last error. The error of a port that answered is more
    #: informative, so it is the one reported.
    obstacles = {ports[0]: (False, "no answer")}

    async def keep_trying(port: int, pause: float) -> tuple[Channel, Welcome]:
        while True:
            await asyncio.sleep(pause)
            pause = min(2 * pause + 0.05, 0.5)
            try:
                channel, welcome = await asyncio.wait_for(
                    handshake.introduce(address, port, key, attach), LIMITS.handshake
                )
            except UnicodeError:
                raise ClusterError(
                    f"Host 0's address, {address!r}, is neither a host name nor an IP address. Correct MASTER_ADDR or "
                    "--master-addr."
                ) from None
            except (Closed, OSError, asyncio.TimeoutError) as error:
                obstacles[port] = isinstance(error, Closed), _describe(error, port, ports)
                continue
            if welcome.refusal is None:
                return channel, welcome
            channel.abort()
            obstacles[port] = True, welcome.refusal

    def obstacle() -> str:
        return max(obstacles.values(), key=lambda each: each[0])[1]

    tries = [asyncio.create_task(keep_trying(port, _STAGGER * turn)) for turn, port in enumerate(ports)]
    try:
        pause = 1.0
        while (left := deadline - time.monotonic()) > 0:
            done, _ = await asyncio.wait(tries, timeout=min(left, pause), return_when=asyncio.FIRST_COMPLETED)
            if done:
                return done.pop().result()
            if left > pause and attach:
                logger.info("Waiting for %s (%s).", address, obstacle())
            pause = LIMITS.reminder
        raise Closed(obstacle())
    finally:
        for task in tries:
            task.cancel()


def _describe(error: Exception, port: int, ports: Sequence[int]) -> str:
    if isinstance(error, socket.gaierror):
        return "its name does not resolve"
    if isinstance(error, Closed):
        return f"what listens on port {port} does not belong to this job"
    number = getattr(error, "errno", None)
    return f"{name_ports(ports)}: {os.strerror(number) if number else 'no answer'}"
