"""What a rank needs before the task's code runs, one file per framework."""

from .framework import Framework
from .jax import Jax
from .open_mpi import Mpi
from .pytorch import Torch
from .tensorflow import TensorFlow

FRAMEWORKS: dict[str, type[Framework]] = {"torch": Torch, "tensorflow": TensorFlow, "jax": Jax, "mpi": Mpi}

__all__ = ["FRAMEWORKS", "Framework"]
