"""Who sits where: the table that the coordinator sends to all ranks, and what each rank reads from it."""

from collections.abc import Sequence
from dataclasses import replace

from ...placement import LOOPBACK, Placement
from ..protocol.handshake import is_loopback
from ..protocol.messages import Assignment, MpiHost, Peer

#: Tells a host from the others. Under an outer launcher each rank is a member, so several members share one.
_HostKey = tuple[str, int | None]


def assign(ranks: Sequence[tuple[Peer, int]]) -> Assignment:
    """``ranks`` has the member and the reserved port of each rank, in order."""
    peers = [peer for peer, _ in ranks]
    addresses = _addresses(peers)
    folders = {_key(peer): peer.folder for peer in reversed(peers)}
    positions = {key: position for position, key in enumerate(addresses)}
    return Assignment(
        hosts=[(key[0], address, folders[key]) for key, address in addresses.items()],
        ranks=[(positions[_key(peer)], port) for peer, port in ranks],
    )


def mpi_hosts(peers: Sequence[Peer]) -> tuple[MpiHost, ...]:
    addresses = _addresses(peers)
    return tuple(MpiHost(addresses[_key(peer)], peer.ranks, peer.mpi) for peer in peers if peer.mpi)


def _key(peer: Peer) -> _HostKey:
    return peer.host, peer.node


def _addresses(peers: Sequence[Peer]) -> dict[_HostKey, str]:
    """The address at which the others reach each host. Host 0 dials itself on loopback, so its peers know its own."""
    host_0 = next((peer.dialled_address for peer in peers if not is_loopback(peer.dialled_address)), LOOPBACK)
    return {_key(peer): host_0 if is_loopback(peer.own_address) else peer.own_address for peer in peers}


def read(assignment: Assignment, rank: int, found: Placement) -> tuple[Placement, list[tuple[str, int]], str]:
    """A rank's full placement, every rank's address and port, and its host's folder."""
    hosts, ranks = assignment.hosts, assignment.ranks
    node = ranks[rank][0]
    neighbours = [number for number, (host, _) in enumerate(ranks) if host == node]
    addresses = [(hosts[host][1], port) for host, port in ranks]
    place = replace(
        found,
        role="rank",
        current_host=hosts[node][0],
        hosts=tuple(name for name, _, _ in hosts),
        node_rank=node,
        nnodes=len(hosts),
        rank=rank,
        world_size=len(ranks),
        local_rank=neighbours.index(rank),
        local_world_size=len(neighbours),
        master_addr=(found.role == "rank" and found.master_addr) or addresses[0][0],
        master_port=addresses[0][1],
    )
    return place, addresses, hosts[node][2]


def variables(place: Placement, max_restarts: int) -> dict[str, str]:
    """Everything that torchrun sets, and the two that Lightning and DeepSpeed add."""
    values = {
        "RANK": place.rank,
        "WORLD_SIZE": place.world_size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.local_world_size,
        "GROUP_RANK": place.node_rank,
        "GROUP_WORLD_SIZE": place.nnodes,
        "ROLE_NAME": "default",
        "ROLE_RANK": place.rank,
        "ROLE_WORLD_SIZE": place.world_size,
        "MASTER_ADDR": place.master_addr,
        "MASTER_PORT": place.master_port,
        "TORCHELASTIC_RESTART_COUNT": place.restart_count,
        "TORCHELASTIC_MAX_RESTARTS": max_restarts,
        "TORCHELASTIC_RUN_ID": place.job_id or "none",
        # The store is rank 0's, and new in every attempt: gloo fails on the keys that an earlier one left.
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "NODE_RANK": place.node_rank,
        "LOCAL_SIZE": place.local_world_size,
    }
    return {name: str(value) for name, value in values.items()}
