"""The Flyte cluster itself: a plain pod for one host, a Kubeflow PyTorchJob for several."""

import copy
import math
from dataclasses import replace
from posixpath import normpath
from typing import Any, Literal

from flyteidl.plugins.kubeflow import common_pb2, pytorch_pb2
from flytekit import PodTemplate, PythonFunctionTask
from google.protobuf.json_format import MessageToDict

from ..config import Distributed, Duration, Kubernetes, grace_seconds, node_range, seconds
from . import Target

#: Seconds between the end of the ranks' grace period and SIGKILL, for storing the error.
_TIME_TO_REPORT = 10
_DEFAULT_TERMINATION_GRACE = 30
_SHARED_MEMORY = "/dev/shm"


class KubernetesTarget(Target):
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
        job = pytorch_pb2.DistributedPyTorchTrainingTask(
            # Older backends read `replicas`, newer ones `common`. Both default to never restarting a pod.
            worker_replicas={"replicas": most, "common": {"replicas": most}},
            elastic_config={
                "rdzv_backend": "c10d",
                "min_replicas": fewest,
                "max_replicas": most,
                # The operator needs a number. The pods go by the task's config.
                "nproc_per_node": 1 if config.nproc_per_node == "auto" else config.nproc_per_node,
                "max_restarts": config.max_restarts,
            },
            run_policy={
                # Otherwise the surviving pods of a failed job keep their GPUs.
                "clean_pod_policy": common_pb2.CLEANPOD_POLICY_RUNNING,
                "ttl_seconds_after_finished": _whole_seconds(_policy(config).ttl_after_finished),
                "active_deadline_seconds": _whole_seconds(_policy(config).active_deadline),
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

    def pod_template(self, config: Distributed, given: PodTemplate | None) -> PodTemplate | None:
        grace = grace_seconds(config)
        needed = math.ceil(grace) + _TIME_TO_REPORT
        # A single pod has no run policy, but a deadline of its own.
        deadline = _whole_seconds(_policy(config).active_deadline) if _is_one_pod(config) else None
        if given is None and needed == _DEFAULT_TERMINATION_GRACE and deadline is None:
            return None

        # Slow to import, and ranks never need it.
        from kubernetes.client import V1Container

        template = given or PodTemplate()
        spec: Any = copy.deepcopy(template.pod_spec)
        if spec.termination_grace_period_seconds is None:
            spec.termination_grace_period_seconds = needed
        elif spec.termination_grace_period_seconds < needed:
            raise ValueError(
                f"The pod template has termination_grace_period_seconds={spec.termination_grace_period_seconds}, but "
                f"the ranks have a grace_period of {grace:g} s and storing the error takes {_TIME_TO_REPORT} s more. "
                f"Remove it from the template, raise it to {needed}, or shorten grace_period."
            )
        if deadline is not None:
            spec.active_deadline_seconds = min(deadline, spec.active_deadline_seconds or deadline)
        # Propeller tells only the first container its pod's name, which is how a host knows its rank.
        name = template.primary_container_name
        primary = [container for container in spec.containers if container.name == name] or [V1Container(name=name)]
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


def _whole_seconds(duration: Duration | None) -> int | None:
    # Upwards, because the backend reads zero as no limit.
    return None if duration is None else math.ceil(seconds(duration))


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
