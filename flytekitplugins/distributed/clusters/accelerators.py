"""Counts this host's accelerators without initialising CUDA or the Neuron runtime, which would not survive a fork."""

import glob
import json
import os
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace

from ..errors import ClusterError
from ..limits import LIMITS
from .variables import Env, excerpt, number, text

#: The variable that says how many GPUs each host must have. A registered task has the number that it asks for there.
GPUS_VARIABLE = "FLYTE_DISTRIBUTED_GPUS"
_CUDA, _HIP, _ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
#: The folders in which GKE and WSL put nvidia-smi. An image's PATH may lack them.
_TOOL_FOLDERS = ("/usr/local/nvidia/bin", "/usr/lib/wsl/lib")
#: The device files of the NVIDIA, AMD and WSL GPU drivers.
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


@dataclass(frozen=True)
class Gpus:
    """The GPUs that a process sees."""

    #: Each GPU's entry in the visibility variable, such as CUDA_VISIBLE_DEVICES.
    entries: tuple[str, ...] = ()
    #: An id for each GPU that is unique on the host. Indexes are not, since Slurm can show each task its GPU as 0.
    ids: tuple[str, ...] = ()
    variable: str = _CUDA
    #: Where the list of GPUs came from, for use in error messages.
    source: str = "this host"

    @classmethod
    def numbered(cls, count: int) -> "Gpus":
        return cls(numbers := tuple(map(str, range(count))), numbers)

    def __len__(self) -> int:
        return len(self.entries)

    def part(self, first: int, count: int) -> "Gpus":
        return replace(self, entries=self.entries[first : first + count], ids=self.ids[first : first + count])

    def as_variables(self) -> dict[str, str]:
        """Returns the environment variable that restricts a process to these GPUs."""
        return {self.variable: ",".join(self.entries)}


def find_gpus(env: Env) -> Gpus | None:
    """Returns the GPUs that CUDA or ROCm will see, or ``None`` if neither nvidia-smi nor a variable lists them."""
    # CUDA often works where nvidia-smi fails or hangs, so that is no sign of a host without GPUs.
    listing = None
    with suppress(ClusterError):
        listing = _output(env, "nvidia-smi", "--list-gpus")
    if listing is not None:
        lines = re.findall(r"^GPU .*", listing, re.MULTILINE)
        uuids = {str(index): line.partition("UUID: ")[2].rstrip(")") or line for index, line in enumerate(lines)}
        entries = _selected(env[_CUDA], len(lines)) if _CUDA in env else tuple(uuids)
        source = f"{_CUDA}={env[_CUDA]}" if len(entries) < len(lines) else "nvidia-smi's list"
        return Gpus(entries, tuple(uuids.get(entry, entry) for entry in entries), source=source)
    if name := next((each for each in (_HIP, _CUDA, _ROCR) if each in env), None):
        entries = _selected(env[name], None)
        # ROCm applies ROCR_VISIBLE_DEVICES first, and the HIP and CUDA variables index into the GPUs that remain.
        scope = f"task {env.get('SLURM_PROCID')}" if are_bound_to_the_task(env) else env.get(_ROCR, "")
        return Gpus(entries, tuple(f"{scope}/{entry}" for entry in entries), name, f"{name}={env[name]}")
    count = number(env, "SM_NUM_GPUS")
    return None if count is None else Gpus.numbered(count)


def requested_gpus(env: Env) -> int:
    return number(env, GPUS_VARIABLE) or 0


def may_have_gpus(env: Env) -> bool:
    return bool(requested_gpus(env) or _path_of(env, "nvidia-smi") or has_gpu_driver())


def has_gpu_driver() -> bool:
    return any(map(os.path.exists, _DRIVER_FILES))


def count_device_files() -> int:
    """Returns how many NVIDIA GPUs this machine or container was given, whether or not they work."""
    return len(glob.glob("/dev/nvidia[0-9]*"))


def are_bound_to_the_task(env: Env) -> bool:
    """Returns whether Slurm shows this task only its own GPUs. From Slurm 23.11 on, the TRES variables say so."""
    is_in_tres = any("gpu" in env.get(name, "") for name in ("SLURM_TRES_PER_TASK", "SLURM_TRES_BIND"))
    binding = text(env, "SLURM_GPU_BIND", "SLURM_TRES_BIND") or ""
    return not binding.endswith("none") and bool(is_in_tres or text(env, "SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND"))


def _selected(value: str, present: int | None) -> tuple[str, ...]:
    """Parses a value of CUDA_VISIBLE_DEVICES as CUDA does. An empty value selects no GPU."""
    visible: list[str] = []
    for entry in map(str.strip, value.split(",")):
        if re.fullmatch(r"[0-9]{1,9}", entry):
            entry = str(int(entry))
            valid = present is None or int(entry) < present
        else:
            valid = entry.startswith(("GPU-", "MIG-"))
        # CUDA stops at the first entry that names no device, such as -1, and sees nothing if one is repeated.
        if not valid:
            break
        if entry in visible:
            return ()
        visible.append(entry)
    return tuple(visible)


def neuron_cores(env: Env) -> int:
    if value := text(env, "NEURON_RT_VISIBLE_CORES"):
        cores: set[int] = set()
        for span in value.split(","):
            match = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", span.strip())
            if not match or int(match[1]) > int(match[2] or match[1]):
                raise ClusterError(f"NEURON_RT_VISIBLE_CORES must be like 0-3,8, but it is {excerpt(value)}.")
            cores.update(range(int(match[1]), int(match[2] or match[1]) + 1))
        return len(cores)
    if count := number(env, "NEURON_RT_NUM_CORES", "SM_NUM_NEURONS"):
        return count
    listing = _output(env, "neuron-ls", "-j")
    try:
        return sum(int(device["nc_count"]) for device in json.loads(listing or "[]"))
    except (ValueError, TypeError, KeyError):
        raise ClusterError(
            f"`neuron-ls -j` printed {excerpt(listing)}, not a list of devices. Set nproc_per_node to a number."
        ) from None


def _path_of(env: Env, program: str) -> str | None:
    return shutil.which(program, path=os.pathsep.join([env.get("PATH", os.defpath), *_TOOL_FOLDERS]))


def _output(env: Env, program: str, *arguments: str) -> str | None:
    """Returns the output of a tool such as nvidia-smi, or ``None`` if it is not installed or reports a failure."""
    if not (path := _path_of(env, program)):
        return None
    try:
        done = subprocess.run(
            [path, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=LIMITS.device_listing,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        message = f"{program} cannot count this host's devices: {error}. Check the driver."
        raise ClusterError(message, retryable=True) from None
    return done.stdout if done.returncode == 0 else None
