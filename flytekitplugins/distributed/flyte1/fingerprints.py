"""A short hash of a return value, by which ranks compare their values without converting or sending them."""

import os
from collections.abc import Mapping, Set
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from flytekit import FlyteDirectory, FlyteFile, StructuredDataset

from ..checkpoints import folders
from ..frameworks.content import content_hash, unique_hash


def fingerprint(value: Any, *, paths_are_files: bool = False) -> str:
    """Equal for equal values on any host, whatever the order of a dict or the device of a tensor.

    ``paths_are_files`` says that the declared type makes a plain path stand for the file or directory there.
    """
    try:
        return content_hash(_canonical(value, paths_are_files))
    except Exception:
        return unique_hash()


def _canonical(value: Any, paths_are_files: bool) -> Any:
    if isinstance(value, FlyteFile | FlyteDirectory):
        return value.remote_source or _content_at(value.path)
    if isinstance(value, StructuredDataset):
        return value.dataframe if value.dataframe is not None else value.literal.uri if value.literal else value.uri
    if paths_are_files and isinstance(value, str | Path):
        return _content_at(value)
    if is_dataclass(value) and not isinstance(value, type):
        return [_canonical(getattr(value, each.name, None), False) for each in fields(value)]
    if hasattr(type(value), "model_fields"):
        return _canonical(dict(value), False)
    if isinstance(value, Mapping):
        return sorted(fingerprint([fingerprint(key), _canonical(item, paths_are_files)]) for key, item in value.items())
    if isinstance(value, Set):
        return sorted(map(fingerprint, value))
    return [_canonical(each, paths_are_files) for each in value] if isinstance(value, list | tuple) else value


def _content_at(path: str | os.PathLike[str]) -> Any:
    if os.path.isdir(path):
        return folders.list_files(Path(path))
    return folders.describe(Path(path)) if os.path.isfile(path) else str(path)
