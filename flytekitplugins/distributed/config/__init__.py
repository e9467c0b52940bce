"""What users write in ``task_config``. Everything is checked when it is built."""

from .distributed import Distributed, grace_seconds, node_range
from .kubernetes import Kubernetes
from .values import Duration, seconds

__all__ = ["Distributed", "Duration", "Kubernetes", "grace_seconds", "node_range", "seconds"]
