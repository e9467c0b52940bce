"""Defines the flytekit task that ``@task(task_config=Distributed(...))`` creates, and how it registers and runs."""

import dataclasses
import hashlib
import inspect
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from flyteidl.core.tasks_pb2 import ExtendedResources
from flytekit import FlyteContext, FlyteContextManager, PodTemplate, PythonFunctionTask, Resources
from flytekit.configuration import SerializationSettings
from flytekit.core.base_task import IgnoreOutputs
from flytekit.core.promise import Promise, translate_inputs_to_literals
from flytekit.core.python_function_task import AsyncPythonFunctionTask
from flytekit.core.resources import ResourceSpec, construct_extended_resources
from flytekit.core.tracker import extract_task_module
from flytekit.core.type_engine import TypeEngine
from flytekit.exceptions.user import FlyteUserRuntimeException
from flytekit.extend import TaskPlugins
from flytekit.models.literals import LiteralMap
from flytekit.models.task import K8sPod
from flytekit.models.types import SimpleType

from ..clusters.accelerators import GPUS_VARIABLE
from ..config import Distributed, changeable_inputs
from ..config.input_fields import check_fields, fields_in
from ..config.transport import CONFIG_VARIABLE, dump_config, load_config
from ..runtime.rank.stop_signal import inside_rank
from ..targets import target_of
from ..task.task_loader import record_imports
from . import private_api
from .context import params_of, reseed_paths, state_of, with_params
from .task_process import execute

_IN_A_PATH = (SimpleType.INTEGER, SimpleType.FLOAT, SimpleType.STRING, SimpleType.BOOLEAN)
_GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu")
_NO_RESOURCES = ResourceSpec(Resources(), Resources())
T = TypeVar("T", bound="RegisteredTask")

__all__ = ["Distributed", "DistributedTask"]


