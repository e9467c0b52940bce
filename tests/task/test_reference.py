"""Wherever a task is defined, its ranks find it."""

import json
import sys

import pytest
from flytekit import task

from flytekitplugins.distributed import Distributed
from tests.rigs.commands import python, run, write

HEAD = """
import threading
from dataclasses import dataclass
from flytekit import task
from flytekitplugins.distributed import Distributed

@dataclass
class Settings:
    rate: float

class Mine(Exception):
    pass

def helper(settings):
    assert isinstance(settings, Settings)
    if settings.rate < 0:
        raise Mine("negative")
    return Settings(2 * settings.rate)
"""
LOCK = "LOCK = threading.Lock()\nhelper = lambda settings, helper=helper: LOCK and helper(settings)\n"
TASK = """
@task(task_config=Distributed(nproc_per_node=2))
def train(settings: Settings) -> Settings:
    return helper(settings)
"""
CALLS = """
def calls():
    assert train(settings=Settings(1)) == Settings(2)
    try:
        train(settings=Settings(-1))
    except Mine:
        print("both calls worked")
"""


@pytest.mark.slow
def test_pyflyte_run_from_another_folder_with_a_sibling_module(tmp_path):
    write(tmp_path / "project" / "shared.py", HEAD + LOCK)
    file = write(tmp_path / "project" / "training.py", "from shared import *\n" + TASK)
    (tmp_path / "elsewhere").mkdir()
    output = run("pyflyte", "run", file, "train", "--settings", '{"rate": 2}', cwd=tmp_path / "elsewhere")
    assert "rate=4" in output


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(HEAD + LOCK + TASK + CALLS + 'if __name__ == "__main__":\n    calls()', id="with a lock"),
        pytest.param(HEAD + TASK + CALLS + "calls()", id="with no main block"),
    ],
)
@pytest.mark.slow
def test_a_task_in_a_script(source, tmp_path):
    assert python(tmp_path / "script.py", source).count("both calls worked") == 1


@pytest.mark.slow
def test_a_script_that_can_be_neither_imported_nor_pickled_says_what_to_do(tmp_path):
    output = python(tmp_path / "script.py", HEAD + LOCK + TASK + CALLS + "calls()", code=1)
    assert 'call it under `if __name__ == "__main__":`' in output


@pytest.mark.slow
def test_a_task_in_a_notebook(tmp_path):
    cells = json.dumps([HEAD, TASK, CALLS, "calls()"])
    shell = f"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in {cells}:
    shell.run_cell(cell, store_history=True).raise_error()
"""
    assert "both calls worked" in run(sys.executable, "-c", shell, cwd=tmp_path, env={"IPYTHONDIR": str(tmp_path)})


def test_a_nested_task_keeps_its_closure():
    def make(factor):
        @task(task_config=Distributed(nproc_per_node=2))
        def scaled(value: int) -> int:
            return factor * value

        return scaled

    assert [make(factor)(value=2) for factor in (3, 5)] == [6, 10]
