"""Where a registered task runs. A target is one module or package with a ``TARGET``, and one line in ``_MODULES``."""

from abc import ABC, abstractmethod
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Literal

if TYPE_CHECKING:
    from flytekit import PodTemplate, PythonFunctionTask

    from ..config import Distributed

#: By the name of the class in ``Distributed.target``.
_MODULES = {
    "Kubernetes": ".kubernetes",
    "SageMaker": ".sagemaker",
}


class Target(ABC):
    """The parts of a task's template that depend on where it runs."""

    task_type_version: ClassVar[int]
    #: Why ``map_task`` cannot work here, and what to do instead.
    map_refusal: ClassVar[str | None] = None

    @abstractmethod
    def task_type(self, config: "Distributed") -> str:
        """Selects the backend plugin or connector."""

    @abstractmethod
    def custom(self, config: "Distributed") -> dict[str, Any]:
        """What that plugin or connector reads."""

    @abstractmethod
    def check(self, config: "Distributed", task: "PythonFunctionTask[Distributed]") -> None:
        """Raise ``ValueError`` for options of the task that cannot work here. Local runs are not checked."""

    def pod_template(self, config: "Distributed", given: "PodTemplate | None") -> "PodTemplate | None":
        """The template to register. ``given`` is the task's own or one that overrides it, and stays as it is."""
        return given

    def shared_memory(self, task: "PythonFunctionTask[Distributed]") -> Literal[True] | str | None:
        """The ``shared_memory`` option to register."""
        return task.shared_memory


def target_of(config: "Distributed") -> Target:
    name = next(base.__name__ for base in type(config.target).__mro__ if base.__name__ in _MODULES)
    target: Target = import_module(_MODULES[name], __name__).TARGET
    return target
