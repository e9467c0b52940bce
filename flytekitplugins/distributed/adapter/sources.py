"""Notices that the user's source files have changed since the task process imported them.

A plain task runs the code that was imported. A rank imports the files again, and so runs whatever is on disk.
"""

import hashlib
import site
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

_NOT_THE_USERS = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    f"{Path(__file__).parents[1]}/",
)


@dataclass(frozen=True)
class _Imported:
    """A source file as it was when the task process imported it."""

    #: ``importlib.reload()`` gives a module a new spec.
    spec: object
    file: str
    digest: bytes | None


_imported: dict[str, _Imported] = {}


def record_imports() -> None:
    """Called when a task is declared, which is just after the imports at the top of its file."""
    for name, module in sys.modules.copy().items():
        # Not isinstance() or getattr(), which would make a lazy module load.
        attributes = vars(module) if type(module) is ModuleType else {}
        file, spec = attributes.get("__file__"), attributes.get("__spec__")
        is_users = isinstance(file, str) and file.endswith(".py") and not file.startswith(_NOT_THE_USERS)
        if is_users and (name not in _imported or _imported[name].spec is not spec):
            _imported[name] = _Imported(spec, str(file), _digest(str(file)))


def edited_files() -> list[str]:
    record_imports()
    loaded = [each for name, each in _imported.copy().items() if name in sys.modules]
    return sorted({each.file for each in loaded if _digest(each.file) not in (each.digest, None)})


def _digest(file: str) -> bytes | None:
    try:
        return hashlib.sha256(Path(file).read_bytes()).digest()
    except OSError:
        return None
