import json
import os
import sys
from pathlib import Path

import pytest

from tests.rigs.components import require_module

HERE = Path(__file__).parent
ENV = {"PYTHONPATH": f"{HERE}:{os.environ['PYTHONPATH']}", "TERM": "dumb", "COLUMNS": 1000}


class Step:
    """What the processes of one ``pyflyte run`` have recorded."""

    def __init__(self, folder):
        self._folder = folder

    def records(self, kind):
        return [json.loads(path.read_text()) for path in self._folder.glob(f"{kind}.*")]

    def results(self):
        return [record["value"] for record in self.records("result")]

    def places(self, *fields):
        return sorted(tuple(place[field] for field in fields) for place in self.records("place"))

    def was_refused(self):
        """Whether every process has failed, before any rank's function began."""
        return set(self.records("exit")) == {1} and not self.records("place")


class Launch(Step):
    """Commands for tasks.py: ``pyflyte()`` for one task, or ``in_turn()`` for all that were given to ``add()``."""

    def __init__(self, folder):
        super().__init__(folder)
        self._steps = []

    def env(self, shape=None):
        return {**ENV, "SHAPE": shape, "RECORDS": self._folder}

    def pyflyte(self, name, *options):
        return ["pyflyte", "run", *options, HERE / "tasks.py", name]

    def add(self, name, shape, *options, env=None, env_on=None):
        """``env_on`` has further variables by host name."""
        (folder := self._folder / f"step-{len(self._steps)}").mkdir()
        variables = {"SHAPE": shape, "RECORDS": folder, **(env or {})}
        self._steps.append({"arguments": self.pyflyte(name, *options)[1:], "env": variables, "env_on": env_on or {}})
        return Step(folder)

    def in_turn(self):
        """It exits with the code of the last step."""
        (steps := self._folder / "steps.json").write_text(json.dumps(self._steps, default=str))
        return [sys.executable, HERE / "in_turn.py", steps]


@pytest.fixture
def launch(tmp_path, short_exits):
    return Launch(tmp_path)


@pytest.fixture
def weight():
    """What fitting.py must reach: three steps of gradient descent on the whole batch."""
    require_module("torch")
    value = 0.0
    for _ in range(3):
        value -= 0.005 * sum(2 * x * (value * x - 3 * x) for x in range(12)) / 12
    return pytest.approx(value, rel=1e-12)
