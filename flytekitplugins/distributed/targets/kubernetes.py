"""The Flyte cluster itself: a plain pod for one host, a Kubeflow PyTorchJob for several."""

import copy
import math
from dataclasses import replace
from posixpath import normpath
from typing import Any, Literal

from flyteidl.plugins.kubeflow import common_pb2, pytorch_pb2
from flytekit import PodTemplate, PythonFunctionTask
from google.protobuf.json_format import MessageToDict

from ..config import Distributed, Kubernetes, grace_seconds, node_range, seconds
from ..config.on_kubernetes import LONGEST, SHORTEST_TTL, TIME_TO_REPORT
from ..log import logger
from . import Target

_SHARED_MEMORY = "/dev/shm"


class KubernetesTarget(Target):
    """Shapes a task's template for Kubernetes, in the process that registers it."""

    task_type_version = 1

    def task_type(self, config: Distributed) -> str:
        return "python-task" if _is_one_pod(config) else "pytorch"

    def custom(self, config: Distributed) -> dict[str, Any]:
        """An elastic PyTorchJob for every framework and size.

        Its pods are alike and know their names. The master/worker form fails when the master is minutes late.
        """
        if _is_one_pod(config):
            return {}
        fewest, most = node_range(config)
        policy, ttl = _policy(config), _policy(config).ttl_after_finished
        # With the default of never restarting, the operator fails the job the moment a pod is terminating. The ranks
        # then have no time to save before the retry, and Flyte never reads the verdict.
        workers = {"replicas": most, "restart_policy": common_pb2.RESTART_POLICY_ON_FAILURE}
        job = pytorch_pb2.DistributedPyTorchTrainingTask(
            # Older backends read the fields themselves, and newer ones read `common`.
            worker_replicas={**workers, "common": workers},
            elastic_config={
                "rdzv_backend": "c10d",
                "min_replicas": fewest,
                "max_replicas": most,
                # The operator needs a number. The pods go by the task's config.
                "nproc_per_node": 1 if config.nproc_per_node == "auto" else config.nproc_per_node,
                "max_restarts": config.max_restarts,
            },
            run_policy={
                "clean_pod_policy": f"CLEANPOD_POLICY_{policy.clean_pod_policy.upper()}",
                "ttl_seconds_after_finished": ttl and max(math.ceil(seconds(ttl)), SHORTEST_TTL),
                "active_deadline_seconds": _last_resort_deadline(config),
                # The operator fails the job at this many restarts of containers in all. Every host can die once
                # before the verdict is read, and an elastic job goes on after each loss that max_restarts allows.
                "backoff_limit": min(most + 1 + (config.max_restarts if fewest != most else 0), LONGEST),
            },
        )
        custom: dict[str, Any] = MessageToDict(job)
        return custom

    def check(self, config: Distributed, task: PythonFunctionTask[Distributed]) -> None:
        if task.shared_memory and _mounts_shared_memory(task.pod_template):
            raise ValueError(
                f"{task.name} has shared_memory={task.shared_memory!r} and a pod template that mounts "
                f"{_SHARED_MEMORY}. Flyte refuses a second mount there. Remove one of the two."
            )
        if sidecars := [each.name for each in _spec_of(task.pod_template).containers[1:]]:
            logger.warning(
                "%s has the sidecar %s. A pod ends only when all its containers have, so one that never exits keeps "
                "a finished task running. Make it a native sidecar: an init container with restart_policy='Always'.",
                *(task.name, ", ".join(sidecars)),
            )

    def pod_template(self, config: Distributed, given: PodTemplate | None) -> PodTemplate:
        """Every task gets one. Flyte applies defaults differently to a task without, so no setting may decide that."""
        grace = grace_seconds(config)
        needed = math.ceil(grace) + TIME_TO_REPORT
        # A single pod has no run policy, but a deadline of its own.
        deadline = _last_resort_deadline(config) if _is_one_pod(config) else None

        # Slow to import, and ranks never need it.
        from kubernetes.client import V1Container

        template = given or PodTemplate()
        spec: Any = copy.deepcopy(template.pod_spec)
        if spec.termination_grace_period_seconds is None:
            spec.termination_grace_period_seconds = needed
        elif spec.termination_grace_period_seconds < needed:
            raise ValueError(
                f"The pod template has termination_grace_period_seconds={spec.termination_grace_period_seconds}, but "
                f"the ranks have a grace_period of {grace:g} s and storing the error takes {TIME_TO_REPORT} s more. "
                f"Remove it from the template, raise it to {needed}, or shorten grace_period."
            )
        if deadline is not None:
            spec.active_deadline_seconds = min(deadline, spec.active_deadline_seconds or deadline)
        # Propeller tells only the first container its pod's name, which is how a host knows its rank.
        name = template.primary_container_name
        primary = [container for container in spec.containers if container.name == name] or [V1Container(name=name)]
        # What Flyte sets for a task without a template, so that a pod that crashes shows its last lines.
        primary[0].termination_message_policy = primary[0].termination_message_policy or "FallbackToLogsOnError"
        spec.containers = primary + [container for container in spec.containers if container.name != name]
        return replace(template, pod_spec=spec)

    def shared_memory(self, task: PythonFunctionTask[Distributed]) -> Literal[True] | str | None:
        """On unless the user has chosen: a container's 64 MB are too few for NCCL and for data loaders."""
        if task.shared_memory is None and not _mounts_shared_memory(task.pod_template):
            return True
        return task.shared_memory


def _is_one_pod(config: Distributed) -> bool:
    return node_range(config)[1] == 1


def _policy(config: Distributed) -> Kubernetes:
    assert isinstance(config.target, Kubernetes)
    return config.target


def _last_resort_deadline(config: Distributed) -> int | None:
    """The plugin keeps ``active_deadline`` itself. Kubernetes gets a later one, for a process that is stuck.

    Its clock starts while the pods are still pending, and if it came first it would cut the last save off.
    """
    if (deadline := _policy(config).active_deadline) is None:
        return None
    later = seconds(deadline) + seconds(config.join_timeout) + grace_seconds(config) + TIME_TO_REPORT
    return min(math.ceil(later), LONGEST)


def _spec_of(template: PodTemplate | None) -> Any:
    assert template is not None
    return template.pod_spec


def _mounts_shared_memory(template: PodTemplate | None) -> bool:
    if template is None or template.pod_spec is None:
        return False
    return any(
        normpath(mount.mount_path) == _SHARED_MEMORY
        for container in template.pod_spec.containers
        if container.name == template.primary_container_name
        for mount in container.volume_mounts or ()
    )


TARGET = KubernetesTarget()
