"""Count this host's accelerators without starting CUDA or the Neuron runtime, which would not survive a fork."""

import json
import re
import shutil
import subprocess

from ..errors import ClusterError
from .variables import Env, excerpt, number, text


def auto_nproc(env: Env) -> int:
    """Ranks per host for ``nproc_per_node="auto"``. Never the CPUs, of which a container sees more than it may use."""
    return len(visible_gpus(env)) or neuron_cores(env) or 1


def visible_gpus(env: Env) -> list[str]:
    """The GPUs that CUDA will see, as entries for ``CUDA_VISIBLE_DEVICES``."""
    listing = _output(env, "nvidia-smi", "--list-gpus")
    present = None if listing is None else [str(n) for n in range(len(re.findall(r"^GPU ", listing, re.MULTILINE)))]
    if "CUDA_VISIBLE_DEVICES" not in env:
        return [str(index) for index in range(number(env, "SM_NUM_GPUS") or 0)] if present is None else present
    visible: list[str] = []
    for entry in map(str.strip, env["CUDA_VISIBLE_DEVICES"].split(",")):
        if re.fullmatch(r"[0-9]{1,9}", entry):
            entry = str(int(entry))
            valid = present is None or entry in present
        else:
            valid = entry.startswith(("GPU-", "MIG-"))
        # CUDA stops at the first entry that names no device, such as -1, and sees nothing if one is repeated.
        if not valid:
            break
        if entry in visible:
            return []
        visible.append(entry)
    return visible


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


def _output(env: Env, program: str, *arguments: str) -> str | None:
    """What a vendor's tool prints: ``None`` if it is not installed, and nothing if it finds no driver or device."""
    path = shutil.which(program, path=env.get("PATH"))
    if not path:
        return None
    try:
        done = subprocess.run(
            [path, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ClusterError(f"{program} cannot count this host's devices: {error}. Check the driver.") from None
    return done.stdout if done.returncode == 0 else ""
