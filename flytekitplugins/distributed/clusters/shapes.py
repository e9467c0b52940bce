"""Builds a ``Placement`` for each of the three roles (local, host and rank), by rules that all platforms share."""

import socket
import zlib
from collections.abc import Sequence
from dataclasses import replace

from ..placement import DEFAULT_PORT, LOOPBACK, Placement
from .variables import Env, port, quoted, text

#: The range from which a job's master port is picked. It lies below Kubernetes' node ports and the ephemeral ports.
JOB_PORTS = range(15000, 29000)


def local(*evidence: str) -> Placement:
    """Returns the placement of a process that runs alone, outside any cluster."""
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
    """Returns the placement of a host's only process, which will start that host's ranks."""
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
    """Returns the placement of a process that a launcher started as a rank.

    ``world`` is (rank, world size), and ``on_host`` is (local rank, local world size) if known.
    """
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
    """Returns the placement with its master address and port. ``MASTER_ADDR`` and ``MASTER_PORT`` take precedence."""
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
    """Returns a rank's placement, labelled with the platform on which its launcher ran."""
    return replace(ranks, platform=platform, evidence=ranks.evidence + evidence)
