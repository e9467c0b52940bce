"""Real commands on this machine, outside any namespace, and the processes that they leave."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from tests.rigs.components import PATH
from tests.rigs.processes import DEADLINE, Process, wait_until

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
_MARK = "TEST_PROCESS_MARK"


def run(*command, cwd=None, env=None, code=0, timeout=DEADLINE):
    """Returns standard output and error together. ``code=None`` accepts any failure."""
    done = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env={**os.environ, "PATH": PATH, "COLUMNS": "300", **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
    assert done.returncode != 0 if code is None else done.returncode == code, done.stdout
    return done.stdout


def run_here(*arguments, cwd=None, env=None, code=0, only_stdout=False):
    """Like ``run("flyte-distributed", ...)``, with pytest's own process as the command's.

    Its ranks then come from a warm fork server, so a job takes a tenth of the time.
    """
    from flytekitplugins.distributed.cli import main

    handler, variables = signal.getsignal(signal.SIGTERM), {"PATH": PATH, "COLUMNS": "300", **(env or {})}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(cwd or ".")
        try:
            done = CliRunner().invoke(main, [str(each) for each in arguments], env=variables, catch_exceptions=False)
        finally:
            signal.signal(signal.SIGTERM, handler)
    assert done.exit_code != 0 if code is None else done.exit_code == code, done.output
    return done.stdout if only_stdout else done.output


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


def python(path, source, **options):
    return run(sys.executable, write(path, source), **options)


def without_torch(folder):
    """Variables under which torch counts as not installed. That spares a script's job the seconds of its import."""
    write(folder / "without-torch" / "sitecustomize.py", "import sys; sys.modules['torch'] = None")
    return {"PYTHONPATH": str(folder / "without-torch")}


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Background:
    """Starts commands with a mark in their environment, by which all their descendants can be found."""

    def __init__(self, folder):
        self._folder, self._mark = folder, uuid.uuid4().hex

    def start(self, *command, env=None):
        variables = {**os.environ, "PATH": PATH, "COLUMNS": "300", _MARK: self._mark, **(env or {})}
        return Process([], command, env=variables, log=self._folder / f"{uuid.uuid4().hex}.log")

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == self._mark:
                    found.append(process)
        return found

    def await_no_process(self):
        wait_until(lambda: not self.processes(), "every process of the job to end", timeout=30)


@pytest.fixture
def background(tmp_path):
    commands = Background(tmp_path)
    yield commands
    for process in commands.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
