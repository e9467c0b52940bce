"""Defines the Flyte 2 task that ``TaskEnvironment(plugin_config=Distributed(...))`` creates."""

import copy
import enum
import inspect
import math
import signal
from dataclasses import dataclass, replace
from typing import Any

import flyte
from flyte.extend import AsyncFunctionTaskTemplate, TaskPluginRegistry
from flyte.models import SerializationContext

from .. import signals
from ..config import Distributed, Kubernetes, grace_in_pod, node_range, seconds
from ..config.input_fields import check_fields
from ..config.on_kubernetes import GRACE_VARIABLE, SHORTEST_TTL, TIME_TO_REPORT
from ..runtime.rank.stop_signal import inside_rank
from ..task.task_loader import record_imports
from . import private_api
from .resolver import ConfigResolver
from .task_process import execute

__all__ = ["Distributed", "DistributedTemplate"]


@dataclass(kw_only=True)
class DistributedTemplate(AsyncFunctionTaskTemplate[..., Any, Any]):
    """A Flyte 2 task with a ``Distributed`` config. Calling it runs the task's function on every rank."""

    plugin_config: Any = None
    pod_template: str | flyte.PodTemplate | None = None

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[no-untyped-call]
        if isinstance(self.pod_template, _Completed):
            self.pod_template = self.pod_template.given
        if inside_rank() or not isinstance(config := self.plugin_config, Distributed):
            return
        _refuse_what_a_jobset_lacks(self.name, config)
        types = {name: kind for name, (kind, _) in self.interface.inputs.items()}
        check_fields(config, self.name, {name: _has_short_text(kind) for name, kind in types.items()})
        self.task_type, self.task_type_version = ("python", 0) if node_range(config)[1] == 1 else ("clustered-task", 1)
        self.task_resolver = self.task_resolver or ConfigResolver()
        if self.pod_template is None and not (self.resources and self.resources.shm):
            # A container's 64 MB of shared memory are too few for NCCL and for data loaders.
            self.resources = replace(self.resources or flyte.Resources(), shm="auto")
        self._leave_time_to_save(config)
        record_imports()
        private_api.guard_local_cache()
        # The SIGTERM handler is set here, since a local run calls execute() off the main thread, where it cannot be.
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signals.exit_on_sigterm()

    def custom_config(self, sctx: SerializationContext) -> dict[str, Any]:
        if (hosts := node_range(config := self.plugin_config)[1]) == 1:
            return {}
        # Flyte's backend needs a number, so "auto" is sent as 1. The pods ignore it and use the task's config.
        custom = {"replicas": hosts, "nprocPerNode": 1 if config.nproc_per_node == "auto" else config.nproc_per_node}
        if ttl := config.target.ttl_after_finished:
            custom["ttlSecondsAfterFinished"] = max(math.ceil(seconds(ttl)), SHORTEST_TTL)
        return custom

    async def execute(self, *args: Any, **kwargs: Any) -> Any:
        return await execute(self, self.plugin_config, self.interface.convert_to_kwargs(*args, **kwargs))

    def _leave_time_to_save(self, config: Distributed) -> None:
        """Sets the pod's termination grace period, so that the ranks can save a checkpoint.

        A pod template that is given by name lives in the cluster, and is left unchanged.
        """
        if isinstance(given := self.pod_template, str):
            return
        # Imported late, because the Kubernetes client is slow to import.
        from kubernetes.client import V1Container, V1EnvVar, V1PodSpec

        template = self.pod_template = _Completed(**vars(copy.deepcopy(given) or flyte.PodTemplate()))
        spec: Any = template.pod_spec or V1PodSpec(containers=[])
        spec.containers = spec.containers or [V1Container(name=template.primary_container_name)]
        template.given, template.pod_spec = given, spec
        grace = grace_in_pod(config, spec.termination_grace_period_seconds)
        needed = math.ceil(grace) + TIME_TO_REPORT
        spec.termination_grace_period_seconds = max(needed, spec.termination_grace_period_seconds or 0)
        for container in spec.containers:
            if container.name == template.primary_container_name and config.grace_period is None:
                container.env = [*(container.env or ()), V1EnvVar(name=GRACE_VARIABLE, value=str(grace))]


@dataclass
class _Completed(flyte.PodTemplate):
    """A pod template with the plugin's settings. ``override()`` passes it on, and then starts again from ``given``."""

    given: flyte.PodTemplate | None = None


def _refuse_what_a_jobset_lacks(name: str, config: Distributed) -> None:
    if not isinstance(config.target, Kubernetes):
        raise ValueError(
            f"{name} has target=SageMaker(...), which is a connector of flytekit and does not exist for Flyte 2. "
            "Remove the target, or run the task under flytekit."
        )
    if len(set(node_range(config))) > 1:
        raise ValueError(
            f"{name} has nnodes={config.nnodes!r}, but Flyte 2 runs the hosts as a JobSet, which fails as soon as it "
            "loses a pod. Give nnodes one number, and set retries so that the task resumes from its checkpoint."
        )


def _has_short_text(kind: object) -> bool:
    return inspect.isclass(kind) and issubclass(kind, int | float | str | enum.Enum)


TaskPluginRegistry.register(Distributed, DistributedTemplate)
