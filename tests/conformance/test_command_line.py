"""torchrun's options, variables and signals, given to both commands."""

import py_compile
import signal
import sys
import zipapp

import pytest
from torch.distributed.run import get_args_parser

from flytekitplugins.distributed.cli.run import run as command
from tests.conformance.launchers import COMMAND, TORCHRUN, finish
from tests.rigs.commands import write

SHOWING = """
    import os, sys
    print(__name__, __package__, getattr(__spec__, "name", None), sys.argv, sys.path[0].rpartition("/")[2] == "app")
    print([os.environ[name] for name in ("ROLE_NAME", "TORCHELASTIC_MAX_RESTARTS", "WORLD_SIZE")], os.getenv("VIA"))
"""


def test_every_spelling_of_every_option_of_torchruns_is_taken():
    theirs = {name for action in get_args_parser()._actions for name in action.option_strings} - {"-h", "--help"}
    ours = {name for option in command.params for name in option.opts}
    assert {name.replace("_", "-") for name in theirs} <= ours


@pytest.fixture
def app(tmp_path):
    script = write(tmp_path / "app" / "__main__.py", SHOWING)
    zipapp.create_archive(script.parent, tmp_path / "app.zip")
    py_compile.compile(script, tmp_path / "compiled.pyc")
    write(tmp_path / "wrapper", f'#!/bin/sh\nVIA=wrapper exec {sys.executable} "$@"\n').chmod(0o755)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "env"),
    [
        ("../app x", {}),
        ("../app.zip x", {}),
        ("../compiled.pyc x", {}),
        ("-m app x", {"PYTHONPATH": ".."}),
        ("--no-python ../wrapper ../app", {}),
        ("../app", {"PYTHON_EXEC": "../wrapper"}),
        ("--max_rest 2 --role=trainer --monitor_interval 0.1 --start-method spawn ../app", {}),
        ("../app", {"PET_MAX_RESTARTS": "4", "PET_ROLE": "reader"}),
    ],
)
def test_a_command_line_means_the_same(app, arguments, env):
    expected = finish(TORCHRUN, arguments.split(), app / "theirs", env=env)
    assert len(expected.lines) == 2
    assert finish(COMMAND, arguments.split(), app / "ours", env=env) == expected


SIGNALLED = """
    import os, pathlib, signal, sys, time
    rank = os.environ["RANK"]
    def save(why):
        time.sleep(0.5)
        pathlib.Path(sys.argv[1], rank).write_text(why)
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


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT])
def test_the_ranks_get_the_launchers_signal_and_the_time_to_save(background, tmp_path, number):
    script, saved, codes = write(tmp_path / "signalled.py", SIGNALLED), [], []
    for launcher in (TORCHRUN, COMMAND):
        (folder := tmp_path / launcher[0]).mkdir()
        # A shell's background job starts with two of these signals ignored.
        job = background.start("env", "-C", tmp_path, "--default-signal", *launcher, script, folder)
        job.wait_for(r"(?s)ready.*ready")
        job.signal(number)
        codes.append(job.wait())
        saved.append({path.name: path.read_text() for path in folder.iterdir()})
    assert saved[1] == saved[0] and saved[0]["0"] == number.name
    assert codes == [1, 128 + number]
