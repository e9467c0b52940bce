"""Who sits where: the table that the coordinator sends to all ranks, and what each rank reads from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..placement import LOOPBACK, Placement
from .network import is_loopback
from .wire import Channel, Message


@dataclass(frozen=True, eq=False)
class Peer:
    """A member that has joined."""

    channel: Channel
    index: int
    host: str
    #: Its host's number, if a launcher gave one: two of torchrun's agents may share a machine and its name.
    node: int | None
    ranks: int
    folder: str
    #: The two ends of its connection. They are known to work, which a name is not: a pod may not resolve its own.
    own_address: str
    dialled_address: str
    #: What its way of starting ranks tells host 0's.
    offer: Message

    @property
    def site(self) -> tuple[str, int | None]:
        return self.host, self.node


def addresses_of(peers: Sequence[Peer]) -> dict[tuple[str, int | None], str]:
    """By site, the address at which the others reach it."""
    leader = next((peer.dialled_address for peer in peers if not is_loopback(peer.dialled_address)), LOOPBACK)
    return {peer.site: leader if is_loopback(peer.own_address) else peer.own_address for peer in peers}


def table(ranks: Sequence[tuple[Peer, int]]) -> Message:
    """``ranks`` has the member and the reserved port of each rank, in order."""
    peers = [peer for peer, _ in ranks]
    addresses = addresses_of(peers)
    folders = {peer.site: peer.folder for peer in reversed(peers)}
    numbers = {site: number for number, site in enumerate(addresses)}
    return {
        "hosts": [[site[0], address, folders[site]] for site, address in addresses.items()],
        "ranks": [[numbers[peer.site], port] for peer, port in ranks],
    }


def read(seats: Message, rank: int, found: Placement) -> tuple[Placement, list[tuple[str, int]], str]:
    """A rank's full placement, every rank's address and port, and its host's folder."""
    hosts, ranks = seats["hosts"], seats["ranks"]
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
