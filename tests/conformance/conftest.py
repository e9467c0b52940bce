import json

import pytest

from tests.conformance import cases


@pytest.fixture(scope="session")
def under_torchrun():
    """What torchrun did. After changing a case, run ``python -m tests.conformance.record``, as ``make soak`` does."""
    return json.loads(cases.RECORDED.read_text())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, with the variables that torchrun had."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for name, value in cases.callers_variables().items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(folder := cases.working_folder(tmp_path))
    return folder
