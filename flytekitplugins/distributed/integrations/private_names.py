"""Checks that a trainer's library has the private names that a callback uses, and replaces its methods for one run."""

import dis
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from inspect import isfunction, unwrap
from types import ModuleType
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..errors import DistributedError

#: The versions that the callbacks have been tested with, by the name of the extra. setup.py has the same ranges.
TESTED = {"lightning": ">=2.5,<2.7", "transformers": ">=4.50,<5.28"}


def require_version(library: ModuleType, extra: str) -> None:
    if Version(library.__version__).base_version not in SpecifierSet(TESTED[extra]):
        raise _unsupported(library, extra, "is outside the range that its callback can resume exactly")


def require_names(library: ModuleType, extra: str, names: Mapping[type, str]) -> None:
    """Raises unless each class has the methods and attributes that are listed for it, separated by spaces."""
    for owner, listed in names.items():
        for name in listed.split():
            if not hasattr(owner, name) and not _is_set_by_a_method(owner, name):
                raise _unsupported(library, extra, f"lacks {owner.__name__}.{name}, which its callback needs")


def _is_set_by_a_method(owner: type, name: str) -> bool:
    """Finds an attribute that only instances have, without making one."""
    codes = (unwrap(each).__code__ for base in owner.__mro__ for each in vars(base).values() if isfunction(each))
    steps = (step for code in codes if name in code.co_names for step in dis.get_instructions(code))
    return any(step.opname == "STORE_ATTR" and step.argval == name for step in steps)


def _unsupported(library: ModuleType, extra: str, why: str) -> DistributedError:
    package = library.__name__.partition(".")[0]
    return DistributedError(
        f"{package} {library.__version__} {why}. Install a release in the tested range: "
        f'pip install "{package}{TESTED[extra]}".'
    )


class Overrides:
    """Replaces attributes of individual objects while a trainer runs, and restores them afterwards."""

    def __init__(self) -> None:
        self._undoing = ExitStack()

    def replace(self, owner: object, name: str, value: Any) -> None:
        if name in vars(owner):
            self._undoing.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._undoing.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Replaces a method with ``wrapper``, which gets the original method as its first argument."""
        self.replace(owner, name, partial(wrapper, getattr(owner, name)))

    def undo(self) -> None:
        self._undoing.close()
