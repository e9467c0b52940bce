"""Adapts a registered task to where it runs: Kubernetes or SageMaker.

To add a target, write a module that defines ``TARGET``, and list it in ``_MODULES``.
"""

from abc import ABC, abstractmethod
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Literal

if TYPE_CHECKING:
    from flytekit import PodTemplate, PythonFunctionTask

    from ..config import Distributed

#: The module that implements each target, by the class name of ``Distributed.target``.
_MODULES = {
    "Kubernetes": ".kubernetes",
    "SageMaker": ".sagemaker",
}


class Target(ABC):
    """Supplies the parts of a task's Flyte template that depend on where the task runs."""

    task_type_version: ClassVar[int]
    #: If ``map_task`` cannot work on this target, the error text that says why and what to do instead.
    map_refusal: ClassVar[str | None] = None

    @abstractmethod
    def task_type(self, config: "Distributed") -> str:
        """Returns the Flyte task type, which selects the backend plugin or connector."""

    @abstractmethod
    def custom(self, config: "Distributed") -> dict[str, Any]:
        """Returns the ``custom`` field of the task's template, which the backend plugin or connector reads."""

    @abstractmethod
    def check(self, config: "Distributed", task: "PythonFunctionTask[Distributed]") -> None:
        """Raises ``ValueError`` at registration if the task has options that cannot work on this target."""

    def pod_template(self, config: "Distributed", given: "PodTemplate | None", gpus: int) -> "PodTemplate | None":
        """Returns the pod template to register, based on the user's template ``given``, which is not modified.

        ``gpus`` is the number of GPUs that each host must have.
        """
        return given

    def shared_memory(self, task: "PythonFunctionTask[Distributed]") -> Literal[True] | str | None:
        """Returns the value to register for the task's ``shared_memory`` option."""
        return task.shared_memory


def target_of(config: "Distributed") -> Target:
    name = next(base.__name__ for base in type(config.target).__mro__ if base.__name__ in _MODULES)
    target: Target = import_module(_MODULES[name], __name__).TARGET
    return target
