"""The rank assignment: the table of each rank's host, address and port that the coordinator sends to all ranks."""

from collections.abc import Iterable, Sequence

from ...clusters.network import is_loopback
from ...placement import LOOPBACK
from ..protocol.messages import Assignment, MpiHost, Peer, Run

#: Identifies a host by its name and node rank. Under an outer launcher, several members can have the same key.
_HostKey = tuple[str, int | None]


def assign(run: Run, ranks: Sequence[tuple[Peer, int]]) -> Assignment:
    """Builds the rank assignment from each rank's member and reserved port, given in rank order."""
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
    """Returns the first member on each host. All ranks of a host share that member's folder."""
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
    """Returns each host's address. Host 0 knows itself as loopback, so it gets the address that a peer used for it."""
    host_0 = next((peer.dialled_address for peer in peers if not is_loopback(peer.dialled_address)), LOOPBACK)
    return {_key(peer): host_0 if is_loopback(peer.own_address) else peer.own_address for peer in peers}
