"""``Kubernetes``, the options for a task that runs on the Flyte cluster itself."""

from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

from .values import Duration, check_duration, seconds

#: Flyte's run policy holds seconds in 32 bits.
LONGEST = 2**31 - 1
#: Seconds between the end of the ranks' grace period and SIGKILL, for storing the error.
TIME_TO_REPORT = 10
#: Flyte polls a job, and takes one that has vanished for a failure.
SHORTEST_TTL = 300

CleanPodPolicy = Literal["running", "none", "all"]


@dataclass(frozen=True, kw_only=True)
class Kubernetes:
    """Run a registered task on the Flyte cluster itself: a pod for one host, a PyTorchJob for several.

    Args:
        ttl_after_finished: How long a finished PyTorchJob and its pods are kept; at least five minutes, so that Flyte
            can read the job. Flyte itself removes a single pod.
        active_deadline: How long an attempt may run before it is stopped as by SIGTERM, with time to save.
        clean_pod_policy: Which pods of a finished PyTorchJob are deleted, and their logs with them.
    """

    #: A pod has 30 s between SIGTERM and SIGKILL; the rest is for storing the error.
    _default_grace: ClassVar[float] = 20

    ttl_after_finished: Duration | None = None
    active_deadline: Duration | None = None
    clean_pod_policy: CleanPodPolicy = "running"

    def __post_init__(self) -> None:
        if self.clean_pod_policy not in get_args(CleanPodPolicy):
            raise ValueError(
                f"clean_pod_policy must be one of {get_args(CleanPodPolicy)}, got {self.clean_pod_policy!r}."
            )
        for name in ("ttl_after_finished", "active_deadline"):
            if (value := getattr(self, name)) is not None:
                check_duration(name, value)
                if seconds(value) > LONGEST:
                    raise ValueError(f"{name} must be at most {LONGEST} seconds, got {value!r}. Use None for no limit.")
