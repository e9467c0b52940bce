"""What a host's agent leaves in a private folder for the processes that it starts."""

import json
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path

from ..placement import Placement

_RUN_MODULE = (
    "import json,runpy,sys;"
    "sys.path[:]=json.loads(sys.argv.pop(1));"
    "runpy.run_module(sys.argv.pop(1),run_name='__main__')"
)


def command(module: str, *arguments: object) -> list[str]:
    """Run a module of this package in a fresh interpreter that finds what this one finds."""
    path = json.dumps([str(entry) for entry in sys.path])
    return [sys.executable, "-c", _RUN_MODULE, path, f"{__package__}.host.{module}", *map(str, arguments)]


@dataclass(frozen=True)
class RunDirectory:
    """The folder, which only its owner can enter."""

    path: Path

    @property
    def agent(self) -> str:
        return str(self.path / "agent")

    @property
    def console(self) -> str:
        return str(self.path / "console")

    @property
    def work(self) -> Path:
        return self.path / "work"

    def trace(self, rank: int) -> Path:
        """Where faulthandler writes."""
        return self.path / f"trace-{rank}"

    def write_spec(self, spec: "RankSetup") -> None:
        (self.path / "spec").write_bytes(pickle.dumps(spec))

    def read_spec(self) -> "RankSetup":
        spec: RankSetup = pickle.loads((self.path / "spec").read_bytes())
        return spec


@dataclass(frozen=True, kw_only=True)
class RankSetup:
    placement: Placement
    framework: str
    max_restarts: int
    in_place: bool
    loopback: bool
    #: The port for rank 0's framework; 0 is any.
    port: int
    preload: tuple[str, ...]
    env: dict[str, str]
    cwd: str
    path: list[str]
    argv: list[str]
