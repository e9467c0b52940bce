"""All that is particular to a framework. A new one is a module here with a ``FRAMEWORK``, and a ``FrameworkName``."""

from importlib import import_module
from typing import Any, get_args

from ..config.distributed import FrameworkName
from .framework import Framework
from .known_errors import KnownError

FRAMEWORKS: dict[str, type[Framework]] = {
    name: import_module(f".{name}", __name__).FRAMEWORK for name in get_args(FrameworkName)
}

# A task may use another framework beside the one that its config names, so the functions below ask all of them.


def recognise(class_names: set[str], text: str) -> KnownError | None:
    """Looks up an exception by the names of its base classes and its text."""
    known = (error for each in FRAMEWORKS.values() for error in each.known_errors)
    return next((error for error in known if error.matches(class_names, text)), None)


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
    """Returns a task's output in a form that works outside the job, or raises if it has none."""
    for convert in dict.fromkeys(each.portable for each in FRAMEWORKS.values()):  # A subclass may inherit its hook.
        value = convert(value)
    return value
