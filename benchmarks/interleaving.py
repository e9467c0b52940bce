"""Compares the speed of jobs that are alive at the same time, of which only one runs at any moment.

On a shared machine, speed drifts by a fifth within seconds. Whole runs one after another would measure that drift.
"""

import time
from array import array
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import psutil

from .launchers import TIMEOUT, Job, Launcher, Runner

_WARM_UP_STEPS = 200
_SLICES, _SLICE_SECONDS = 16, 0.25


def rates_in_slices(runner: Runner, launchers: Sequence[Launcher]) -> dict[Launcher, float]:
    """Steps per second. All of a job's processes are stopped between its slices, so each launcher's own cost counts."""
    folders = {launcher: runner.folder() for launcher in launchers}
    steps, seconds = dict.fromkeys(launchers, 0), dict.fromkeys(launchers, 0.0)
    with ExitStack() as running:
        tops = {}
        for launcher, folder in folders.items():
            (folder / "progress").write_bytes(bytes(16))
            tops[launcher] = running.enter_context(runner.running(Job(launcher, "train", ranks=2), folder)).pid
        deadline = time.monotonic() + TIMEOUT
        while min(map(_steps, folders.values())) < _WARM_UP_STEPS:
            if time.monotonic() > deadline:
                raise TimeoutError("The jobs did not begin to train.")
            time.sleep(0.1)
        trees = {each: [top := psutil.Process(pid), *top.children(recursive=True)] for each, pid in tops.items()}
        for launcher, tree in trees.items():
            running.callback(_finish, folders[launcher], tree)
            _each(tree, psutil.Process.suspend)
        for launcher in [*launchers] * _SLICES:
            first, began = _steps(folders[launcher]), time.perf_counter()
            _each(trees[launcher], psutil.Process.resume)
            time.sleep(_SLICE_SECONDS)
            _each(trees[launcher], psutil.Process.suspend)
            seconds[launcher] += time.perf_counter() - began
            steps[launcher] += _steps(folders[launcher]) - first
    return {launcher: steps[launcher] / seconds[launcher] for launcher in launchers}


def _steps(folder: Path) -> int:
    return memoryview((folder / "progress").read_bytes()).cast("q")[0]


def _each(tree: Sequence[psutil.Process], act: Callable[[psutil.Process], None]) -> None:
    for process in tree:
        act(process)


def _finish(folder: Path, tree: Sequence[psutil.Process]) -> None:
    """Tells the ranks, which are still stopped, a last step that none of them has reached."""
    with (folder / "progress").open("r+b") as file:
        file.seek(8)
        file.write(array("q", [_steps(folder) + 10]).tobytes())
    _each(tree, psutil.Process.resume)
