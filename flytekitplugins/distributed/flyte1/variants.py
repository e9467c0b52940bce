"""``with_config()``: tasks that share a function and differ in their config, made wherever a workflow is built."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

from flytekit.core.promise import Promise

from ..config import Distributed
from ..config.transport import dump_config


def changed(config: Distributed, fields: Mapping[str, Any]) -> Distributed:
    known = [each.name for each in dataclasses.fields(config)]
    if unknown := [name for name in fields if name not in known]:
        raise TypeError(f"with_config() got {unknown[0]!r}, which Distributed lacks. It has {', '.join(known)}.")
    if promised := [name for name, value in fields.items() if isinstance(value, Promise)]:
        raise TypeError(
            f"with_config() got a workflow's input or a task's output for {promised[0]}, which has no value yet when a "
            "@workflow is built. Make the call in a @dynamic workflow, where it has one."
        )
    return dataclasses.replace(config, **fields)


def suffix_of(config: Distributed) -> str:
    """Ends a variant's name. It is the same in every process, and different for any other config."""
    digest = hashlib.sha256(dump_config("", config).encode()).hexdigest()[:8]
    return f"_{config.nnodes}x{config.nproc_per_node}_{digest}".replace(":", "to")
