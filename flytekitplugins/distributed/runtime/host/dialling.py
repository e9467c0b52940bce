"""How an agent, in its task process, finds the coordinator when the job begins."""

import asyncio
import os
import socket
import time
from collections.abc import Sequence

from ...clusters.network import name_ports
from ...errors import ClusterError
from ...limits import LIMITS
from ...log import logger
from ..protocol import handshake
from ..protocol.framing import Channel, Closed
from ..protocol.messages import Attach, Enrol, Welcome

#: The coordinator usually has the first port, so each further one is first tried this many seconds later.
_STAGGER = 0.2


async def dial(
    address: str, ports: Sequence[int], key: bytes, attach: Attach | Enrol | None, deadline: float
) -> tuple[Channel, Welcome]:
    """Tries until the coordinator admits this agent. At ``deadline`` it raises ``Closed`` with the last obstacle.

    Each port is tried by itself, because another program on one of them may accept and then never answer.
    """
    #: By port, with whether something has answered there, which says more than a port that is closed.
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
