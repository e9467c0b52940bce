"""Registers a task to run on Flyte's own cluster: as a plain pod for one host, or as a PyTorchJob for several."""

import copy
import math
from dataclasses import replace
from posixpath import normpath
from typing import Any, Literal

from flyteidl.plugins.kubeflow import common_pb2, pytorch_pb2
from flytekit import PodTemplate, PythonFunctionTask
from google.protobuf.json_format import MessageToDict

from ..clusters.accelerators import GPUS_VARIABLE
from ..config import Distributed, Kubernetes, grace_in_pod, node_range, seconds
from ..config.on_kubernetes import GRACE_VARIABLE, LONGEST, SHORTEST_TTL, TIME_TO_REPORT
from ..log import logger
from . import Target

_SHARED_MEMORY = "/dev/shm"


class KubernetesTarget(Target):
    task_type_version = 1

    def task_type(self, config: Distributed) -> str:
        return "python-task" if _is_one_pod(config) else "pytorch"

    def custom(self, config: Distributed) -> dict[str, Any]:
        """Returns the spec of an elastic PyTorchJob for any multi-host task, whatever its framework.

        The elastic form's pods are identical and know their names. The master/worker form fails if the master starts
        minutes late.
        """
        if _is_one_pod(config):
            return {}
        fewest, most = node_range(config)
        policy, ttl = _policy(config), _policy(config).ttl_after_finished
        # With the default restart policy, the operator fails the job the moment a pod is terminating. The ranks would
        # then have no time to save a checkpoint, and Flyte would never read the task's error.
        workers = {"replicas": most, "restart_policy": common_pb2.RESTART_POLICY_ON_FAILURE}
        job = pytorch_pb2.DistributedPyTorchTrainingTask(
            # Older Flyte backends read the replica settings at the top level, and newer ones read them from `common`.
            worker_replicas={**workers, "common": workers},
            elastic_config={
                "rdzv_backend": "c10d",
                "min_replicas": fewest,
                "max_replicas": most,
                # The operator needs a number, so "auto" is sent as 1. The pods ignore it and use the task's config.
                "nproc_per_node": 1 if config.nproc_per_node == "auto" else config.nproc_per_node,
                "max_restarts": config.max_restarts,
            },
            run_policy={
                "clean_pod_policy": f"CLEANPOD_POLICY_{policy.clean_pod_policy.upper()}",
                "ttl_seconds_after_finished": ttl and max(math.ceil(seconds(ttl)), SHORTEST_TTL),
                "active_deadline_seconds": _last_resort_deadline(config, grace_in_pod(config, None)),
                # The operator fails the job when its container restarts reach this number. One more than the hosts lets
                # every host restart once, so that Flyte still gets to read the task's error. An elastic job gets
                # max_restarts more, for lost hosts.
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

    def pod_template(self, config: Distributed, given: PodTemplate | None, gpus: int) -> PodTemplate:
        """Returns the pod template to register, with a grace period that is long enough to save a checkpoint.

        A template is returned even if it changes nothing. Flyte applies its pod defaults differently to a task without
        one, and changing an unrelated setting should not switch between the two behaviours.
        """
        # The Kubernetes client is imported late, since it is slow to import and ranks never need it.
        from kubernetes.client import V1Container, V1EnvVar

        template = given or PodTemplate()
        spec: Any = copy.deepcopy(template.pod_spec)
        grace = grace_in_pod(config, spec.termination_grace_period_seconds)
        needed = math.ceil(grace) + TIME_TO_REPORT
        if spec.termination_grace_period_seconds is None:
            spec.termination_grace_period_seconds = needed
        elif spec.termination_grace_period_seconds < needed:
            raise ValueError(
                f"The pod template has termination_grace_period_seconds={spec.termination_grace_period_seconds}, but "
                f"the ranks have a grace_period of {grace:g} s and storing the error takes {TIME_TO_REPORT} s more. "
                f"Remove it from the template, raise it to {needed}, or shorten grace_period."
            )
        # A single pod has no PyTorchJob run policy, so the deadline goes in the pod's spec.
        if _is_one_pod(config) and (deadline := _last_resort_deadline(config, grace)):
            spec.active_deadline_seconds = min(deadline, spec.active_deadline_seconds or deadline)
        # The primary container goes first: Flyte gives only the first container the pod's name, from which a host
        # learns its index.
        name = template.primary_container_name
        primary = [container for container in spec.containers if container.name == name] or [V1Container(name=name)]
        # Flyte sets this termination message policy only for tasks without a template. It makes a crashed pod show its
        # last log lines.
        primary[0].termination_message_policy = primary[0].termination_message_policy or "FallbackToLogsOnError"
        if config.grace_period is None:
            others = [each for each in primary[0].env or () if each.name != GRACE_VARIABLE]
            primary[0].env = [*others, V1EnvVar(name=GRACE_VARIABLE, value=str(grace))]
        if gpus and all(each.name != GPUS_VARIABLE for each in primary[0].env or ()):
            primary[0].env = [*(primary[0].env or ()), V1EnvVar(name=GPUS_VARIABLE, value=str(gpus))]
        spec.containers = primary + [container for container in spec.containers if container.name != name]
        return replace(template, pod_spec=spec)

    def shared_memory(self, task: PythonFunctionTask[Distributed]) -> Literal[True] | str | None:
        """Turns shared memory on unless the user has set it, since the default 64 MB starve NCCL and data loaders."""
        if task.shared_memory is None and not _mounts_shared_memory(task.pod_template):
            return True
        return task.shared_memory


def _is_one_pod(config: Distributed) -> bool:
    return node_range(config)[1] == 1


def _policy(config: Distributed) -> Kubernetes:
    assert isinstance(config.target, Kubernetes)
    return config.target


def _last_resort_deadline(config: Distributed, grace: float) -> int | None:
    """Returns the deadline in seconds that Kubernetes enforces, as a backstop for a process that is stuck.

    The plugin enforces ``active_deadline`` itself. Kubernetes gets a later deadline, since its clock starts while the
    pods are still pending, and it must not cut off the last checkpoint.
    """
    if (deadline := _policy(config).active_deadline) is None:
        return None
    later = seconds(deadline) + seconds(config.join_timeout) + grace + TIME_TO_REPORT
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
