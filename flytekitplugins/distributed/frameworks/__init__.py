"""The code that is specific to torch, TensorFlow, JAX or MPI.

To add a framework, add a module here that defines ``FRAMEWORK``, and add the module's name to ``FrameworkName``.
"""

from importlib import import_module
from typing import Any, get_args

from ..config.distributed import FrameworkName
from .framework import Blame, Framework, KnownError

FRAMEWORKS: dict[str, type[Framework]] = {
    name: import_module(f".{name}", __name__).FRAMEWORK for name in get_args(FrameworkName)
}

# A task may use other frameworks than the one in its config, so the functions below consult every framework.


def recognise(class_names: set[str], text: str) -> KnownError | None:
    """Returns the known framework error that matches an exception's class names and text, or ``None``."""
    found = filter(None, (each.recognise(class_names, text) for each in FRAMEWORKS.values()))
    # JAX quotes a peer's CUDA error, which torch's table would take for this rank's own.
    return min(found, key=lambda error: error.blame is not Blame.PEER, default=None)


def preload_when_idle() -> list[str]:
    return [module for each in FRAMEWORKS.values() for module in each.preload_when_idle()]


def is_safe_to_fork() -> bool:
    return all(each.is_safe_to_fork() for each in FRAMEWORKS.values())


def is_connected() -> bool:
    return any(each.is_connected() for each in FRAMEWORKS.values())


def reseed() -> None:
    for each in FRAMEWORKS.values():
        each.reseed()


def portable(value: Any) -> Any:
    """Returns a task's output in a form that works outside the job, such as without DDP, or raises if there is none."""
    # A framework may inherit this hook from another, so duplicates are dropped.
    for convert in dict.fromkeys(each.portable for each in FRAMEWORKS.values()):
        value = convert(value)
    return value
