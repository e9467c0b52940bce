"""Assigns node ranks to hosts that all run the same command line, as torchrun's c10d rendezvous does."""

import asyncio
import socket
import time

from ...diagnosis.faults import of_join_timeout
from ...errors import ClusterError
from ...placement import host_port
from ..protocol.framing import Closed
from ..protocol.key import ADVICE, secret_in_home, shared_key
from ..protocol.messages import Enrol
from .uplink import dial

#: The bound socket that marks this process as host 0. It is kept here so that it stays open.
_claims: list[socket.socket] = []


def enrol(
    address: str, port: int, name: str, identity: str, timeout: float, is_host_0: bool | None, has_logins: bool
) -> int:
    """Returns this host's node rank: 0 if it owns ``address``, or else a free one that host 0 assigns.

    ``name`` and ``identity`` identify the job. ``is_host_0`` overrides the detection, which fails if host 0 is behind a
    service or NAT and so does not own the address.
    """
    if _claim(address, port) if is_host_0 is None else is_host_0:
        return 0

    async def ask() -> int | None:
        key, deadline = shared_key(name, identity, secret_in_home if has_logins else None), time.monotonic() + timeout
        channel, welcome = await dial(address, [port], key, Enrol(), deadline)
        channel.abort()
        return welcome.index

    try:
        index = asyncio.run(ask())
    except Closed as obstacle:
        what = f"Host 0 could not be reached at {host_port(address, port)} ({obstacle})"
        raise ClusterError(
            f"{of_join_timeout(what, timeout).summary} {ADVICE if has_logins else ''}".rstrip()
        ) from None
    assert index
    return index


def _claim(address: str, port: int) -> bool:
    """Tries to become host 0 by binding to its address and port, and returns whether that worked.

    Only one process, on the machine that owns the address, can succeed. The socket is UDP, which leaves the TCP port
    free for the coordinator.
    """
    try:
        family, kind, _, _, target = socket.getaddrinfo(address, port, type=socket.SOCK_DGRAM)[0]
        claim = socket.socket(family, kind)
    except (OSError, UnicodeError):
        return False
    try:
        claim.bind(target)
    except OSError:
        claim.close()
        return False
    _claims.append(claim)
    return True
