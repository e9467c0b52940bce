"""Records that one release stores and another may read, as JSON with a format version."""

import json
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any, TypeVar

from ...errors import DistributedError

T = TypeVar("T")


def encode(record: Any, version: int) -> bytes:
    return json.dumps({"version": version, **asdict(record)}).encode()


def restore(kind: type[T], stored: Mapping[str, Any], version: int, refusal: str) -> T:
    """``refusal`` is the error for another version, with the placeholders ``{found}`` and ``{known}``."""
    if stored.get("version") != version:
        raise DistributedError(refusal.format(found=repr(stored.get("version")), known=version))
    return kind(**{field.name: stored[field.name] for field in fields(kind)})  # type: ignore[arg-type]
