"""Finds the placement of a ``flyte-distributed run`` process, from its options or else by detecting the cluster."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from .. import clusters
from ..config import Distributed, node_range
from ..placement import DEFAULT_PORT, LOOPBACK, Placement

_C10D_PORT = 29400
_BY_HAND = ("node_rank", "master_addr", "rdzv_endpoint")


def find_placement(
    config: Distributed, options: Mapping[str, Any], typed: Collection[str], enrol: Callable[[str, int], int]
) -> Placement:
    """Returns this process's placement, from the rendezvous options if they were typed and otherwise by detection.

    ``typed`` names the options given on the command line. ``enrol(address, port)`` asks host 0 for this host's index.
    """
    if options["standalone"]:
        return clusters.local()
    nnodes = node_range(config) if options["nnodes"] else None
    given = [name for name in _BY_HAND if options[name] not in (None, "")]
    # Options that came from PET_* variables yield to detection, since the platform that set them gives more detail.
    if not set(given) & set(typed) and ((found := clusters.detect()).role != "local" or not given):
        found = replace(found, master_port=options["master_port"] or found.master_port)
        found = clusters.choose_role(found, *nnodes) if nnodes else found
        return clusters.complete(found) if found.role == "rank" else found
    return _by_hand(options, *nnodes or (1, 1), enrol)


def _by_hand(options: Mapping[str, Any], fewest: int, most: int, enrol: Callable[[str, int], int]) -> Placement:
    is_c10d = options["rdzv_backend"] == "c10d" and options["rdzv_endpoint"]
    node_rank = 0 if is_c10d else options["node_rank"] or 0
    if most == 1 and not node_rank:
        return clusters.local()
    address, port = _read_endpoint(options["rdzv_endpoint"]) if options["rdzv_endpoint"] else (None, None)
    address = address or options["master_addr"] or LOOPBACK
    port = port or (_C10D_PORT if is_c10d else options["master_port"] or DEFAULT_PORT)
    if is_c10d:
        node_rank = enrol(address, port)
    elif fewest != most or node_rank >= most:
        raise ValueError(
            "Hosts that you start by hand each need --nnodes N, --node-rank from 0 to N-1 and --master-addr, got "
            f"{options['nnodes']}, {node_rank} and {address}. With MIN:MAX, use --rdzv-backend c10d --rdzv-endpoint."
        )
    return Placement(
        platform="command line",
        role="host",
        current_host=f"{os.uname().nodename} (host {node_rank})",
        node_rank=node_rank,
        nnodes=most if fewest == most else None,
        master_addr=address,
        master_port=port,
    )


def _read_endpoint(endpoint: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(?:\[([^\]\s]+)\]|([^:\[\]\s]+))(?::([0-9]{1,5}))?", endpoint.strip())
    if not match or (match[3] and not 0 < int(match[3]) < 2**16):
        raise ValueError(
            f"--rdzv-endpoint must be HOST, HOST:PORT or [IPV6]:PORT with a port from 1 to 65535, got {endpoint!r}."
        )
    return match[1] or match[2], int(match[3]) if match[3] else None
