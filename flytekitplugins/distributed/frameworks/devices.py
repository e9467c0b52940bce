"""Decides which GPUs a rank has, and checks that its framework can use them.

Each task process finds and checks its host's GPUs before it joins the job, and checks them again before a restart. The
coordinator sends every rank the list of ranks that see the same GPUs, from which each rank works out its own GPU.
"""

import functools
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec

from ..clusters import accelerators
from ..clusters.accelerators import GPUS_VARIABLE, Gpus
from ..errors import ClusterError
from ..limits import LIMITS

CHECK_THE_DRIVER = (
    "See what nvidia-smi shows on that host. If its driver is older than the build's CUDA, update the driver or "
    "install a build for an older CUDA."
)


@dataclass(frozen=True)
class UsableGpus:
    """How many GPUs a framework can use, as reported by a probe subprocess."""

    count: int
    #: The framework's name and version, and the accelerator that it was built for.
    build: str
    is_built_for_gpus: bool
    #: The framework's own explanation of why it can use no GPU, if it gives one.
    reason: str = ""

    def describe(self) -> str:
        reason = self.reason.partition("\n")[0].rstrip(".")
        return f"{self.build} can use {self.count or 'none'}" + (f" ({reason:.400})" if reason else "")


@dataclass(frozen=True)
class GpuShare:
    """Says how a rank shares GPUs: ``sharers`` ranks on its host see the same GPUs, and it is number ``index``."""

    #: The number of GPUs that the rank can see.
    visible: int = 0
    index: int = 0
    sharers: int = 1
    #: Whether every rank of the job has a GPU to itself, which NCCL requires.
    has_each_rank_its_own: bool = False


def find(framework: str, env: Mapping[str, str]) -> Gpus:
    """Returns this host's GPUs, from the vendor's tool or environment variables, or else from the framework."""
    if (gpus := accelerators.find_gpus(env)) is not None:
        return gpus
    usable = _ask(framework, frozenset(env.items())) if accelerators.may_have_gpus(env) else None
    return Gpus.numbered(usable.count if isinstance(usable, UsableGpus) else 0)


def auto_ranks(gpus: Gpus, env: Mapping[str, str]) -> int:
    """Returns the ranks per host for ``nproc_per_node="auto"``: the GPUs, else the Neuron cores, else 1.

    CPUs are never counted, since a container sees more of them than it may use.
    """
    return len(gpus) or accelerators.neuron_cores(env) or 1


def check(framework: str, gpus: Gpus, env: Mapping[str, str]) -> tuple[Gpus, str | None]:
    """Returns those of the host's GPUs that the framework can use, and a warning if they are not all.

    If the task has asked for more, it raises a retryable ``ClusterError``, since the next attempt may get a sound node.
    """
    # Some clusters give Neuron devices to a task that asks for GPUs.
    if (requested := accelerators.requested_gpus(env)) and not gpus and accelerators.neuron_cores(env):
        requested = 0
    usable = _ask(framework, frozenset(env.items())) if gpus or requested else None
    shown = f"{gpus.source} has {len(gpus) or 'none'}"
    if isinstance(usable, UsableGpus) and usable.is_built_for_gpus and usable.count < requested:
        raise _too_few(requested, f"{shown}, and {usable.describe()}")
    # Without a GPU build of the framework, nothing may be able to count a driver's GPUs, as with AMD's.
    is_uncounted = not (gpus or isinstance(usable, str)) and accelerators.has_gpu_driver()
    if len(gpus) < requested and not is_uncounted:
        raise _too_few(requested, shown)
    if isinstance(usable, str):
        return gpus, f"It is not known whether {framework} can use this host's {len(gpus)} GPU(s): {usable}"
    if usable is None or usable.count >= len(gpus):
        return gpus, None
    if usable.count:
        advice = f'If nproc_per_node is "auto", set it to {usable.count}.'
    elif usable.is_built_for_gpus:
        advice = f"It runs on the CPU. {CHECK_THE_DRIVER}"
    else:
        advice = "It runs on the CPU. To use the GPUs, install a build that is made for them."
    return gpus.part(0, usable.count), f"Not all GPUs are used: {shown}, but {usable.describe()}. {advice}"


def _too_few(requested: int, found: str) -> ClusterError:
    return ClusterError(
        f"The task asks for {requested} GPU(s) on each host, but {found}. {CHECK_THE_DRIVER} If the task is meant to "
        f"run with fewer, set {GPUS_VARIABLE} to their number in its environment.",
        retryable=True,
    )


def describe_loss(framework: str, gpus: Gpus, env: Mapping[str, str]) -> str | None:
    """Asks the framework anew, and says what has changed if it can no longer use all of ``gpus``.

    A GPU that has failed may be gone by the restart, and a framework that finds none trains on the CPU.
    """
    before, now = (ask(framework, frozenset(env.items())) for ask in (_ask, _ask.__wrapped__))
    if not isinstance(before, UsableGpus) or now is None or (isinstance(now, UsableGpus) and now.count >= len(gpus)):
        return None
    change = f"{framework} cannot count them: {now}" if isinstance(now, str) else now.describe()
    return f"had {len(gpus)} GPU(s) when the job began, and now {change}"


def share_of(rank: int, views: Sequence[tuple[int, int]]) -> GpuShare:
    """Returns a rank's position among the ranks that see the same GPUs.

    ``views`` has, for each rank, an id of the set of GPUs that it sees, and the number of GPUs in that set.
    """
    ranks_by_view: dict[tuple[int, int], list[int]] = {}
    for each, view in enumerate(views):
        ranks_by_view.setdefault(view, []).append(each)
    sharers = ranks_by_view[views[rank]]
    has_each_its_own = all(count >= len(ranks) for (_, count), ranks in ranks_by_view.items())
    return GpuShare(views[rank][1], sharers.index(rank), len(sharers), has_each_its_own)


def guess_share(visible: int, local_rank: int, local_ranks: int, env: Mapping[str, str]) -> GpuShare:
    """Guesses a rank's GPU from its local rank, outside a job, where the ranks' visible GPUs cannot be compared."""
    if accelerators.are_bound_to_the_task(env):
        return GpuShare(visible, has_each_rank_its_own=visible > 0)
    return GpuShare(visible, local_rank, local_ranks, visible >= local_ranks)


def hide_other_ranks_gpus(share: GpuShare) -> None:
    """Hides the other ranks' GPUs, because TensorFlow and JAX claim most of the memory of every GPU that they see."""
    if 1 < share.sharers <= share.visible:
        gpus, size = accelerators.find_gpus(os.environ) or Gpus.numbered(share.visible), share.visible // share.sharers
        os.environ.update(gpus.part(share.index * size, size).as_variables())


@functools.cache
def _ask(framework: str, env: frozenset[tuple[str, str]]) -> UsableGpus | str | None:
    """Asks the framework, in a subprocess, which GPUs it can use.

    Returns the answer, or a text that says why there is none, or ``None`` if the framework is not installed. Asking
    initializes the GPU driver, after which a process can neither fork nor choose other GPUs.
    """
    variables = {**dict(env), "PYTHONPATH": os.pathsep.join(sys.path), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, "-m", f"{__package__}.gpu_probe", framework]
    try:
        done = subprocess.run(
            command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=LIMITS.gpu_check
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    try:
        answer: UsableGpus | None = msgspec.json.decode(done.stdout.rpartition(b"\0")[2], type=UsableGpus | None)
    except msgspec.DecodeError:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return f"asking it ended with exit status {done.returncode}. {last_line:.300}"
    return answer
