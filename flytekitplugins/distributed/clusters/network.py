"""Finds this host's network interfaces and free ports, and sets the network defaults of NCCL, gloo and EFA."""

import ipaddress
import socket
from collections.abc import Sequence

from ..errors import ClusterError
from ..placement import LOOPBACK, Placement
from .variables import Env, text

INTERFACE_VARIABLES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")
_RDMA_TYPES = {"ml.p4d.24xlarge", "ml.p4de.24xlarge", "ml.trn1.32xlarge", "ml.p6e-gb200.36xlarge"}
# The instance types on which AWS's own launchers set FI_PROVIDER=efa. On newer types, libfabric chooses EFA itself.
_EFA_TYPES = _RDMA_TYPES | {
    "ml.g4dn.8xlarge",
    "ml.g4dn.12xlarge",
    "ml.g5.48xlarge",
    "ml.p3dn.24xlarge",
    "ml.p5.48xlarge",
}


def defaults(placement: Placement, env: Env) -> dict[str, str]:
    """Returns the network variables to add to the ranks' environment, leaving out those that the user has set."""
    wanted: dict[str, str] = {}
    # gloo raises on an interface that does not exist, and SageMaker's local mode names one.
    if (interface := placement.network_interface_name) and interface in (name for _, name in socket.if_nameindex()):
        wanted.update(dict.fromkeys(INTERFACE_VARIABLES, interface))
    if placement.instance_type in _EFA_TYPES:
        wanted["FI_PROVIDER"] = "efa"
    if placement.instance_type in _RDMA_TYPES:
        wanted["FI_EFA_USE_DEVICE_RDMA"] = "1"
    if (text(env, "FLYTE_DISTRIBUTED_LEGACY_EFA") or "").lower() in ("1", "true"):
        wanted.update(NCCL_PROTO="simple", RDMAV_FORK_SAFE="1")
    return {name: value for name, value in wanted.items() if not is_set(env, name)}


def is_set(env: Env, name: str) -> bool:
    """Returns whether the user has set a variable.

    An empty NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME counts as unset, since job templates leave them empty when they
    have no value.
    """
    return bool(text(env, name)) if name in INTERFACE_VARIABLES else name in env


def addresses() -> dict[str, str]:
    """Maps each IP address of this host to its interface, with the IPv4 addresses first."""
    import psutil

    interfaces = psutil.net_if_addrs()
    return {
        entry.address.partition("%")[0]: name
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, entries in interfaces.items()
        for entry in entries
        if entry.family == family
    }


def interface_of(address: str) -> str | None:
    """Returns the name of the local interface that has an IP address, or ``None``."""
    try:
        parsed = ipaddress.ip_address(address.partition("%")[0])
    except ValueError:
        return None
    parsed = getattr(parsed, "ipv4_mapped", None) or parsed
    held = addresses()
    # The loopback interface serves all of 127.0.0.0/8, but lists only 127.0.0.1.
    return held.get(str(parsed)) or (held.get("127.0.0.1") if parsed.is_loopback else None)


def outward_addresses(preferred_interface: str | None = None) -> list[str]:
    """Returns the addresses at which other hosts may reach this host, those of the preferred interface first."""
    held = addresses()
    usable = [a for a in held if not ((parsed := ipaddress.ip_address(a)).is_loopback or parsed.is_link_local)]
    return sorted(usable, key=lambda address: held[address] != preferred_interface)


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def bind(ports: Sequence[int], *, loopback: bool, purpose: str, listens: bool = False) -> socket.socket:
    """Returns a socket that is bound to the first free one of ``ports``. Port 0 lets the system choose."""
    dual = not loopback and socket.has_dualstack_ipv6()
    for port in ports:
        bound = socket.socket(socket.AF_INET6 if dual else socket.AF_INET)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if dual:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        try:
            bound.bind((LOOPBACK if loopback else "", port))
            if listens:
                bound.listen(socket.SOMAXCONN)
        except (OSError, OverflowError) as error:
            bound.close()
            reason = getattr(error, "strerror", error)
        else:
            return bound
    raise ClusterError(
        f"Cannot listen on {name_ports(ports)} for {purpose}: {reason}. End the process that holds it, or set "
        "MASTER_PORT to a free port on every host."
    )


def name_ports(ports: Sequence[int]) -> str:
    return f"port {ports[0]}" if len(ports) == 1 else f"ports {ports[0]}-{ports[-1]}"