class RegisteredTask(PythonFunctionTask[Distributed]):
    """Serialises a distributed task for registration with Flyte. The subclass ``DistributedTask`` runs it."""

    def __init__(self, task_config: Distributed, task_function: Callable[..., Any], **kwargs: Any) -> None:
        if kwargs.get("execution_mode") == self.ExecutionBehavior.DYNAMIC:
            raise ValueError(
                f"@dynamic cannot take task_config=Distributed(...): {task_function.__name__} builds a workflow and "
                "has no ranks. Put the config on a @task, and call that task from the dynamic workflow."
            )
        super().__init__(task_config=task_config, task_function=task_function, **kwargs)
        self._check_input_fields(task_config)
        #: The task that ``@task`` created. It differs from ``self`` only in a copy made by ``with_config()``.
        self.original: RegisteredTask = self
        self._variants: dict[str, Any] = {}
        # Flyte puts the task's labels on the job, where Kueue reads them, and the pod template's labels on the pods. A
        # single-host task is one pod, and so has both sets. To give a multi-host job the same labels, the template's
        # are added to the task's.
        self._declared_labels, self._declared_annotations = self.metadata.labels or {}, self.metadata.annotations or {}
        if given := self._given_pod_template:
            self.metadata.labels = {**(given.labels or {}), **self._declared_labels}
            self.metadata.annotations = {**(given.annotations or {}), **self._declared_annotations}
        private_api.adjust_overriding_templates(RegisteredTask, RegisteredTask.overriding_template)
        private_api.inspect_map_tasks(RegisteredTask, RegisteredTask.adopt_mapper)
        private_api.guard_local_cache()

    def with_config(self: T, **fields: Any) -> T:
        """Returns a task with the same function, and the given fields of its ``Distributed`` config changed.

        Use this instead of ``with_overrides(task_config=...)``, which is refused because Flyte keeps one config per
        task. The new task has its own name, such as ``train_4xauto_3f9c01ab``, and so its own cache. In a ``@workflow``
        the values must be constants; in a ``@dynamic`` workflow they may come from its inputs.

        Args:
            **fields: New values for fields of ``Distributed``, such as ``nnodes=4``.

        Raises:
            TypeError: ``Distributed`` has no such field, or a value is a workflow's input or a task's output.
            ValueError: The changed config is invalid.

        Example::

            @dynamic
            def train_on(hosts: int) -> float:
                return train.with_config(nnodes=hosts)(epochs=3)
        """
        config = _changed(self.task_config, fields)
        name = self.original.name + _suffix_of(config)
        if name not in self._variants:
            self._check_input_fields(config)
            self._variants[name] = private_api.copy_of(self.original, name, config)
        variant: T = self._variants[name]
        return variant

    @property
    def task_config(self) -> Distributed:
        """The task's config: the registered one inside the task's own container, and the decorator's elsewhere."""
        declared = super().task_config
        assert declared is not None
        if not (text := os.environ.get(CONFIG_VARIABLE)):
            return declared
        # The registered config is stored under the task's module and function name. The container imports the module by
        # that same name, so the look-up matches.
        return load_config(f"{self.task_function.__module__}.{self.task_function.__name__}", text) or declared

    @property
    def environment(self) -> dict[str, str]:
        _, module, function, _ = extract_task_module(self.task_function)
        return {**super().environment, CONFIG_VARIABLE: dump_config(f"{module}.{function}", self.task_config)}

    @property
    def task_type(self) -> str:
        return target_of(self.task_config).task_type(self.task_config)

    @property
    def task_type_version(self) -> int:
        return target_of(self.task_config).task_type_version

    @property
    def pod_template(self) -> PodTemplate | None:
        return self._completed(self._given_pod_template, self._gpus(self._given_pod_template))

    @pod_template.setter
    def pod_template(self, template: PodTemplate | None) -> None:
        self._given_pod_template = template

    def overriding_template(self, given: PodTemplate | None, resources: ResourceSpec) -> PodTemplate | None:
        """Returns the pod template for a workflow's node, which may override the template and the resources.

        An overriding template replaces the task's whole template, so it needs the plugin's settings too. A pod cannot
        see its own resources, so a node with another number of GPUs needs a template to tell it the number.
        """
        base = given or self._given_pod_template
        declared, gpus = self._gpus(base), self._gpus(base, resources)
        if not (template := (given or gpus != declared) and self._completed(base, gpus)):
            return given
        containers = [each for each in template.pod_spec.containers if each.name == template.primary_container_name]  # type: ignore[union-attr]
        twice = self.environment.keys() & {variable.name for each in containers for variable in each.env or ()}
        if twice and self.task_type == "pytorch":
            if not given and gpus > declared:
                return None  # The pods are then checked only for the task's own number of GPUs.
            raise ValueError(
                f"{', '.join(sorted(twice))} is set both by {self.name} and by the pod template of a node that "
                "overrides its template or its GPUs. Kubernetes refuses a PyTorchJob that sets a variable twice. "
                "Remove one of the two."
            )
        return template

    def _gpus(self, template: PodTemplate | None, override: ResourceSpec = _NO_RESOURCES) -> int:
        """Returns how many GPUs each pod asks for, or 0 if the user's own value of the variable is to count."""
        if GPUS_VARIABLE in super().environment:
            return 0
        # Flyte lowers a request to its limit.
        counts = [
            each.gpu for each in (override.limits, self.resources.limits, override.requests, self.resources.requests)
        ]
        # flytekit replaces the resources of the template's container if the task has any.
        if template and template.pod_spec and self.resources == _NO_RESOURCES:
            for container in template.pod_spec.containers:
                if container.name == template.primary_container_name and container.resources:
                    counts += map((container.resources.limits or {}).get, _GPU_RESOURCES)
        count = str(next((each for each in counts if each is not None), 0))
        return int(count) if count.isdecimal() else 0  # Some clusters share out fractions of a GPU.

    def _completed(self, given: PodTemplate | None, gpus: int) -> PodTemplate | None:
        template = target_of(self.task_config).pod_template(self.task_config, given, gpus)
        if template is None:
            return None
        # The task's labels override the pod template's, as they do in Flyte's single-pod tasks.
        labels = {**(self.metadata.labels or {}), **(template.labels or {}), **self._declared_labels}
        annotations = {**(self.metadata.annotations or {}), **(template.annotations or {})} | self._declared_annotations
        return replace(template, labels=labels, annotations=annotations)

    def get_k8s_pod(self, settings: SerializationSettings) -> K8sPod:
        pod = super().get_k8s_pod(settings)
        for container in pod.pod_spec["containers"] if pod else ():
            if variables := container.get("env"):
                container["env"] = _each_once(variables)
        return pod

    def get_custom(self, settings: SerializationSettings) -> dict[str, Any]:
        config = self.task_config
        target = target_of(config)
        target.check(config, self)
        return target.custom(config)

    def get_extended_resources(self, settings: SerializationSettings) -> ExtendedResources | None:
        shared_memory = target_of(self.task_config).shared_memory(self)
        return construct_extended_resources(accelerator=self.accelerator, shared_memory=shared_memory)

    def adopt_mapper(self, mapper: Any) -> None:
        """Prepares a ``map_task`` that wraps this task, or raises ``ValueError`` if mapping the task cannot work.

        The map task gets a distinct name, and its local runs refuse ``with_overrides(task_config=...)``.
        """
        private_api.wrap_local_execute(mapper, self._execute_locally)
        private_api.extend_name(mapper, self.name.removeprefix(self.original.name))
        config = self.task_config
        if reason := target_of(config).map_refusal:
            raise ValueError(f"map_task cannot run {self.name}: {reason}")
        mapped, named = self.interface.inputs.keys() - mapper.bound_inputs, fields_in(str(config.checkpoint_dir))
        hashed = mapped - changeable_inputs(config, mapped) if None in named else set()
        if config.checkpoint_dir is not None and not (hashed or mapped.intersection(named)):
            raise ValueError(
                f"map_task cannot run {self.name} with checkpoint_dir={config.checkpoint_dir!r}: the elements would "
                "resume from each other's checkpoints. Put {inputs} or a mapped input's {inputs.NAME} in it, or remove "
                "checkpoint_dir, and each gets its own from Flyte. {inputs} leaves out those of inputs_may_change."
            )

    def __setattr__(self, name: str, value: object) -> None:
        # with_overrides(task_config=...) sets the config on the task object, which would change it for every workflow
        # node that uses the task. Such an assignment is intercepted and checked here.
        if isinstance(vars(self).get(name), Distributed):
            self._check_override(value)
        super().__setattr__(name, value)

    def local_execute(self, ctx: FlyteContext, **kwargs: Any) -> Any:
        return self._execute_locally(super().local_execute, ctx, **kwargs)

    def _execute_locally(self, execute: Callable[..., Any], ctx: FlyteContext, /, **kwargs: Any) -> Any:
        # flytekit already picks random paths when it converts the inputs, which is before dispatch_execute(). So its
        # random generator is reseeded here.
        reseed_paths()
        result = execute(ctx, **kwargs)
        # A local @dynamic workflow is never compiled, so flytekit would silently ignore a config override in it.
        private_api.check_config_overrides(result, self._check_override)
        return result

    def _check_input_fields(self, config: Distributed) -> None:
        types = {name: each.type for name, each in self.interface.inputs.items()}
        is_usable = {name: bool(kind.simple in _IN_A_PATH or kind.enum_type) for name, kind in types.items()}
        check_fields(config, self.name, is_usable)

    def _check_override(self, config: object) -> None:
        if config == self.task_config:
            return
        name = self.task_function.__name__
        raise ValueError(
            f"with_overrides(task_config=...) cannot change {self.name}: Flyte keeps one config per task, so every "
            f"call would get the last override. Call {name}.with_config(nnodes=...)(...) instead, which makes a task "
            "of its own with the fields that you give."
        )


