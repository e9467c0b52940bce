from dataclasses import dataclass
from typing import ClassVar

from .values import Duration, check_duration, seconds

#: Flyte's run policy holds seconds in 32 bits.
_LONGEST = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class Kubernetes:
    """Run a registered task on the Flyte cluster itself: a pod for one host, a PyTorchJob for several.

    Args:
        ttl_after_finished: How long a finished PyTorchJob and its pods are kept. Flyte itself removes a single pod.
        active_deadline: How long the job may run before Kubernetes ends it.
    """

    #: A pod has 30 s between SIGTERM and SIGKILL; the rest is for storing the error.
    _default_grace: ClassVar[float] = 20

    ttl_after_finished: Duration | None = None
    active_deadline: Duration | None = None

    def __post_init__(self) -> None:
        for name in ("ttl_after_finished", "active_deadline"):
            if (value := getattr(self, name)) is not None:
                check_duration(name, value)
                if seconds(value) > _LONGEST:
                    raise ValueError(
                        f"{name} must be at most {_LONGEST} seconds, got {value!r}. Use None for no limit."
                    )
