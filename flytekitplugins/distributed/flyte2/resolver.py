"""Loads a Flyte 2 task in its pod, with the config passed in the resolver's arguments.

The task's module has only the declared config, so one from ``override(plugin_config=...)`` would be lost.
"""

import os
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from ..clusters.accelerators import GPUS_VARIABLE
from ..config import Distributed
from ..config.transport import dump_config, load_config
from .private_api import DefaultTaskResolver


class ConfigResolver(DefaultTaskResolver):
    """Adds the task's ``Distributed`` config and its number of GPUs to the arguments with which a pod loads the task.

    Registered tasks refer to this class by its import path, so do not move or rename it.
    """

    @property
    def import_path(self) -> str:
        return f"{__name__}.ConfigResolver"

    def loader_args(self, task: Any, root_dir: Path) -> list[str]:  # type: ignore[override]
        arguments = super().loader_args(task, root_dir)
        # override() may have replaced the Distributed config with another plugin's, which needs no extra arguments.
        if not isinstance(task.plugin_config, Distributed):
            return arguments
        # The config is URL-quoted, since Flyte substitutes anything between double braces in a container's arguments.
        return [*arguments, "gpus", str(_gpus_of(task)), "config", quote(dump_config("", task.plugin_config))]

    def load_task(self, loader_args: list[str]) -> Any:
        task = super().load_task(loader_args)
        if loader_args[-2] != "config":
            return task
        os.environ.setdefault(GPUS_VARIABLE, loader_args[-3])
        return task.override(plugin_config=load_config("", unquote(loader_args[-1])))


def _gpus_of(task: Any) -> int:
    device = task.resources and task.resources.get_device()
    return int(device.quantity) if device and device.device_class in ("GPU", "AMD_GPU") else 0
