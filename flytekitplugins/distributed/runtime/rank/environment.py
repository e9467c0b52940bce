"""How a rank sets up its own process: its directory, its seeds, its place in the job, and its variables."""

import importlib
import os
import sys
from pathlib import Path

from ... import frameworks
from ...clusters import network
from ...placement import Placement, RankPlace
from ..job import RankSetup
from ..protocol.messages import Assignment


def imitate_task_process(setup: RankSetup) -> None:
    """A forked rank has the state of the fork server, which may have been started for an earlier call."""
    os.environ.update(setup.env)
    os.chdir(setup.cwd)
    sys.path[:], sys.argv[:] = setup.path, setup.argv
    importlib.invalidate_caches()
    # Python's own generator reseeds itself after a fork.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    frameworks.reseed()


def export(place: RankPlace, setup: RankSetup, address: str, error_file: Path) -> None:
    """Sets the rank's variables. ``address`` is the one at which its peers reach it."""
    os.environ.update(_launcher_variables(place, setup))
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "TORCHELASTIC_ERROR_FILE": str(error_file)}  # As torchrun.
    # gloo would take whatever the hostname resolves to, which may be nothing, or loopback on a cluster.
    if interface := network.interface_of(address):
        defaults["GLOO_SOCKET_IFNAME"] = interface
        # On AWS Batch, NCCL would pick the link-local ecs-eth0. Elsewhere this would override a site's nccl.conf.
        if place.platform == "aws_batch" and not network.is_loopback(address):
            defaults["NCCL_SOCKET_IFNAME"] = interface
    for name, value in {**defaults, **network.defaults(setup.placement, os.environ)}.items():
        if not network.is_set(os.environ, name):
            os.environ[name] = value


def read_assignment(
    assignment: Assignment, rank: int, restart: int, found: Placement
) -> tuple[RankPlace, list[tuple[str, int]], Path]:
    """Returns the rank's place, every rank's address and port, and the folder that its host's ranks share."""
    hosts, ranks = assignment.hosts, assignment.ranks
    node = ranks[rank][0]
    neighbours = [number for number, (host, _) in enumerate(ranks) if host == node]
    addresses = [(hosts[host][1], port) for host, port in ranks]
    place = RankPlace(
        platform=found.platform,
        network_interface_name=found.network_interface_name,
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
        restart_count=found.restart_count + restart,
    )
    return place, addresses, Path(hosts[node][2])


def _launcher_variables(place: RankPlace, setup: RankSetup) -> dict[str, str]:
    """Everything that torchrun sets, and the three that Lightning, DeepSpeed and Flyte 2 read."""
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
        "TORCHELASTIC_MAX_RESTARTS": setup.max_restarts,
        "TORCHELASTIC_RUN_ID": setup.placement.job_id or "none",
        # The store is rank 0's, and new after every restart: gloo fails on the keys that an earlier one left.
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "NODE_RANK": place.node_rank,
        "NNODES": place.nnodes,
        "LOCAL_SIZE": place.local_world_size,
    }
    return {name: str(value) for name, value in values.items()}
