"""A short hash of a return value, by which ranks compare their values without converting or sending them."""

import os
from collections.abc import Callable, Mapping, Set
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from ..checkpoints import folders
from ..frameworks.content import content_hash, unique_hash


def fingerprint(value: Any, content_of: Callable[[Any], Any], paths_are_files: bool = False) -> str:
    """Equal for equal values on any host, whatever the order of a dict or the device of a tensor.

    ``content_of`` is that of :class:`Values`. ``paths_are_files`` says that the declared type makes a plain path stand
    for the file or directory there.
    """

    def canonical(value: Any, paths_are_files: bool) -> Any:
        if (content := content_of(value)) is not NotImplemented:
            return content
        if paths_are_files and isinstance(value, str | Path):
            return content_at(value)
        if is_dataclass(value) and not isinstance(value, type):
            return [canonical(getattr(value, each.name, None), False) for each in fields(value)]
        if hasattr(type(value), "model_fields"):
            return canonical(dict(value), False)
        if isinstance(value, Mapping):
            pairs = ([fingerprint(key, content_of), canonical(item, paths_are_files)] for key, item in value.items())
            return sorted(fingerprint(pair, content_of) for pair in pairs)
        if isinstance(value, Set):
            return sorted(fingerprint(each, content_of) for each in value)
        return [canonical(each, paths_are_files) for each in value] if isinstance(value, list | tuple) else value

    try:
        return content_hash(canonical(value, paths_are_files))
    except Exception:
        return unique_hash()


def content_at(path: str | os.PathLike[str]) -> Any:
    if os.path.isdir(path):
        return folders.list_files(Path(path))
    return folders.describe(Path(path)) if os.path.isfile(path) else str(path)
