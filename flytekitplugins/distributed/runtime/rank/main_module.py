"""Runs a script or a module as ``__main__`` in this process.

``runpy`` puts the earlier ``__main__`` back after the script's last line, when its threads and exit handlers may still
need to pickle its classes.
"""

import builtins
import os
import pkgutil
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from importlib.util import find_spec, module_from_spec
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ...errors import DistributedError

#: The classes and functions of scripts that have ended, for as long as something else refers to them.
_left_behind: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


def first_on_path(script: str) -> str:
    """The entry that Python puts first in ``sys.path`` for a file, a folder or a zip file."""
    return _absolute(script) if _holds_modules(script) else os.path.dirname(os.path.realpath(script))


def run_file(script: str) -> None:
    path = _absolute(script)
    if finder := _holds_modules(path):
        _run_spec(finder.find_spec("__main__"), f"{path} has no __main__.py to run.")
        return
    main = ModuleType("__main__")
    loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __cached__=None)
    # get_code() would leave a compiled copy of a source file in __pycache__.
    is_source = isinstance(loader, SourceFileLoader)
    _run(main, compile(loader.get_data(path), path, "exec") if is_source else loader.get_code("__main__"))


def run_module(name: str) -> None:
    spec: Any = find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = find_spec(name := f"{name}.__main__")
    sys.argv[0] = spec.origin if spec else name
    _run_spec(spec, f"There is no module named {name} in {os.getcwd()} or among the installed packages.")


@contextmanager
def restoring_main() -> Iterator[None]:
    """After the block the earlier ``__main__`` is back, and pickle still finds the script's classes through it."""
    before = sys.modules["__main__"]
    try:
        yield
    finally:
        names = vars(sys.modules["__main__"])
        _make_main(before)
        _left_behind.update({name: each for name, each in names.items() if isinstance(each, type | FunctionType)})
        vars(before).setdefault("__getattr__", _find_left_behind)


def _find_left_behind(name: str) -> Any:
    if getattr(found := _left_behind.get(name), "__module__", None) != "__main__":
        raise AttributeError(f"module '__main__' has no attribute {name!r}")
    return found


def _absolute(path: str) -> str:
    """As Python does, this keeps ``..``, whose meaning a symbolic link can change."""
    return os.path.join(os.getcwd(), path)


def _holds_modules(path: str) -> Any:
    return pkgutil.get_importer(_absolute(path))


def _run_spec(spec: Any, absence: str) -> None:
    if spec is None or spec.loader is None:
        raise DistributedError(absence)
    main = module_from_spec(spec)
    main.__name__ = "__main__"
    _run(main, spec.loader.get_code(spec.name))


def _run(main: ModuleType, code: CodeType | None) -> None:
    assert code
    vars(main).update(__builtins__=builtins, __annotations__={})
    _make_main(main)
    exec(code, vars(main))


def _make_main(main: ModuleType) -> None:
    # A spawned worker runs the script under the second name, and so pickles the script's classes under it.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
