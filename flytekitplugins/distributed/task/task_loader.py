"""Loads the task in a rank, by importing its module or else by unpickling it.

Importing is preferred, since pickling copies the module's globals. A rank therefore runs the code that is on disk, so
this module also finds the source files that were edited after the task process imported them.
"""

import ast
import hashlib
import importlib
import importlib.machinery
import importlib.util
import io
import marshal
import multiprocessing  # noqa: F401  (it makes __mp_main__ another name of __main__, for what ranks pickle)
import os
import site
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from ..errors import DistributedError

_NOT_THE_USERS = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    f"{Path(__file__).parents[1]}/",
)


@dataclass(frozen=True)
class Loaded:
    """A reference to a task that is already loaded, because the rank runs inside the task process."""

    task: Any

    def load(self) -> Any:
        return self.task


@dataclass(frozen=True)
class Imported:
    """A reference to a task that a rank loads by importing the task's module."""

    module: str
    file: str
    package: str | None
    attribute: str
    #: The SDK's task class, of which the imported attribute must be an instance.
    kind: type

    def load(self) -> Any:
        _make_importable(self.module, self.file)
        task = _unwrapped(getattr(self._import(), self.attribute, None), self.kind)
        if task is None:
            raise DistributedError(f"{self.file} no longer defines the task {self.attribute}. Was it edited?")
        return task

    def _import(self) -> ModuleType:
        if self.module != "__main__" and _is_found_by_name(self.module, self.file):
            return importlib.import_module(self.module)
        # A script is imported as __mp_main__, so that its `if __name__ == "__main__":` block does not run.
        name = "__mp_main__" if self.module == "__main__" else self.module
        loader = importlib.machinery.SourceFileLoader(name, self.file)
        spec = importlib.util.spec_from_file_location(name, self.file, loader=loader)
        assert spec
        module = sys.modules[name] = sys.modules[self.module] = importlib.util.module_from_spec(spec)
        module.__package__ = self.package
        if self.module == "__main__":
            # Clearing __spec__ makes multiprocessing's spawned workers load the script by path, not by module name.
            module.__spec__ = None
        loader.exec_module(module)
        return module


