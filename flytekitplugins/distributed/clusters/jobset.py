"""Detects a Flyte 2 JobSet, which has one indexed Job whose pods are named ``JOBSET-workers-0-INDEX``."""

from ..errors import ClusterError
from ..placement import Placement
from . import shapes
from .nodelist import MAX_HOSTS
from .variables import Env, number, quoted, text

_NAMES = ("JOBSET_NAME", "JOB_COMPLETION_INDEX", "NNODES")


def detect(env: Env) -> Placement | None:
    if not all(text(env, name) for name in _NAMES):
        return None
    job, evidence = env["JOBSET_NAME"].strip(), quoted(env, *_NAMES)
    index, count = number(env, "JOB_COMPLETION_INDEX") or 0, number(env, "NNODES") or 0
    if not index < count <= MAX_HOSTS:
        raise ClusterError(f"The pod's index does not fit the number of pods ({', '.join(evidence)}).")
    hosts = [f"{job}-workers-0-{each}" for each in range(count)]
    # The pods' headless service is named after the JobSet. The DNS search list supplies the cluster's domain.
    master = ".".join(filter(None, [hosts[0], job, text(env, "POD_NAMESPACE")]))
    found = shapes.host("jobset", node_rank=index, nnodes=count, hosts=hosts, evidence=evidence)
    return shapes.with_master(found, env, master, job_id=job)
