"""The command lines of the programs that a task process starts."""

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
    """Runs a module of this folder in a fresh interpreter that has this one's ``sys.path``."""
    path = json.dumps([str(entry) for entry in sys.path])
    return [sys.executable, "-c", _RUN_MODULE, path, f"{__package__}.{module}", *map(str, arguments)]


def find_program(name: str, advice: str) -> str:
    """Looks beside the interpreter first, where pip puts programs even if the environment was never activated."""
    for path in (str(Path(sys.executable).parent), None, "/usr/sbin"):
        if found := shutil.which(name, path=path):
            return found
    raise ClusterError(f"The program {name} was not found. {advice}")


def wrapper(env: Mapping[str, str]) -> list[str]:
    """The program, if any, that goes in front of the command which starts the ranks."""
    if env.get("RUN_NEURON_PARALLEL_COMPILE") != "1":
        return []
    return [find_program("neuron_parallel_compile", "Install torch-neuronx, or unset RUN_NEURON_PARALLEL_COMPILE.")]
