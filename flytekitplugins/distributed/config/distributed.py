"""Defines ``Distributed``, the config of a distributed task, and validates its fields."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal, get_args

from .keep import Keep
from .on_kubernetes import GRACE_VARIABLE, TERMINATION_GRACE, TIME_TO_REPORT, Kubernetes
from .on_sagemaker import SageMaker
from .values import Duration, check_duration, check_int, is_int, seconds

FrameworkName = Literal["torch", "tensorflow", "jax", "mpi"]

_SHORTEST_HOST_TIMEOUT = 3


@dataclass(frozen=True, kw_only=True)
class Distributed:
    """A task config that runs the task's function on ``nnodes`` hosts with ``nproc_per_node`` ranks each.

    A local run simulates the hosts with real processes. Durations are seconds or a ``timedelta``.

    Args:
        nnodes: The number of hosts, or ``"min:max"`` for elastic membership under torchrun. Elastic membership needs
            torch, the ``Kubernetes`` target and ``max_restarts`` of 1 or more.
        nproc_per_node: The number of ranks per host. ``"auto"`` is the number of visible GPUs, else of Neuron cores,
            else 1; it is always 1 for TensorFlow and JAX.
        framework: The framework to set the ranks up for: ``"torch"``, ``"tensorflow"``, ``"jax"`` or ``"mpi"``.
        target: Where the task runs once it is registered: :class:`Kubernetes` or :class:`SageMaker`.
        output_rank: The rank whose return value is the task's output. ``-1`` is the last rank, and ``"all"`` merges the
            values of all ranks.
        max_restarts: How often all ranks may be restarted on the same hosts after a failure. A restart runs the
            function from its beginning, so load a checkpoint there.
        join_timeout: How long the hosts may take, in all, to look up host 0, connect and join the job.
        host_timeout: How long a host may be silent before it counts as lost; at least 3 s. A host whose connection has
            broken gets a third of this time to reconnect.
        hang_timeout: Fail the job when no rank has called ``report()`` for this long. The clock starts at the first
            report. By default there is no limit.
        grace_period: How long the ranks have to save after SIGTERM. By default 110 s in a Kubernetes pod, or 10 s
            less than the termination grace period in its template; 90 s on SageMaker; and 20 s elsewhere.
        checkpoint_dir: A path or URI for checkpoints that all hosts can reach. By default Flyte's checkpoint storage.
            ``{inputs.NAME}`` in it stands for that input's value, and ``{inputs}`` for a hash of all inputs.
        inputs_may_change: The task inputs that may differ when a run resumes from another run's checkpoint, or ``True``
            for all. A difference in any other input is an error. ``{inputs}`` does not hash these inputs.
        keep_checkpoints: Which checkpoints are kept. By default the last two.
        log_ranks: The ranks whose printed output is shown. By default all.

    Raises:
        ValueError: If a value is invalid, or two values do not go together.

    Example::

        @task(task_config=Distributed(nnodes=2, nproc_per_node=8, max_restarts=1), retries=3)
        def train() -> int:
            return get_context().world_size
    """

    nnodes: int | str = 1
    nproc_per_node: int | Literal["auto"] = "auto"
    framework: FrameworkName = "torch"
    target: Kubernetes | SageMaker = field(default_factory=Kubernetes)
    output_rank: int | Literal["all"] = 0
    max_restarts: int = 0
    join_timeout: Duration = timedelta(minutes=15)
    host_timeout: Duration = timedelta(seconds=30)
    hang_timeout: Duration | None = None
    grace_period: Duration | None = None
    checkpoint_dir: str | os.PathLike[str] | None = None
    inputs_may_change: Sequence[str] | bool = ()
    keep_checkpoints: Keep = field(default_factory=Keep)
    log_ranks: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.framework not in get_args(FrameworkName):
            raise ValueError(f"framework must be one of {get_args(FrameworkName)}, got {self.framework!r}.")
        if not isinstance(self.target, Kubernetes | SageMaker):
            raise ValueError(f"target must be Kubernetes(...) or SageMaker(...), got {self.target!r}.")
        check_int("max_restarts", self.max_restarts, 0)
        check_duration("join_timeout", self.join_timeout)
        check_duration("host_timeout", self.host_timeout)
        if seconds(self.host_timeout) < _SHORTEST_HOST_TIMEOUT:
            raise ValueError(
                f"host_timeout is {seconds(self.host_timeout):g} s, which a healthy host's pauses can exceed. Use at "
                f"least {_SHORTEST_HOST_TIMEOUT} s."
            )
        if self.hang_timeout is not None:
            check_duration("hang_timeout", self.hang_timeout)
        if self.grace_period is not None:
            check_duration("grace_period", self.grace_period, allow_zero=True)
            if isinstance(self.target, SageMaker) and seconds(self.grace_period) > SageMaker._longest_grace:
                raise ValueError(
                    f"grace_period is {seconds(self.grace_period):g} s, but SageMaker kills a job 120 s after its stop "
                    f"signal, and storing the error takes time too. Use at most {SageMaker._longest_grace:g} s."
                )
        if self.checkpoint_dir is not None:
            object.__setattr__(self, "checkpoint_dir", checked_location("checkpoint_dir", self.checkpoint_dir))
        if self.inputs_may_change is not True:
            names = self.inputs_may_change or ()
            if not (isinstance(names, list | tuple | set | frozenset) and all(isinstance(each, str) for each in names)):
                raise ValueError(f'inputs_may_change must be True, or names such as ("steps",), got {names!r}.')
            object.__setattr__(self, "inputs_may_change", tuple(sorted(set(names))))
        if not isinstance(self.keep_checkpoints, Keep):
            raise ValueError(f"keep_checkpoints must be a Keep, such as Keep(last=3), got {self.keep_checkpoints!r}.")
        self._check_shape()
        self._check_ranks()

    def _check_shape(self) -> None:
        if self.nproc_per_node != "auto" and not (is_int(self.nproc_per_node) and self.nproc_per_node >= 1):
            raise ValueError(
                f'nproc_per_node must be a whole number of at least 1 or "auto", got {self.nproc_per_node!r}.'
            )
        fewest, most = node_range(self)
        if fewest == most:
            return
        elastic = f"nnodes={self.nnodes!r} is elastic membership, which"
        if self.framework != "torch":
            raise ValueError(f'{elastic} needs framework="torch", not {self.framework!r}. Use nnodes={most}.')
        if not isinstance(self.target, Kubernetes):
            raise ValueError(f"{elastic} needs target=Kubernetes(). Use nnodes={most}.")
        if self.max_restarts < 1:
            raise ValueError(f"{elastic} restarts the ranks when a host leaves. Set max_restarts to 1 or more.")

    def _check_ranks(self) -> None:
        if self.output_rank != "all" and not (is_int(self.output_rank) and self.output_rank >= -1):
            raise ValueError(f'output_rank must be a rank, -1 for the last one, or "all", got {self.output_rank!r}.')
        if self.log_ranks is not None:
            if not isinstance(self.log_ranks, list | tuple | set | frozenset | range):
                raise ValueError(f"log_ranks must be a list of ranks, such as [0], got {self.log_ranks!r}.")
            for rank in self.log_ranks:
                check_int("Each of log_ranks", rank, 0)
            object.__setattr__(self, "log_ranks", tuple(sorted(set(self.log_ranks))))
        if self.nproc_per_node == "auto":
            return
        fewest, most = node_range(self)
        for name, rank, hosts in (
            ("output_rank", 0 if self.output_rank == "all" else self.output_rank, fewest),
            ("log_ranks", max(self.log_ranks or (0,)), most),
        ):
            if rank >= hosts * self.nproc_per_node:
                raise ValueError(
                    f"{name} names rank {rank}, but {hosts} host(s) x {self.nproc_per_node} rank(s) are numbered "
                    f"0 to {hosts * self.nproc_per_node - 1}."
                )


def checked_location(name: str, given: object) -> str:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not (isinstance(text, str) and text.strip()) or re.search(r"[\x00-\x1f]", text):
        raise ValueError(f"{name} must be a path or a URI, with no control characters, got {given!r}.")
    # A mistyped URI such as "s3:/bucket" would be taken for a local folder, and the checkpoints lost with the pod.
    is_mistyped = re.match(r"\s*([a-z][a-z0-9+.-]+:[/\\]|(s3a?|gs|gcs|abfss?|az)(:|//))", text, re.IGNORECASE)
    if (is_mistyped or "://" in text) and not re.match(
        r"file:///|[a-z][a-z0-9+.-]*://[^/\s]|(?!s3|gs|gcs|abfs|az)\w+:///", text
    ):
        advice = " A pathlib.Path drops one of the two slashes, so pass a string." if text is not given else ""
        raise ValueError(
            f'{name}={text!r} is no valid URI. Write it as in "s3://bucket/folder", or begin a local '
            f'folder\'s name with "./".{advice}'
        )
    return text


def changeable_inputs(config: Distributed, names: Iterable[str]) -> set[str]:
    """Returns the input names, among ``names``, that ``inputs_may_change`` allows to differ between runs."""
    allowed = config.inputs_may_change
    return {name for name in names if (allowed if isinstance(allowed, bool) else name in allowed)}


def node_range(config: Distributed) -> tuple[int, int]:
    """Returns the minimum and maximum number of hosts. The two differ only with elastic membership."""
    if match := re.fullmatch(r"([0-9]+)(?::([0-9]+))?", str(config.nnodes)):
        fewest, most = int(match[1]), int(match[2] or match[1])
        if 1 <= fewest <= most:
            return fewest, most
    raise ValueError(f'nnodes must be a whole number of at least 1 or a range such as "2:4", got {config.nnodes!r}.')


def grace_seconds(config: Distributed) -> float:
    if config.grace_period is not None:
        return seconds(config.grace_period)
    in_pod = os.environ.get(GRACE_VARIABLE, "") if isinstance(config.target, Kubernetes) else ""
    return int(in_pod) if in_pod.isdecimal() else config.target._default_grace


def grace_in_pod(config: Distributed, termination_grace: int | None) -> float:
    """Returns ``grace_period`` for a pod whose template has the given termination grace period, or has none."""
    if config.grace_period is not None:
        return seconds(config.grace_period)
    return max(0, (TERMINATION_GRACE if termination_grace is None else termination_grace) - TIME_TO_REPORT)
