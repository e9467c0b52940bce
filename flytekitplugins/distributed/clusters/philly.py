"""Detects Philly, where MPI starts the ranks and the master is the first port of rank 0's container."""

from dataclasses import replace

from ..placement import Placement
from . import mpi_launchers, shapes
from .variables import Env, port, quoted, text

_ADDRESS, _PORT = "PHILLY_CONTAINER_IP", "PHILLY_CONTAINER_PORT_RANGE_START"


def detect(env: Env) -> Placement | None:
    ranks = mpi_launchers.detect(env) if text(env, _ADDRESS) else None
    if not ranks:
        return None
    ranks = shapes.on_platform(ranks, "philly", *quoted(env, _ADDRESS, _PORT))
    if ranks.rank == 0:
        found = shapes.with_master(ranks, env, text(env, _ADDRESS), port(env, _PORT))
    else:
        found = replace(ranks, master_addr=text(env, "MASTER_ADDR"))
    preset = text(env, "MASTER_ADDR") and text(env, "MASTER_PORT")
    return replace(found, needs_broadcast=ranks.world_size != 1 and not preset)