class DistributedTask(RegisteredTask, AsyncPythonFunctionTask[Distributed]):  # type: ignore[metaclass]
    """A flytekit task with a ``Distributed`` config. Calling it runs the task's function on every rank.

    It subclasses flytekit's async task, since only those may wrap an ``async def``. A plain function is not awaited.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not inside_rank():
            record_imports()

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if inspect.iscoroutinefunction(self.task_function):
            return AsyncPythonFunctionTask.__call__(self, *args, **kwargs)
        return PythonFunctionTask.__call__(self, *args, **kwargs)

    def dispatch_execute(self, ctx: FlyteContext, input_literal_map: LiteralMap) -> Any:
        """Runs the task, passing the input literals to the ranks unconverted, so this process downloads no input."""
        if getattr(self.execute, "__func__", None) is not type(self).execute:
            # flytekit's task_mock() or patch() has replaced execute(), so flytekit's own dispatch must call the mock.
            return super().dispatch_execute(ctx, input_literal_map)
        params = params_of(ctx).with_enable_deck(self.enable_deck).build()
        with with_params(params, ctx) as entered:
            try:
                return execute(self, self.task_config, entered, input_literal_map)
            except IgnoreOutputs as ignored:
                if state_of(ctx).is_local_execution():
                    raise
                raise FlyteUserRuntimeException(ignored) from ignored

    def execute(self, **kwargs: Any) -> Any:
        """Runs the task with Python values as inputs and outputs, which is how ``map_task`` calls it."""
        ctx, types = FlyteContextManager.current_context(), self.python_interface
        inputs = translate_inputs_to_literals(ctx, kwargs, self.interface.inputs, types.inputs)
        literals = execute(self, self.task_config, ctx, LiteralMap(inputs)).literals
        values = tuple(TypeEngine.to_python_value(ctx, literals[name], kind) for name, kind in types.outputs.items())
        return values if len(values) > 1 or types.output_tuple_name else next(iter(values), None)


def _changed(config: Distributed, fields: Mapping[str, Any]) -> Distributed:
    known = [each.name for each in dataclasses.fields(config)]
    if unknown := [name for name in fields if name not in known]:
        raise TypeError(f"with_config() got {unknown[0]!r}, which Distributed lacks. It has {', '.join(known)}.")
    if promised := [name for name, value in fields.items() if isinstance(value, Promise)]:
        raise TypeError(
            f"with_config() got a workflow's input or a task's output for {promised[0]}, which has no value yet when a "
            "@workflow is built. Make the call in a @dynamic workflow, where it has one."
        )
    return dataclasses.replace(config, **fields)


def _suffix_of(config: Distributed) -> str:
    """Returns the suffix for the name of a ``with_config()`` task: its size and a stable hash of its config."""
    digest = hashlib.sha256(dump_config("", config).encode()).hexdigest()[:8]
    return f"_{config.nnodes}x{config.nproc_per_node}_{digest}".replace(":", "to")


def _each_once(variables: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Removes duplicates from a container's environment variables, keeping the last value of each.

    Kubernetes refuses a PyTorchJob that sets a variable twice. A reference such as ``$(PATH)`` to a dropped value is
    replaced with that value.
    """
    last = {variable["name"]: variable for variable in variables}
    kept: list[dict[str, Any]] = []
    dropped: dict[str, str] = {}
    for variable in variables:
        name, expanded = variable["name"], dict(variable)
        if "value" in variable:  # Kubernetes reads $$ as an escaped dollar sign, so the pattern skips it.
            expanded["value"] = re.sub(
                r"\$\$|\$\((.*?)\)", lambda found: dropped.get(found[1], found[0]), variable["value"]
            )
        if last[name] is variable:
            kept.append(expanded)
            dropped.pop(name, None)
        else:
            dropped[name] = expanded.get("value", "")
    return kept


TaskPlugins.register_pythontask_plugin(Distributed, DistributedTask)
