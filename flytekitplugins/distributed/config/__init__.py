"""The classes that users pass as a task's ``task_config``. Each validates its fields when it is constructed."""

from .distributed import Distributed, changeable_inputs, grace_in_pod, grace_seconds, node_range
from .keep import Keep
from .on_kubernetes import Kubernetes
from .on_sagemaker import SageMaker
from .values import Duration, seconds

__all__ = [
    "Distributed",
    "Duration",
    "Keep",
    "Kubernetes",
    "SageMaker",
    "changeable_inputs",
    "grace_in_pod",
    "grace_seconds",
    "node_range",
    "seconds",
]
