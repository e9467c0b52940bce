"""Each file in scripts/ runs on two ranks under torchrun, `flyte-distributed run` and run_script(), and ends alike.

docs/torchrun.md gives the reason for each exception below.
"""

import os
from contextlib import nullcontext
from pathlib import Path

import pytest
from flytekit import task

from flytekitplugins.distributed import Distributed, RankError, run_script
from tests.conformance.launchers import COMMAND, TORCHRUN, Ending, finish, labelled

SCRIPTS = sorted(Path(__file__).with_name("scripts").glob("[a-z]*.py"))
ARGUMENTS = ["--nnodes", "a b", "-m", "", "--", "$HOME"]
#: torchrun exits with 1 whatever the rank's code was.
EXIT_CODES = {"exit_code": 3, "exit_message": 1, "exception": 1, "exception_hook": 1, "crash": 137}
#: Under run_script() the process belongs to the task, which goes on after the script.
NOT_IN_A_TASK = {"program_name", "hard_exit", "exec_itself", "exception_hook", "unbuffered_output", "crash"}


def in_rank(script):
    run_script(script, *ARGUMENTS)


@task(task_config=Distributed(nproc_per_node=2))
def once(script: str) -> None:
    in_rank(script)


@task(task_config=Distributed(nproc_per_node=2, max_restarts=1))
def with_a_restart(script: str) -> None:
    in_rank(script)


def test_there_are_enough_scripts():
    assert len(SCRIPTS) >= 30
    assert {script.stem for script in SCRIPTS} >= NOT_IN_A_TASK | EXIT_CODES.keys()


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_a_script_does_what_it_does_under_torchrun(script, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("GIVEN", "by the caller")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    restarts, code = int(script.stem == "restart"), EXIT_CODES.get(script.stem, 0)
    arguments = [f"--max-restarts={restarts}", os.path.relpath(script, tmp_path / "any"), *ARGUMENTS]

    expected = finish(TORCHRUN, arguments, tmp_path / "torchrun", code=min(code, 1))
    assert expected.lines or expected.files
    assert finish(COMMAND, arguments, tmp_path / "command", code=code) == expected

    if script.stem not in NOT_IN_A_TASK:
        (tmp_path / "task").mkdir()
        monkeypatch.chdir(tmp_path / "task")
        with pytest.raises((RankError, ValueError), match="rank 1 on localhost") if code else nullcontext():
            (with_a_restart if restarts else once)(script=str(script))
        assert Ending.of(labelled(capfd.readouterr().out), tmp_path / "task") == expected
