"""Detects a TFJob from ``TF_CONFIG``, in which each entry is a process that has already been started.

{"cluster": {"chief": ["a:2222"], "worker": ["b:2222"]}, "task": {"type": "worker", "index": 0}}
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..errors import ClusterError
from ..placement import Placement
from . import shapes
from .variables import Env, endpoint, excerpt, json_object, quoted


@dataclass(frozen=True)
class Spec:
    """The cluster and this process's task, as ``TF_CONFIG`` describes them."""

    #: The host and port of each process that trains, in rank order.
    members: list[tuple[str, int | None]]
    #: This process's rank, or ``None`` for a parameter server or an evaluator.
    index: int | None
    task_type: str


def read_spec(env: Env, name: str, training_types: Sequence[str]) -> Spec | None:
    """Parses a variable in the format of ``TF_CONFIG``. Returns ``None`` if it describes no cluster."""
    value = json_object(env, name)
    cluster, task = value.get("cluster"), value.get("task")
    if not cluster and "sparseCluster" not in value:
        return None
    fix = f"Correct it, or set FLYTE_DISTRIBUTED_PLATFORM=local. It is {excerpt(env[name])}."
    if not isinstance(cluster, dict):
        raise ClusterError(f'{name} has no "cluster" that lists the address of every process. {fix}')
    if not isinstance(task, dict) or not isinstance(task_type := task.get("type"), str):
        raise ClusterError(f'{name} has no "task" with the "type" and "index" of this process. {fix}')
    members: dict[tuple[str, str], tuple[str, int | None]] = {}
    for kind in training_types:
        if (entries := _in_order(cluster.get(kind))) is None:
            raise ClusterError(f'{name} does not list the address of every "{kind}", from index 0 on. {fix}')
        members |= {(kind, str(index)): endpoint(entry, name) for index, entry in enumerate(entries)}
    me = (task_type, str(task.get("index", 0)))
    if not members:
        raise ClusterError(f"{name} lists no process of the types {', '.join(training_types)}. {fix}")
    if task_type in training_types and me not in members:
        raise ClusterError(f"{name} says that this is {task_type} {me[1]}, which its cluster does not list. {fix}")
    return Spec(list(members.values()), list(members).index(me) if me in members else None, task_type)


def _in_order(group: object) -> list[object] | None:
    """Returns the addresses of one task type in ``TF_CONFIG`` in index order, or ``None`` if they are malformed.

    TensorFlow accepts a list, or an object keyed by index, such as ``{"0": "a:2222"}``.
    """
    if not group:
        return []
    if isinstance(group, dict):
        keys = [str(index) for index in range(len(group))]
        return [group[key] for key in keys] if set(keys) == set(group) else None
    return group if isinstance(group, list) else None


def detect(env: Env) -> Placement | None:
    spec = read_spec(env, "TF_CONFIG", ("chief", "master", "worker"))
    if not spec:
        return None
    names = [name for name, _ in spec.members]
    hosts = tuple(dict.fromkeys(names))
    evidence = quoted(env, "TF_CONFIG")
    if spec.index is None:
        evidence += (f"this process is of the type {spec.task_type}, which has no rank",)
        found = shapes.rank("tf_config", (0, len(names)), None, evidence=evidence)
        found = replace(found, rank=None, node_rank=None, local_rank=None, local_world_size=None)
    else:
        name = names[spec.index]
        on_host = (names[: spec.index].count(name), names.count(name))
        found = shapes.rank("tf_config", (spec.index, len(names)), on_host, current_host=name, evidence=evidence)
        found = replace(found, node_rank=hosts.index(name))
    return shapes.with_master(replace(found, hosts=hosts, nnodes=len(hosts)), env, *spec.members[0])
