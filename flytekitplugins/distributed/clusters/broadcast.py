"""Broadcasts rank 0's address and port over MPI, when the environment does not give them."""

import json
import os
import socket
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..errors import ClusterError
from ..placement import LOOPBACK, Placement
from . import network
from .shapes import JOB_PORTS
from .variables import text

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

#: How many consecutive free ports a job needs, starting at the master port.
_PORTS_NEEDED = 16
_CONNECT_SECONDS = 5
_MESSAGE_BYTES = 4096


def complete(placement: Placement) -> Placement:
    """Returns the placement with the master's address and port filled in, over MPI if necessary.

    Every rank must call this, since it may be a collective.
    """
    if not placement.needs_broadcast:
        return placement
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # mpi4py raises RuntimeError when it finds no MPI library.
        if placement.platform == "sagemaker":
            return replace(placement, needs_broadcast=False)
        raise ClusterError(
            f"Rank {placement.rank} needs mpi4py to learn rank 0's address, and importing it failed: {error}. "
            "Run `pip install 'flytekitplugins-distributed[mpi]'`, or set MASTER_ADDR and MASTER_PORT for every rank."
        ) from error
    world = MPI.COMM_WORLD
    if (world.rank, world.size) != (placement.rank, placement.world_size):
        raise ClusterError(
            f"The launcher says that this is rank {placement.rank} of {placement.world_size}, but mpi4py says "
            f"{world.rank} of {world.size}. Install an mpi4py built for the MPI that started the job, or set "
            "MASTER_ADDR and MASTER_PORT for every rank."
        )
    names = _gather(world, placement.current_host)
    if placement.local_rank is None:
        name = placement.current_host
        placement = replace(placement, local_rank=names[: world.rank].count(name), local_world_size=names.count(name))
    address, port = _agree_on_master(world, placement, one_host=placement.local_world_size == world.size)
    return replace(
        placement,
        master_addr=address,
        master_port=port,
        needs_broadcast=False,
        evidence=(*placement.evidence, "rank 0 broadcast its address and port over MPI"),
    )


def _agree_on_master(world: "Intracomm", placement: Placement, *, one_host: bool) -> tuple[str, int]:
    """Returns the master's address and port: the first of rank 0's addresses that every host can connect to."""
    with ExitStack() as stack:
        offer = None
        if world.rank == 0:
            listener = stack.enter_context(_listen_on_free_ports(placement.master_port))
            probe_port = listener.getsockname()[1]
            if placement.master_addr or one_host:
                candidates = [placement.master_addr or LOOPBACK]
            else:
                interface = text(os.environ, "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
                candidates = network.outward_addresses(interface)[:32]
            offer = (candidates, probe_port, placement.master_port if placement.port_is_given else probe_port)
        candidates, probe_port, port = _broadcast(world, offer)
        if len(candidates) == 1:
            return candidates[0], port
        for address in candidates:
            if all(_gather(world, placement.local_rank != 0 or _connects(address, probe_port))):
                return address, port
    raise ClusterError(
        f"No address of rank 0's host ({', '.join(candidates) or 'it has only loopback'}) can be reached from every "
        f"host on port {probe_port}. Open the firewall between the hosts, or set MASTER_ADDR and MASTER_PORT."
    )


def _listen_on_free_ports(wanted: int) -> socket.socket:
    listen = partial(network.bind, loopback=False, purpose="the job", listens=True)
    first = wanted if wanted in JOB_PORTS else JOB_PORTS[os.getpid() % len(JOB_PORTS)]
    for port in range(first, first + 1000, _PORTS_NEEDED):
        with suppress(ClusterError):
            for following in range(port + 1, port + _PORTS_NEEDED):
                listen([following]).close()
            return listen([port])
    raise ClusterError(f"Rank 0 found no free ports from {first} to {first + 1000}. Set MASTER_ADDR and MASTER_PORT.")


def _connects(address: str, port: int) -> bool:
    try:
        socket.create_connection((address, port), timeout=_CONNECT_SECONDS).close()
    except OSError:
        return False
    return True


# Values cross MPI as JSON in fixed-size buffers, since mpi4py's bcast() and allgather() would unpickle network data.
def _broadcast(world: "Intracomm", value: object) -> Any:
    buffer = bytearray(json.dumps(value).encode().ljust(_MESSAGE_BYTES))
    world.Bcast(buffer, root=0)
    return json.loads(buffer)


def _gather(world: "Intracomm", value: str | bool) -> list[Any]:
    size = 320  # This many bytes hold the longest possible host name.
    received = bytearray(size * world.size)
    world.Allgather(json.dumps(value).encode().ljust(size), received)
    return [json.loads(received[start : start + size]) for start in range(0, len(received), size)]
