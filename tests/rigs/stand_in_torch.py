"""Stands in for torch on a machine with GPUs, and prints what it is asked to do with them.

``STAND_IN_GPUS`` is the number of GPUs on which CUDA starts, or "crash", or a file that holds either.
"""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

__version__ = "2.13.0+cu130"
version = SimpleNamespace(cuda="13.0", hip=None)
device = str
NOT_READY = "Unexpected error from cudaGetDeviceCount(). Did you run some? Error 802: system not yet initialized"


def on_a_host(folder, listed, usable=None):
    """Returns the variables of a host whose nvidia-smi lists so many GPUs, or fails if ``listed`` is ``None``."""
    from tests.rigs.commands import write
    from tests.rigs.components import PATH

    lines = "".join(f"GPU {n}: NVIDIA A10G (UUID: GPU-{n}f)\n" for n in range(listed or 0))
    script = "echo Failed to initialize NVML; exit 255" if listed is None else f"echo '{lines}'"
    write(folder / "nvidia-smi", f"#!/bin/sh\n{script}\n").chmod(0o755)
    env = {"PATH": f"{folder}:{PATH}"}
    if usable is not None:
        shutil.copy(__file__, folder / "torch.py")
        env |= {"PYTHONPATH": str(folder), "STAND_IN_GPUS": str(usable)}
    return env


def _count():
    usable, visible = os.environ["STAND_IN_GPUS"], os.environ.get("CUDA_VISIBLE_DEVICES")
    if (usable := Path(usable).read_text() if usable.startswith("/") else usable) == "crash":
        os._exit(139)
    count = int(usable)
    return count if visible is None else min(count, len(visible.split(",")) if visible else 0)


def _init():
    if not _count():
        raise RuntimeError(NOT_READY)


cuda = SimpleNamespace(
    device_count=_count,
    is_available=lambda: _count() > 0,
    is_initialized=lambda: False,
    init=_init,
    set_device=lambda chosen: print("device", chosen),
)


class distributed:
    class distributed_c10d:
        _get_default_timeout = staticmethod(lambda backend: None)

    init_process_group = staticmethod(lambda backend, **_: print("backend", backend))


def load(file, map_location=None):
    return map_location
