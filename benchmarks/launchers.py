"""Starts a workload under each of the launchers that are compared."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

JOBS = Path(__file__).with_name("jobs")
BIN = Path(sys.executable).parent
TIMEOUT = 600


class Launcher(Enum):
    OURS = "This plugin"
    PLAIN = "Plain task"
    ELASTIC = "`Elastic`"
    QUICK_ELASTIC = "`Elastic`, 0.1 s"
    TORCHRUN = "torchrun"


@dataclass(frozen=True)
class Job:
    launcher: Launcher
    workload: str
    ranks: int = 4
    #: The workload's argument; by default the number of ranks that it should find.
    size: int | None = None
    #: Only this plugin simulates hosts. The others run the same number of ranks on one.
    hosts: int = 1
    max_restarts: int = 0
    deck: bool = False
    #: The file in ``jobs/`` with the task, and the script for torchrun.
    files: tuple[str, str] = ("tasks.py", "workloads.py")
    checkpoint_dir: str | None = None
    variables: Mapping[str, str] = field(default_factory=dict)

    @property
    def processes(self) -> int:
        return 1 if self.launcher is Launcher.PLAIN else self.ranks


@dataclass(frozen=True)
class Call:
    folder: Path
    began: float
    ended: float
    error: str | None

    @property
    def seconds(self) -> float:
        return self.ended - self.began

    def number(self, name: str) -> float:
        return float((self.folder / name).read_text())


class Runner:
    """Runs jobs one at a time, with all their files under ``scratch``."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    @contextmanager
    def running(self, job: Job, folder: Path) -> Iterator[subprocess.Popen[bytes]]:
        """The whole command as a user types it, ``pyflyte run`` or ``torchrun``. It must succeed."""
        with self._process(job, _command(job, folder), folder) as process:
            yield process

    def command(self, job: Job, *, fails: bool = False) -> Call:
        folder, began = self.folder(), time.time()
        with self._process(job, _command(job, folder), folder, fails):
            pass
        return Call(folder, began, time.time(), _errors(folder) if fails else None)

    def calls(self, job: Job, count: int, *, fails: bool = False) -> list[Call]:
        """Calls of the task in one Python process. torchrun has no such thing, and is started anew for each."""
        if job.launcher is Launcher.TORCHRUN:
            return [self.command(job, fails=fails) for _ in range(count)]
        folders = [self.folder() for _ in range(count)]
        command = [sys.executable, JOBS / "caller.py", job.workload, _size(job), *folders]
        with self._process(job, command, folders[0]):
            pass
        calls = [Call(folder, **json.loads((folder / "call.json").read_text())) for folder in folders]
        for call in calls:
            if bool(call.error) != fails:
                raise RuntimeError(f"{job} {'failed' if call.error else 'did not fail'}:\n{call.error or ''}")
        return calls

    @contextmanager
    def _process(
        self, job: Job, command: Sequence[str | Path], folder: Path, fails: bool = False
    ) -> Iterator[subprocess.Popen[bytes]]:
        env = {**os.environ, **_environment(job), "TMPDIR": str(self._scratch)}
        with (folder / "stderr").open("wb") as errors:
            process = subprocess.Popen(
                command, cwd=JOBS, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=errors
            )
        try:
            yield process
            process.wait(TIMEOUT)
        finally:
            process.terminate()
        if bool(process.returncode) != fails:
            raise RuntimeError(f"{job} exited with {process.returncode}:\n{_errors(folder)[-4000:]}")


def _errors(folder: Path) -> str:
    return (folder / "stderr").read_text(errors="replace")


def _size(job: Job) -> str:
    return str(job.processes if job.size is None else job.size)


def _command(job: Job, folder: Path) -> list[str | Path]:
    if job.launcher is Launcher.TORCHRUN:
        flags = [f"--nproc-per-node={job.ranks}", f"--max-restarts={job.max_restarts}"]
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        return [BIN / "torchrun", *flags, *meeting, job.files[1], job.workload, folder, _size(job)]
    inputs: list[str | Path] = ["--workload", job.workload, "--folder", folder, "--size", _size(job)]
    return [BIN / "pyflyte", "run", job.files[0], "work", *inputs]


def _environment(job: Job) -> dict[str, str]:
    # The ranks of Elastic cannot import the task's file unless its folder is on PYTHONPATH.
    env = {"PYTHONPATH": str(JOBS), "OMP_NUM_THREADS": "1", **job.variables}
    config: dict[str, object] = {"nnodes": 1, "nproc_per_node": job.ranks, "max_restarts": job.max_restarts}
    plugin = None
    if job.launcher is Launcher.OURS:
        plugin = "distributed"
        config |= {"nnodes": job.hosts, "nproc_per_node": job.ranks // job.hosts, "checkpoint_dir": job.checkpoint_dir}
        env["FLYTE_DISTRIBUTED_LOCAL"] = f"{job.hosts}x{job.ranks // job.hosts}"
    elif job.launcher in (Launcher.ELASTIC, Launcher.QUICK_ELASTIC):
        plugin = "kfpytorch"
        if job.launcher is Launcher.QUICK_ELASTIC:
            config["monitor_interval"] = 0.1
    return env | {"BENCHMARK_TASK": json.dumps({"plugin": plugin, "config": config, "deck": job.deck})}


def script(name: str, *arguments: str) -> float:
    """The number that a script of ``jobs/`` prints."""
    [number] = numbers_from(name, *arguments)
    return number


def numbers_from(name: str, *arguments: str, **variables: str) -> list[float]:
    command, env = [sys.executable, str(JOBS / name), *arguments], {**os.environ, "DO_NOT_TRACK": "1", **variables}
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True, timeout=TIMEOUT)
    return [float(each) for each in done.stdout.split()]
