"""What torchrun and ``flyte-distributed run`` are both given, and what a run of either leaves."""

import os
import py_compile
import re
import resource
import signal
import sys
import zipapp
from dataclasses import dataclass, field
from pathlib import Path

from tests.rigs.commands import write

HERE = Path(__file__).parent
#: torchrun's results, which record.py writes.
RECORDED = HERE / "torchrun.json"
SCRIPTS = {path.stem: path for path in sorted((HERE / "scripts").glob("[a-z]*.py"))}
ARGUMENTS = ["--nnodes", "a b", "-m", "", "--", "$HOME"]
#: torchrun exits with 1 whatever the rank's code was.
EXIT_CODES = {"exit_code": 3, "exit_message": 1, "exception": 1, "exception_hook": 1, "crash": 137}
SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT]


@dataclass(frozen=True)
class Case:
    """A command line for two ranks. Its paths start at the folder that ``working_folder()`` returns."""

    arguments: list
    env: dict = field(default_factory=dict)
    code: int = 0


SCRIPT_CASES = {
    name: Case(
        [f"--max-restarts={int(name == 'restart')}", f"../scripts/{name}.py", *ARGUMENTS], code=EXIT_CODES.get(name, 0)
    )
    for name in SCRIPTS
}
COMMAND_LINES = {
    "a folder": Case(["../app", "x"]),
    "an archive": Case(["../app.zip", "x"]),
    "bytecode": Case(["../compiled.pyc", "x"]),
    "a module": Case(["-m", "app", "x"], {"PYTHONPATH": ".."}),
    "a program": Case(["--no-python", "../wrapper", "../app"]),
    "another interpreter": Case(["../app"], {"PYTHON_EXEC": "../wrapper"}),
    "other spellings": Case(
        ["--max_rest", "2", "--role=trainer", "--monitor_interval", "0.1", "--start-method", "spawn", "../app"]
    ),
    "options in variables": Case(["../app"], {"PET_MAX_RESTARTS": "4", "PET_ROLE": "reader"}),
}

_SHOWING = """
    import os, sys
    argv = [each.replace(os.path.dirname(os.getcwd()), "ROOT") for each in sys.argv]
    print(__name__, __package__, getattr(__spec__, "name", None), argv, sys.path[0].rpartition("/")[2] == "app")
    print([os.environ[name] for name in ("ROLE_NAME", "TORCHELASTIC_MAX_RESTARTS", "WORLD_SIZE")], os.getenv("VIA"))
"""
_SIGNALLED = """
    import os, pathlib, signal, sys, time
    rank = os.environ["RANK"]
    def save(why):
        time.sleep(0.5)
        pathlib.Path(rank).write_text(why)
    if rank == "0":
        for each in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(each, lambda number, _: (save(signal.Signals(number).name), sys.exit()))
    try:
        os.write(1, b"ready\\n")
        time.sleep(3600)
    except KeyboardInterrupt:
        save("SIGINT")
        raise
"""


def working_folder(root):
    """Returns an empty folder, beside all that the cases run."""
    (root / "scripts").symlink_to(HERE / "scripts")
    script = write(root / "app" / "__main__.py", _SHOWING)
    zipapp.create_archive(script.parent, root / "app.zip")
    py_compile.compile(script, root / "compiled.pyc")
    write(root / "wrapper", f'#!/bin/sh\nVIA=wrapper exec {sys.executable} "$@"\n').chmod(0o755)
    write(root / "signalled.py", _SIGNALLED)
    (folder := root / "work").mkdir()
    return folder


def callers_variables():
    """What differs between machines is given to the scripts, which print only whether they have found the same."""
    os.umask(umask := os.umask(0o022))
    state = umask, os.sched_getaffinity(0), resource.getrlimit(resource.RLIMIT_NOFILE), os.path.dirname(sys.executable)
    return {"GIVEN": "by the caller", "CALLERS_STATE": repr(state)}


def files_in(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes().decode("latin-1") for path in files}


def ending(output, folder):
    """By rank the labelled lines of the output, and by name the files in the working directory."""
    lines = {}
    for rank, line in re.findall(r"^\[rank (\d+)\] (.*)", output, re.MULTILINE):
        lines.setdefault(rank, []).append(line)
    return {"lines": lines, "files": files_in(folder)}


def after_signal(background, launcher, number, folder):
    """Returns the launcher's exit code, and the files that its ranks have saved."""
    # A shell's background job starts with two of the signals ignored.
    job = background.start("env", "-C", folder, "--default-signal", *launcher, "../signalled.py")
    job.wait_for(r"(?s)ready.*ready")
    job.signal(number)
    return job.wait(), files_in(folder)
