"""Detects an AWS Batch multi-node parallel job."""

from ..errors import ClusterError
from ..placement import Placement
from . import shapes
from .variables import Env, position, quoted, text

_INDEX, _MAIN, _COUNT = "AWS_BATCH_JOB_NODE_INDEX", "AWS_BATCH_JOB_MAIN_NODE_INDEX", "AWS_BATCH_JOB_NUM_NODES"
# AWS Batch leaves this variable unset on the main node itself.
_ADDRESS = "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS"


def detect(env: Env) -> Placement | None:
    node = position(env, _INDEX, _COUNT)
    if not node:
        return None
    index, nnodes = node
    main, _ = position(env, _MAIN, _COUNT) or (0, nnodes)
    # AWS Batch takes the job's result from the main node, so the main node becomes host 0 whatever its index.
    node_rank = 0 if index == main else index + (index < main)
    found = shapes.with_master(
        shapes.host(
            "aws_batch", node_rank=node_rank, nnodes=nnodes, evidence=quoted(env, _INDEX, _MAIN, _COUNT, _ADDRESS)
        ),
        env,
        text(env, _ADDRESS),
        # A node's AWS_BATCH_JOB_ID has the form "job#index".
        job_id=(text(env, "AWS_BATCH_JOB_ID") or "").partition("#")[0],
    )
    if node_rank and not found.master_addr:
        raise ClusterError(
            f"This is node {index} of an AWS Batch job whose main node is {main}, but {_ADDRESS} is not set. "
            "Pass Batch's environment on unchanged, or set MASTER_ADDR."
        )
    return found
