"""Looking into, and rebuilding, the lists, dicts, dataclasses and models of which a task's value is made."""

import copy
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any


def named_parts(value: Any) -> Mapping[Any, Any] | None:
    """Returns a dict itself, or the fields of a dataclass or a model. An SDK's own class, such as a file, has none."""
    if isinstance(value, dict):
        return value
    if isinstance(value, type) or any(
        each.__module__.split(".")[0] in ("flytekit", "flyte") for each in type(value).__mro__
    ):
        return None
    names = [each.name for each in fields(value)] if is_dataclass(value) else getattr(type(value), "model_fields", None)
    return None if names is None else {name: getattr(value, name, None) for name in names}


def with_parts(value: Any, changes: Mapping[Any, Any]) -> Any:
    """Returns a copy of the value with other elements, items or fields, or the value itself if there is no change."""
    if not changes:
        return value
    if isinstance(value, list | tuple):
        elements = [changes.get(index, each) for index, each in enumerate(value)]
        return getattr(value, "_make", tuple if isinstance(value, tuple) else list)(elements)
    changed = copy.copy(value)
    for name, part in changes.items():
        (type(changed).__setitem__ if isinstance(value, dict) else object.__setattr__)(changed, name, part)
    return changed
