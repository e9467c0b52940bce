"""Detects a Vertex AI custom job from ``CLUSTER_SPEC``.

CLUSTER_SPEC={"cluster": {"workerpool0": ["a:2222"], "workerpool1": ["b:2222"]}, "task": {"type": "workerpool1", ...}}
"""

from ..errors import ClusterError
from ..placement import Placement
from . import shapes
from .tf_config import read_spec
from .variables import Env, quoted, text


def detect(env: Env) -> Placement | None:
    spec = read_spec(env, "CLUSTER_SPEC", ("workerpool0", "chief", "master", "workerpool1", "worker"))
    if not spec:
        return None
    if spec.index is None:
        raise ClusterError(
            f"CLUSTER_SPEC puts this process in {spec.task_type}, but only worker pools 0 and 1 train; the others are "
            "for servers and evaluators. Run the task in the first two pools only."
        )
    hosts = [name for name, _ in spec.members]
    evidence = quoted(env, "CLUSTER_SPEC")
    found = shapes.host("vertex", node_rank=spec.index, nnodes=len(hosts), hosts=hosts, evidence=evidence)
    return shapes.with_master(found, env, *spec.members[0], job_id=text(env, "CLOUD_ML_JOB_ID"))
