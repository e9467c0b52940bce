import json
from pathlib import Path

import pytest

from tests.rigs.components import require_module

HERE = Path(__file__).parent


class Launch:
    """Commands for tasks.py, and what its tasks recorded."""

    def __init__(self, folder):
        self.folder = folder

    def env(self, shape):
        plain_text = {"TERM": "dumb", "COLUMNS": 1000}
        return {"SHAPE": shape, "RECORDS": self.folder, "PYTHONPATH": HERE, **plain_text}

    def pyflyte(self, name, *options):
        return ["pyflyte", "run", *options, HERE / "tasks.py", name]

    def records(self, kind):
        return [json.loads(path.read_text()) for path in self.folder.glob(f"{kind}.*")]

    def results(self):
        return [record["value"] for record in self.records("result")]

    def places(self, *fields):
        return sorted(tuple(place[field] for field in fields) for place in self.records("place"))


@pytest.fixture
def launch(tmp_path):
    return Launch(tmp_path)


@pytest.fixture
def weight():
    """What fitting.py must reach: three steps of gradient descent on the whole batch."""
    require_module("torch")
    value = 0.0
    for _ in range(3):
        value -= 0.005 * sum(2 * x * (value * x - 3 * x) for x in range(12)) / 12
    return pytest.approx(value, rel=1e-12)
