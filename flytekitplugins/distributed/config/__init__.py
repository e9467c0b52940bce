"""What users write in ``task_config``. Everything is checked when it is built."""

from .distributed import Distributed, changeable_inputs, grace_seconds, node_range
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
    "grace_seconds",
    "node_range",
    "seconds",
]
