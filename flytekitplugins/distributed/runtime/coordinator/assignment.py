"""The rank assignment: the table of each rank's host, address and port that the coordinator sends to all ranks."""

from collections.abc import Iterable, Sequence

from ...clusters.network import is_loopback
from ...placement import LOOPBACK
from ..protocol.messages import Assignment, MpiHost, Peer, Run

#: Tells a host from the others. Under an outer launcher each rank is a member, so several members share one.
_HostKey = tuple[str, int | None]


def assign(run: Run, ranks: Sequence[tuple[Peer, int]]) -> Assignment:
    """``ranks`` has the member and the reserved port of each rank, in order."""
    peers = [peer for peer, _ in ranks]
    addresses = _addresses(peers)
    folders = {_key(peer): peer.folder for peer in first_member_of_each_host(peers)}
    positions = {key: position for position, key in enumerate(addresses)}
    numbers: dict[tuple[_HostKey, tuple[str, ...]], int] = {}
    views = {peer: (numbers.setdefault((_key(peer), peer.gpus), len(numbers)), len(peer.gpus)) for peer in peers}
    return Assignment(
        run=run,
        hosts=[(key[0], address, folders[key]) for key, address in addresses.items()],
        ranks=[(positions[_key(peer)], port) for peer, port in ranks],
        gpus=[views[peer] for peer in peers] if any(peer.gpus for peer in views) else [],
    )


def first_member_of_each_host(peers: Iterable[Peer]) -> list[Peer]:
    """These members' folders are the ones that each host's ranks share."""
    firsts: dict[_HostKey, Peer] = {}
    for peer in peers:
        firsts.setdefault(_key(peer), peer)
    return list(firsts.values())


def mpi_hosts(peers: Sequence[Peer]) -> tuple[MpiHost, ...]:
    addresses = _addresses(peers)
    return tuple(MpiHost(addresses[_key(peer)], peer.ranks, peer.mpi) for peer in peers if peer.mpi)


def _key(peer: Peer) -> _HostKey:
    return peer.host, peer.node


def _addresses(peers: Sequence[Peer]) -> dict[_HostKey, str]:
    """The address of each host. Host 0 sees only loopback for itself, so it gets the one that a peer has dialled."""
    host_0 = next((peer.dialled_address for peer in peers if not is_loopback(peer.dialled_address)), LOOPBACK)
    return {_key(peer): host_0 if is_loopback(peer.own_address) else peer.own_address for peer in peers}
