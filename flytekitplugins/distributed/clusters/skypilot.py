r"""Detects SkyPilot, which runs a task's ``run`` commands once on each node.

SKYPILOT_NODE_RANK=1 SKYPILOT_NODE_IPS="192.0.2.4\n192.0.2.5" SKYPILOT_TASK_ID=sky-2023-07-06-21-18-31-563597_myclus_1
"""

from ..errors import ClusterError
from ..placement import Placement
from . import shapes
from .variables import Env, endpoint, number, quoted, text

_RANK, _ADDRESSES, _COUNT = "SKYPILOT_NODE_RANK", "SKYPILOT_NODE_IPS", "SKYPILOT_NUM_NODES"


def detect(env: Env) -> Placement | None:
    listed = text(env, _ADDRESSES)
    if not (listed and text(env, _RANK)):
        return None
    # A shell turns the line breaks of SKYPILOT_NODE_IPS into spaces when the variable is passed on without quotes.
    hosts = [endpoint(address, _ADDRESSES)[0] for address in listed.split()]
    evidence = quoted(env, _RANK, _ADDRESSES, _COUNT)
    node_rank = number(env, _RANK) or 0
    if node_rank >= len(hosts) or number(env, _COUNT) not in (None, len(hosts)):
        raise ClusterError(
            f"{_ADDRESSES} lists {len(hosts)} node(s), which does not fit the other variables ({', '.join(evidence)}). "
            "Pass SkyPilot's environment on unchanged."
        )
    if len(hosts) == 1:
        return shapes.local(*evidence, "this SkyPilot task has one node, so it has no peers")
    found = shapes.host("skypilot", node_rank=node_rank, nnodes=len(hosts), hosts=hosts, evidence=evidence)
    return shapes.with_master(found, env, hosts[0], job_id=text(env, "SKYPILOT_TASK_ID"))