@dataclass(frozen=True)
class Pickled:
    """A pickled task, for ranks that cannot import it, as when it is defined in a notebook or inside a function."""

    data: bytes
    module: str
    file: str | None

    def load(self) -> Any:
        if self.file:
            _make_importable(self.module, self.file)
        return cloudpickle.loads(self.data)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that keeps the source file name of each function."""

    def reducer_override(self, value: object) -> Any:
        # cloudpickle drops the name of the code's file, and with it the source lines of a traceback.
        return (marshal.loads, (marshal.dumps(value),)) if type(value) is CodeType else super().reducer_override(value)


Reference = Loaded | Imported | Pickled


def refer_to(task: Any, home: str, kind: type, is_it: Callable[[Any], bool], *elsewhere: str) -> Imported | Pickled:
    """Returns a reference by which ranks can load the task: an import if possible, otherwise a pickle.

    To find an import, the modules ``home``, ``elsewhere`` and ``__main__`` are searched in order for an instance of the
    class ``kind`` for which ``is_it`` returns true.
    """
    for name in (home, *elsewhere, "__main__"):
        module = sys.modules.get(name)
        if module and (file := _file_of(module)):
            found = {key: _unwrapped(value, kind) for key, value in list(vars(module).items())}
            attributes = {key for key, each in found.items() if each is not None and is_it(each)}
            if name == "__main__" and attributes:
                attributes &= _safe_to_import_from_script(module, file)
            if attributes:
                return Imported(name, file, module.__package__, min(attributes), kind)
    try:
        _Pickler(data := io.BytesIO()).dump(task)
        return Pickled(data.getvalue(), home, _file_of(sys.modules.get(home)))
    except Exception as error:
        raise DistributedError(
            f"The ranks cannot import {task.name}, and it cannot be pickled either ({error}). Define it at the top "
            'level of a file, and call it under `if __name__ == "__main__":`.'
        ) from error


def imports(module: str, package: str) -> bool:
    """Returns whether a loaded module imports the package, directly or indirectly, judging by its globals."""
    # Flyte's and this plugin's modules are skipped, since they import a framework only if it is already loaded.
    skipped = {*sys.stdlib_module_names, "flyte", "flytekit", "flytekitplugins"}
    pending, seen = [module], {module}
    while pending:
        for value in list(getattr(sys.modules.get(pending.pop()), "__dict__", {}).values()):
            is_defined = type(value) is FunctionType or issubclass(type(value), type)
            name = value.__name__ if type(value) is ModuleType else (value if is_defined else type(value)).__module__
            if (top := str(name).partition(".")[0]) == package:
                return True
            if name not in seen and top not in skipped:
                seen.add(name)
                pending.append(name)
    return False


def _file_of(module: ModuleType | None) -> str | None:
    file = getattr(module, "__file__", None)
    return os.path.abspath(file) if file and os.path.isfile(file) else None


def _unwrapped(value: Any, kind: type) -> Any:
    # The checks use type(), since isinstance() would make a lazy module load.
    for _ in range(100):
        if type(value) is not FunctionType:
            break
        value = getattr(value, "__wrapped__", None)
    return value if issubclass(type(value), kind) else None


def _safe_to_import_from_script(script: ModuleType, file: str) -> set[str]:
    """Returns the names that a script defines outside its ``__main__`` block, which a rank can import.

    Returns no names if importing the script would call the task again.
    """
    statements = ast.parse(Path(file).read_bytes()).body
    guards = [each for each in statements if isinstance(each, ast.If) and "__main__" in ast.unparse(each.test)]
    for frame, line in traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0]):
        at_top_level = frame.f_globals is vars(script) and frame.f_code.co_name == "<module>"
        if at_top_level and not any(guard.lineno <= line <= (guard.end_lineno or 0) for guard in guards):
            return set()
    names = set()
    for statement in statements:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
            names.add(statement.name)
        elif isinstance(statement, ast.Assign):
            names.update(target.id for target in statement.targets if isinstance(target, ast.Name))
    return names


def _make_importable(module: str, file: str) -> None:
    # `pyflyte run` removes the task's folder from sys.path after importing the file, so the rank must add it back.
    path = Path(file).parent if Path(file).stem == "__init__" else Path(file).with_suffix("")
    parts = tuple(module.split("."))
    if path.parts[-len(parts) :] == parts and (root := str(path.parents[len(parts) - 1])) not in sys.path:
        sys.path.insert(0, root)


def _is_found_by_name(module: str, file: str) -> bool:
    with suppress(ModuleNotFoundError, ValueError, OSError):
        spec = importlib.util.find_spec(module)
        return bool(spec and spec.origin and os.path.samefile(spec.origin, file))
    return False


@dataclass(frozen=True)
class _SourceFile:
    """A source file as it was when the task process imported it."""

    #: The module's spec, kept to detect ``importlib.reload()``, which replaces it.
    spec: object
    file: str
    digest: bytes | None


_imported: dict[str, _SourceFile] = {}


def record_imports() -> None:
    """Records a hash of each imported source file of the user, so that later edits can be detected.

    This is called when a task is declared, which is just after the imports at the top of its file.
    """
    for name, module in sys.modules.copy().items():
        # isinstance() and getattr() are avoided, since they would make a lazy module load.
        attributes = vars(module) if type(module) is ModuleType else {}
        file, spec = attributes.get("__file__"), attributes.get("__spec__")
        is_users = isinstance(file, str) and file.endswith(".py") and not file.startswith(_NOT_THE_USERS)
        if is_users and (name not in _imported or _imported[name].spec is not spec):
            _imported[name] = _SourceFile(spec, str(file), _digest(str(file)))


def edited_files() -> list[str]:
    """Returns the user's source files that have changed on disk since this process imported them."""
    record_imports()
    loaded = [each for name, each in _imported.copy().items() if name in sys.modules]
    return sorted({each.file for each in loaded if _digest(each.file) not in (each.digest, None)})


def _digest(file: str) -> bytes | None:
    try:
        return hashlib.sha256(Path(file).read_bytes()).digest()
    except OSError:
        return None
