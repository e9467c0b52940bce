"""Serializes a task's config at registration, and reads it back in the task's container.

The container imports the task's module again and could build a different config, for instance from a variable that was
set only at registration. The backend has sized the job by the registered config, so the registered config is used.

The text is JSON: ``{"version": 1, "task": NAME, "config": VALUE}``. A value of a type that JSON lacks is an object
whose one key names the type. Fields at their default are left out, so that an older image can run a task that a newer
release has registered.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any

from ..errors import DistributedError
from ..storage.versioned_json import JsonFormat
from .distributed import Distributed

CONFIG_VARIABLE = "FLYTE_DISTRIBUTED_CONFIG"
_ADVICE = (
    "Install the release of flytekitplugins-distributed that registered the task in its image, and do not set "
    f"{CONFIG_VARIABLE} yourself."
)
_FORMAT = JsonFormat(key="version", advice=_ADVICE)


def dump_config(task: str, config: Distributed) -> str:
    text = json.dumps(_FORMAT.stamp(task=task, config=_encode(config)), separators=(",", ":"))
    # Kubernetes expands $(NAME) and $$ in an environment variable's value, so dollar signs are escaped.
    return text.replace("$", "\\u0024")


def load_config(task: str, text: str) -> Distributed | None:
    """Returns the config that ``text`` holds, or ``None`` if it was registered for another task."""
    try:
        document = _FORMAT.decode(f"The registered config in {CONFIG_VARIABLE}", text)
        if document["task"] != task:
            return None
        config = _decode(document["config"])
        if not isinstance(config, Distributed):
            raise ValueError(f"it holds {config!r}")
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise DistributedError(
            f"The registered config in {CONFIG_VARIABLE} cannot be read ({type(error).__name__}: {error}). {_ADVICE}"
        ) from error
    return config


def _default(field: Field[Any]) -> object:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _encode(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list):
        return [_encode(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value))}
    if isinstance(value, timedelta):
        return {"timedelta": value.total_seconds()}
    if isinstance(value, Mapping):
        return {"dict": {key: _encode(item) for key, item in value.items()}}
    if is_dataclass(value) and _config_class(type(value).__name__) is type(value):
        changed = [
            field.name for field in fields(value) if field.init and getattr(value, field.name) != _default(field)
        ]
        return {type(value).__name__: {name: _encode(getattr(value, name)) for name in changed}}
    raise ValueError(f"{value!r} cannot be part of a registered config. Use plain values, such as str, list and dict.")


def _decode(value: Any) -> Any:
    match value:
        case list():
            return [_decode(item) for item in value]
        case {"tuple": list(items)}:
            return tuple(_decode(items))
        case {"timedelta": length}:
            return timedelta(seconds=length)
        case {"dict": dict(items)}:
            return {key: _decode(item) for key, item in items.items()}
        case dict():
            [(name, arguments)] = value.items()
            if (config_class := _config_class(name)) is None:
                raise ValueError(f"the type {name!r} is unknown")
            return config_class(**_decode({"dict": dict(arguments)}))
    return value


def _config_class(name: str) -> type | None:
    """Returns the config dataclass with this name, or ``None``. Serialized text may not construct any other class."""
    found = getattr(import_module(__name__.rpartition(".")[0]), name, None)
    return found if isinstance(found, type) and is_dataclass(found) else None
