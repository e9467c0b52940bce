"""Records of a process's position in a job: its rank, its host and the master's address."""

from dataclasses import dataclass
from typing import Literal

DEFAULT_PORT = 55551
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class Placement:
    """A process's rank and hosts, as detected from its environment. Unknown values are ``None`` or empty."""

    platform: str
    #: How this process was started. "local": on its own, with no cluster. "host": as the only process on its host, so
    #: it has to start the host's ranks. "rank": as one rank, by an outer launcher such as torchrun.
    role: Literal["local", "host", "rank"]
    current_host: str
    hosts: tuple[str, ...] = ()
    network_interface_name: str | None = None
    node_rank: int | None = None
    nnodes: int | None = None
    #: With the role "host", the ranks and sizes count one process per host: rank == node_rank, world_size == nnodes.
    rank: int | None = None
    world_size: int | None = None
    local_rank: int | None = None
    local_world_size: int | None = None
    master_addr: str | None = None
    master_port: int = DEFAULT_PORT
    #: Whether the user or the platform chose ``master_port``. If so, it must not be replaced with a free port.
    port_is_given: bool = False
    #: Whether only rank 0 knows the master's address, so that ``clusters.complete`` has to broadcast it over MPI.
    needs_broadcast: bool = False
    #: Whether ``nnodes`` was read from ``WORLD_SIZE``, which may count ranks instead of hosts. If so, ``clusters.fit``
    #: compares it with the task's config and corrects it.
    nnodes_may_count_ranks: bool = False
    #: Whether this process, a Slurm step's only task on its node, also has torch's ``RANK`` variables. It could then be
    #: either a host's launcher or a rank, and ``clusters.choose_role`` decides which.
    may_be_rank: bool = False
    restart_count: int = 0
    #: The platform's id for the job, if it has one. All processes of the job have the same id.
    job_id: str | None = None
    instance_type: str | None = None
    #: The environment variables and files that detection relied on, one line each.
    evidence: tuple[str, ...] = ()
    #: Signs that an unsupported launcher has started several copies of this process.
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class RankPlace:
    """A running rank's numbers, hosts and master address. Unlike a detected ``Placement``, it has no unknown values."""

    platform: str
    current_host: str
    hosts: tuple[str, ...]
    #: The network interface for traffic between hosts, or ``None`` if the platform prescribes none.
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
    """Returns ``host:port``, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
