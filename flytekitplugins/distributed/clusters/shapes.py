"""The three shapes of a ``Placement``, with the rules that every platform shares."""

import socket
import zlib
from collections.abc import Sequence
from dataclasses import replace

from ..placement import DEFAULT_PORT, LOOPBACK, Placement
from .variables import Env, port, quoted, text

#: Below Kubernetes' node ports and the ephemeral ports, which outgoing connections take at random.
JOB_PORTS = range(15000, 29000)


def local(*evidence: str) -> Placement:
    """One rank on this machine."""
    return Placement(
        platform="local",
        role="local",
        current_host="localhost",
        hosts=("localhost",),
        node_rank=0,
        nnodes=1,
        rank=0,
        world_size=1,
        local_rank=0,
        local_world_size=1,
        master_addr=LOOPBACK,
        evidence=evidence,
    )


def host(
    platform: str,
    *,
    node_rank: int | None,
    nnodes: int | None,
    hosts: Sequence[str] = (),
    evidence: tuple[str, ...],
) -> Placement:
    """One process per host."""
    return Placement(
        platform=platform,
        role="host",
        current_host=hosts[node_rank] if hosts and node_rank is not None else socket.gethostname(),
        hosts=tuple(hosts),
        node_rank=node_rank,
        nnodes=nnodes,
        rank=None if nnodes is None else node_rank,
        world_size=nnodes,
        local_rank=0,
        local_world_size=1,
        evidence=evidence,
    )


def rank(
    platform: str,
    world: tuple[int, int],
    on_host: tuple[int, int] | None,
    *,
    current_host: str | None = None,
    evidence: tuple[str, ...],
) -> Placement:
    """A process that is already a rank. ``world`` and ``on_host`` are (index, count)."""
    name = current_host or socket.gethostname()
    if world[1] == 1:
        on_host = world
    one_host = on_host is not None and on_host[1] == world[1]
    return Placement(
        platform=platform,
        role="rank",
        current_host=name,
        hosts=(name,) if one_host else (),
        node_rank=0 if one_host else None,
        nnodes=1 if one_host else None,
        rank=world[0],
        world_size=world[1],
        local_rank=on_host[0] if on_host else None,
        local_world_size=on_host[1] if on_host else None,
        evidence=evidence,
    )


def with_master(
    placement: Placement,
    env: Env,
    address: str | None,
    given_port: int | None = None,
    *,
    job_id: str | None = None,
) -> Placement:
    """Set the rendezvous. ``MASTER_ADDR`` and ``MASTER_PORT`` win over what the platform says."""
    job_id = job_id or placement.job_id
    given_port = port(env, "MASTER_PORT") or given_port
    derived = JOB_PORTS[zlib.crc32(job_id.encode(errors="replace")) % len(JOB_PORTS)] if job_id else DEFAULT_PORT
    return replace(
        placement,
        master_addr=text(env, "MASTER_ADDR") or address or (LOOPBACK if placement.nnodes == 1 else None),
        master_port=given_port or derived,
        port_is_given=given_port is not None,
        job_id=job_id,
        evidence=tuple(dict.fromkeys(placement.evidence + quoted(env, "MASTER_ADDR", "MASTER_PORT"))),
    )


def on_platform(ranks: Placement, platform: str, *evidence: str) -> Placement:
    """Name the platform on which a launcher started these ranks."""
    return replace(ranks, platform=platform, evidence=ranks.evidence + evidence)
