"""Where a process stands in a job, as far as its environment tells."""

from dataclasses import dataclass
from typing import Literal

DEFAULT_PORT = 55551
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class Placement:
    """What detection found. A value that the environment does not tell is ``None``, and ``hosts`` is empty."""

    platform: str
    #: "local": nobody started peers. "host": one process per host, which starts its ranks. "rank": already a rank.
    role: Literal["local", "host", "rank"]
    current_host: str
    hosts: tuple[str, ...] = ()
    network_interface_name: str | None = None
    node_rank: int | None = None
    nnodes: int | None = None
    #: With the role "host" these four describe the one process: rank == node_rank and world_size == nnodes.
    rank: int | None = None
    world_size: int | None = None
    local_rank: int | None = None
    local_world_size: int | None = None
    master_addr: str | None = None
    master_port: int = DEFAULT_PORT
    #: The user or the platform chose ``master_port``, so a broadcast must not replace it with a free one.
    port_is_given: bool = False
    #: Only rank 0 knows the master for certain; ``clusters.complete`` asks it over MPI.
    needs_broadcast: bool = False
    #: ``nnodes`` was read from a ``WORLD_SIZE``, which may count processes; ``clusters.fit`` settles it.
    nnodes_may_count_ranks: bool = False
    #: The role is "host", but torch's variables also number this process as a rank; ``choose_role`` settles it.
    may_be_rank: bool = False
    restart_count: int = 0
    #: The same on every process of the job and different between jobs, where the platform gives one.
    job_id: str | None = None
    instance_type: str | None = None
    #: The variables and files that decided, one line each.
    evidence: tuple[str, ...] = ()
    #: Signs that a launcher which detection does not understand has started several copies of this process.
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class RankPlace:
    """Where a running rank stands in its job. Unlike a detected ``Placement``, it is complete."""

    platform: str
    current_host: str
    hosts: tuple[str, ...]
    #: ``None`` means that the platform prescribes no interface.
    network_interface_name: str | None
    node_rank: int
    nnodes: int
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    master_addr: str
    master_port: int
    restart_count: int


def host_port(host: str, port: int) -> str:
    """Join an address and a port, with an IPv6 literal in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
