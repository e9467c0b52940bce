"""The control port on host 0: it accepts connections, and passes on those that prove to belong to the job."""

import asyncio
import resource
from collections.abc import Awaitable, Callable
from contextlib import suppress

from ...clusters.network import bind
from ...concurrency import WatchedTasks
from ...log import logger
from ..plan import Plan
from ..protocol import handshake
from ..protocol.framing import Channel, Closed
from ..protocol.messages import Answer

#: How many connections beyond the job's own may wait for their handshake.
_MOST_STRANGERS = 64
_MOST_STRANGERS_LOGGED = 5
_OTHER_OPEN_FILES = 256


class Listener:
    """Lives on the event loop of host 0's task process. ``serve`` owns a connection until it returns."""

    def __init__(
        self, plan: Plan, key: bytes, tasks: WatchedTasks, serve: Callable[[Channel, Answer], Awaitable[None]]
    ) -> None:
        self._key, self._tasks, self._serve = key, tasks, serve
        members = len(plan.membership.names)
        self._most_unproven = members + _MOST_STRANGERS
        _allow_open_files(members + self._most_unproven + _OTHER_OPEN_FILES)
        #: The connections that are in their handshake, oldest first.
        self._unproven: dict[Channel, None] = {}
        self._strangers = 0
        self._socket = bind(plan.ports, loopback=plan.loopback, purpose="the job's other hosts", listens=True)
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self._accepting = tasks.start(self._accept())

    async def close(self) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._socket.close()

    async def _accept(self) -> None:
        while True:
            try:
                connection, (address, *_) = await asyncio.get_running_loop().sock_accept(self._socket)
                channel = Channel(*await asyncio.open_connection(sock=connection))
            except OSError:  # The caller has hung up, or this process has no descriptor to spare just now.
                await asyncio.sleep(0.05)
                continue
            # Dropping the oldest means that idle connections cannot keep a member out.
            if len(self._unproven) >= self._most_unproven:
                del self._unproven[oldest := next(iter(self._unproven))]
                oldest.abort()
            self._unproven[channel] = None
            self._tasks.start(self._admit(channel, address))

    async def _admit(self, channel: Channel, address: str) -> None:
        try:
            answer = await handshake.challenge(channel, self._key)
            self._unproven.pop(channel, None)
            await self._serve(channel, answer)
        except Closed as error:
            self._strangers += 1
            if self._strangers <= _MOST_STRANGERS_LOGGED:
                logger.warning("Dropped a connection from %s: %s.", address.removeprefix("::ffff:"), error)
        finally:
            self._unproven.pop(channel, None)
            channel.close()


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
