"""Builds the command lines of the helper programs that start the ranks."""

import json
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from ...errors import ClusterError

_RUN_MODULE = (
    "import json,runpy,sys;"
    "sys.path[:]=json.loads(sys.argv.pop(1));"
    "runpy.run_module(sys.argv.pop(1),run_name='__main__')"
)


def command(module: str, *arguments: object) -> list[str]:
    """Returns the command that runs a module of ``runtime.host`` in a new interpreter with the current ``sys.path``."""
    path = json.dumps([str(entry) for entry in sys.path])
    return [sys.executable, "-c", _RUN_MODULE, path, f"{__package__}.{module}", *map(str, arguments)]


def find_program(name: str, advice: str) -> str:
    """Returns the path of a program, or raises ``ClusterError`` with ``advice``.

    It looks beside the interpreter first, where pip puts programs even if the environment was never activated.
    """
    for path in (str(Path(sys.executable).parent), None, "/usr/sbin"):
        if found := shutil.which(name, path=path):
            return found
    raise ClusterError(f"The program {name} was not found. {advice}")


def wrapper(env: Mapping[str, str]) -> list[str]:
    """Returns the prefix for the command that starts the ranks: ``neuron_parallel_compile`` if enabled, or nothing."""
    if env.get("RUN_NEURON_PARALLEL_COMPILE") != "1":
        return []
    return [find_program("neuron_parallel_compile", "Install torch-neuronx, or unset RUN_NEURON_PARALLEL_COMPILE.")]
