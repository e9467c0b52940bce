"""How a pod finds its task. Its module has the task as it was declared, so an overriding config travels with it."""

from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import flyte

from ..config import Distributed
from ..config.transport import dump_config, load_config
from .private_api import DefaultTaskResolver


class ConfigResolver(DefaultTaskResolver):
    """Registered tasks name this class, so it has to keep its place. The config has a format version of its own."""

    @property
    def import_path(self) -> str:
        return f"{__name__}.ConfigResolver"

    def loader_args(self, task: Any, root_dir: Path) -> list[str]:  # type: ignore[override]
        arguments = super().loader_args(task, root_dir)
        if not isinstance(task.plugin_config, Distributed):  # It has been overridden with another plugin's.
            return arguments
        # Quoted, since Flyte replaces what stands between double braces.
        return [*arguments, "gpus", str(int(_has_gpus(task))), "config", quote(dump_config("", task.plugin_config))]

    def load_task(self, loader_args: list[str]) -> Any:
        task = super().load_task(loader_args)
        if loader_args[-2] != "config":
            return task
        resources = task.resources
        if (has_gpus := loader_args[-3] == "1") != _has_gpus(task):  # The pod only has to know whether it has asked.
            resources = replace(resources or flyte.Resources(), gpu=1 if has_gpus else None)
        return task.override(plugin_config=load_config("", unquote(loader_args[-1])), resources=resources)


def _has_gpus(task: Any) -> bool:
    return bool(task.resources and task.resources.gpu)
