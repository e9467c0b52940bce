"""Decides which GPUs a rank has, and checks that its framework can use them.

Each task process finds and checks its host's GPUs before it joins the job. The coordinator then sends every rank the
list of ranks that see the same GPUs, from which each rank works out its own GPU.
"""

import functools
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec

from ..clusters import accelerators
from ..clusters.accelerators import Gpus
from ..errors import ClusterError
from ..limits import LIMITS


@dataclass(frozen=True)
class UsableGpus:
    """How many GPUs a framework can use, as reported by a probe subprocess."""

    count: int
    #: The framework's name and version, and the accelerator that it was built for.
    build: str
    is_built_for_gpus: bool
    #: The framework's own explanation of why it can use no GPU, if it gives one.
    reason: str = ""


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
    if torch := sys.modules.get("torch"):
        return Gpus.numbered(torch.cuda.device_count())  # device_count() uses NVML, and so does not initialize CUDA.
    usable = _ask(framework, frozenset(env.items())) if accelerators.has_gpu_driver() else None
    return Gpus.numbered(usable.count if isinstance(usable, UsableGpus) else 0)


def auto_ranks(gpus: Gpus, env: Mapping[str, str]) -> int:
    """Returns the ranks per host for ``nproc_per_node="auto"``: the GPUs, else the Neuron cores, else 1.

    CPUs are never counted, since a container sees more of them than it may use.
    """
    return len(gpus) or accelerators.neuron_cores(env) or 1


def check(framework: str, gpus: Gpus, env: Mapping[str, str], *, are_required: bool) -> tuple[Gpus, str | None]:
    """Returns the host's GPUs that the framework can use, and a warning if they are fewer than expected.

    ``are_required`` means that a registered task has asked for GPUs. If a GPU build of the framework can then use none
    of the host's GPUs, it raises ``ClusterError``, since the task would pay for GPUs and train on the CPU.
    """
    usable = _ask(framework, frozenset(env.items())) if gpus or are_required else None
    if usable is None:
        return gpus, None
    if isinstance(usable, str):
        return gpus, f"It is not known whether {framework} can use this host's {len(gpus)} GPU(s): {usable}"
    if usable.count >= max(len(gpus), 1):
        return gpus, None
    if not gpus:
        return gpus, f"The task asks for GPUs, but this host shows none, and {usable.build} finds none either."
    mismatch = f"{gpus.source} has {len(gpus)} GPU(s), but {usable.build} can use {usable.count or 'none'}"
    mismatch += f" ({usable.reason.rstrip('.')})." if usable.reason else "."
    if usable.count:
        return gpus.part(0, usable.count), f'{mismatch} If nproc_per_node is "auto", set it to {usable.count}.'
    if not usable.is_built_for_gpus:
        return gpus.part(
            0, 0
        ), f"{mismatch} It runs on the CPU. To use the GPUs, install a build that is made for them."
    fix = "Update the driver, or install a build for the CUDA version that nvidia-smi shows."
    if are_required:
        raise ClusterError(f"The task asks for GPUs. {mismatch} {fix}")
    return gpus.part(0, 0), f"{mismatch} It runs on the CPU. {fix}"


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
