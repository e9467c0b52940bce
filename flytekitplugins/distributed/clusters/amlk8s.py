"""Detects AMLK8S (ITP), where MPI starts the ranks and a shell file holds the master's address."""

import re
from dataclasses import replace
from pathlib import Path

from ..errors import ClusterError
from ..placement import LOOPBACK, Placement
from . import mpi_launchers, shapes
from .variables import Env, number, quoted, text

INIT_ENV = Path("/dlts-runtime/env/init.env")
_MARKERS = ("AMLK8S_NUM_WORKER", "AZ_CMK8S_JOB_WORK_DIR")
# Matches a line such as: export DLTS_SD_worker0_IP=192.0.2.4
_EXPORT = re.compile(r"""^[ \t]*(?:export[ \t]+)?DLTS_SD_worker0_IP=["']?([\w.:-]+)""", re.MULTILINE)


def detect(env: Env) -> Placement | None:
    ranks = mpi_launchers.detect(env) if text(env, *_MARKERS) else None
    if not ranks:
        return None
    evidence = quoted(env, *_MARKERS)
    if address := _first_worker():
        evidence += (f"{INIT_ENV}: DLTS_SD_worker0_IP={address}",)
    elif ranks.local_world_size is None and number(env, "AMLK8S_NUM_WORKER") == 1:
        address = LOOPBACK
    found = shapes.with_master(shapes.on_platform(ranks, "amlk8s", *evidence), env, address)
    if not found.master_addr:
        raise ClusterError(
            f"This AMLK8S job spans several nodes, but {INIT_ENV} does not give DLTS_SD_worker0_IP. "
            "Set MASTER_ADDR to the address of the first worker."
        )
    return replace(found, needs_broadcast=False)


def _first_worker() -> str | None:
    try:
        addresses: list[str] = _EXPORT.findall(INIT_ENV.read_text(encoding="utf-8-sig", errors="replace"))
    except OSError:
        return None
    return addresses[-1] if addresses else None
