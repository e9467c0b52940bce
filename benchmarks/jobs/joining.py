"""Prints how long N simulated hosts take to join the real coordinator and be assigned: joining.py N.

Each host is a connection on loopback that does the real handshake and announces one rank.
"""

import asyncio
import secrets
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from flytekitplugins.distributed.config import Distributed
from flytekitplugins.distributed.monitor.history import History
from flytekitplugins.distributed.placement import LOOPBACK, Placement
from flytekitplugins.distributed.runtime.coordinator.server import CoordinatorServer
from flytekitplugins.distributed.runtime.host.uplink import dial
from flytekitplugins.distributed.runtime.plan import Member, Membership, Plan
from flytekitplugins.distributed.runtime.protocol import messages as m
from flytekitplugins.distributed.runtime.protocol.framing import Channel
from flytekitplugins.distributed.runtime.spec import JobSpec

KEY = secrets.token_bytes(32)
TIMEOUT = 120


class Assigned(History):
    def __init__(self) -> None:
        super().__init__()
        self.event = asyncio.Event()

    def started(self, attempt: int, hosts: Sequence[str]) -> None:
        super().started(attempt, hosts)
        self.event.set()


async def join(index: int, name: str, port: int) -> Channel:
    attach = m.Attach(index, name, m.Counts(), is_resuming=False)
    channel, _ = await dial(LOOPBACK, [port], KEY, attach, time.monotonic() + TIMEOUT)
    addresses = {"own_address": LOOPBACK, "dialled_address": LOOPBACK}
    channel.send(
        m.Join(m.Peer(index=index, host=name, node=None, ranks=1, folder=f"/tmp/{name}", **addresses), TIMEOUT)
    )
    while not isinstance(order := await channel.receive(m.ToAgent), m.Start):
        pass
    channel.send(m.FromRank(0, order.first_rank, m.Ready(1, order.world_size)))
    return channel


async def measure(count: int) -> float:
    names = tuple(f"host-{index}" for index in range(count))
    placement = Placement(platform="local", role="host", current_host=names[0])
    config = Distributed(nnodes=count, nproc_per_node=1)
    plan = Plan(config=config, placement=placement, members=(Member(0, names[0], 1),), membership=Membership(names))
    assigned = Assigned()
    job = JobSpec(plan=plan, work=print, name="joining", folder=Path())
    coordinator = CoordinatorServer(job, KEY, assigned, None, m.Invitation())
    port = coordinator.port

    began = time.perf_counter()
    channels = await asyncio.gather(*(join(index, name, port) for index, name in enumerate(names)))
    await assigned.event.wait()
    seconds = time.perf_counter() - began

    await coordinator.close()
    for channel in channels:
        channel.abort()
    return seconds


print(asyncio.run(asyncio.wait_for(measure(int(sys.argv[1])), TIMEOUT)))
