"""Stands in for torch on a machine with GPUs, and prints what it is asked to do with them."""

import os
from types import SimpleNamespace

__version__ = "2.13.0+cu130"
version = SimpleNamespace(cuda="13.0", hip=None)
device = str


def _count():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return int(os.environ["STAND_IN_GPUS"]) if visible is None else len(visible.split(",")) if visible else 0


cuda = SimpleNamespace(
    device_count=_count,
    is_available=lambda: _count() > 0,
    init=lambda: None,
    set_device=lambda chosen: print("device", chosen),
)
distributed = SimpleNamespace(init_process_group=lambda backend, **_: print("backend", backend))


def load(file, map_location=None):
    return map_location
