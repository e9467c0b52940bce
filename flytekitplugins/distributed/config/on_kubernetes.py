"""Defines ``Kubernetes``, the options for a task that runs on the Flyte cluster itself."""

from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

from .values import Duration, check_duration, seconds

#: The largest number that Flyte's run policy can hold, since its fields have 32 bits.
LONGEST = 2**31 - 1
#: The seconds between the end of the ranks' grace period and SIGKILL, in which the task stores its error.
TIME_TO_REPORT = 10
#: The termination grace period of a pod whose task asks for none. A spot instance on AWS gets two minutes' notice.
TERMINATION_GRACE = 120
#: The default ``grace_period`` in a pod. It is set in the pod's template, beside the termination grace period that it
#: follows from, so that the two agree also under an overriding template or one that an earlier release has registered.
GRACE_VARIABLE = "FLYTE_DISTRIBUTED_POD_GRACE"
#: The fewest seconds that a finished PyTorchJob is kept. Flyte polls the job, and fails the task if the job is gone.
SHORTEST_TTL = 300

CleanPodPolicy = Literal["running", "none", "all"]


@dataclass(frozen=True, kw_only=True)
class Kubernetes:
    """A target that runs a registered task on the Flyte cluster: as a pod for one host, as a PyTorchJob for several.

    Durations are seconds or a ``timedelta``.

    Args:
        ttl_after_finished: How long a finished PyTorchJob and its pods are kept. Less than five minutes counts as five,
            so that Flyte can read the job's result. It does nothing for a single pod, which Flyte removes.
        active_deadline: How long an attempt may run. It is then stopped as by SIGTERM, with time to save.
        clean_pod_policy: Which pods of a finished PyTorchJob are deleted, along with their logs: ``"running"``,
            ``"none"`` or ``"all"``.

    Raises:
        ValueError: If a value is invalid.

    Example::

        Distributed(nnodes=4, target=Kubernetes(active_deadline=timedelta(days=2)))
    """

    #: The default ``grace_period`` where the plugin has not set the time between SIGTERM and SIGKILL. That is 30 s by
    #: default under Kubernetes and Slurm.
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
